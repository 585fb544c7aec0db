"""Compares each scored step with the run's starting weights, and says at the end whether the run has helped."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from dinotrain.config.schema.training import Config
from dinotrain.errors import warning
from dinotrain.eval.online import Findings, OnlineEvaluation
from dinotrain.eval.verdict.paired import compare_scores
from dinotrain.eval.verdict.scores import ImageScores
from dinotrain.report.verdict import BETTER, CANNOT_TELL, WORSE, Verdict, name_start
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.verdicts import VerdictRecord, read_verdicts

_MARGIN = 0.1  # The points by which a step must beat the best, so that rounding seldom decides.


@dataclass(frozen=True)
class Verdicts:
    """Only the main rank uses this. Its state is in the run folder, so a resumed run goes on where it was."""

    config: Config
    evaluation: OnlineEvaluation
    folder: RunFolder

    def has_start(self) -> bool:
        """Whether the results of the starting weights are stored. Runs of earlier releases have none."""
        return 0 in read_verdicts(self.folder)

    def judge(self, step: int, findings: Findings) -> VerdictRecord | None:
        """Returns None if there are no labels, or if the starting weights were not scored on the same images."""
        if not findings.image_scores:
            return None
        choice = findings.choice
        record = VerdictRecord(step, self.config.eval.crop_share, choice.means()["score"] if choice else None)
        if step == 0:
            return replace(
                record,
                is_best=choice is not None,
                image_scores=[asdict(scores) for scores in findings.image_scores],
                choice_scores=asdict(choice) if choice else None,
            )

        earlier = [one for one in read_verdicts(self.folder).values() if one.step < step]
        if not earlier or earlier[0].crop_share != record.crop_share:
            return None
        verdicts = _compare_at_each_size(earlier[0].image_scores, findings.image_scores)
        if not verdicts:
            return None
        return replace(record, is_best=_beats_best(choice, earlier), verdicts=verdicts)

    def lines(self, verdicts: Sequence[dict[str, Any]], prefix: str) -> list[str]:
        """A line for each verdict. That of a model that got worse is a warning."""
        lines = []
        for stored in verdicts:
            verdict = Verdict.from_json(stored)
            line = f"{prefix} {verdict.describe(name_start(self.config))}"
            lines.append(warning(f"{line}. Try a lower schedule.lr.peak") if verdict.answer == WORSE else line)
        return lines

    def summary(self, step: int) -> list[str]:
        """The last lines of a run that has come to `step`."""
        records = read_verdicts(self.folder)
        lines = []
        if step in records:
            lines = self.lines(records[step].verdicts, "verdict")
        elif step == self.config.run.steps:
            lines = [self._why_no_verdict()]
        return lines + self._describe_best(records, step)

    def _why_no_verdict(self) -> str:
        if self.evaluation.knn:
            cause = "the starting weights were not scored on these images"
        else:
            cause = "no labelled images were scored"
        command = f"dinotrain eval model={self.folder.path} train=LABELLED holdout=0.3 out=SCORES"
        if not self.config.init.weights:  # Random weights cannot be opened again.
            return f"{CANNOT_TELL} whether training helped, because {cause}; to score the model, run `{command}`"
        return f"{CANNOT_TELL} whether training helped, because {cause}; to find out, run `{command}`"

    def _describe_best(self, records: dict[int, VerdictRecord], last_step: int) -> list[str]:
        steps = self.folder.best_steps()
        if not steps:
            problem = self.evaluation.why_no_choice
            return [f"no best backbone was kept: {problem}"] if problem and self.config.init.weights else []
        step = steps[-1]
        how_to_name = f"name it as model={self.folder.best}"
        last_compared = max((record.step for record in records.values() if record.choice is not None), default=0)
        scope = "" if last_compared == last_step else f" up to step {last_compared}"
        line = f"best{scope}: step {step}, by cross-validation"
        if step == 0:
            line = f"best{scope}: the starting weights, as no step was clearly better in cross-validation"
        elif step in records:
            verdict = Verdict.from_json(records[step].verdicts[0])
            line += f". On the scored images its score changes by {verdict.score.describe()}: {verdict.headline()}"
        return [f"{line}; {how_to_name}"]


def _compare_at_each_size(start: Sequence[dict[str, Any]], now: Sequence[ImageScores]) -> list[dict[str, Any]]:
    """Stops at the first size at which the two were not scored alike."""
    verdicts = []
    for stored, after in zip(start, now, strict=False):
        before = ImageScores.from_json(stored)
        verdict = compare_scores(before, after)
        if verdict is None or before.image_size != after.image_size:
            break
        verdicts.append(verdict.as_json())
    return verdicts


def _beats_best(choice: ImageScores | None, earlier: Sequence[VerdictRecord]) -> bool:
    """A step must also be clearly better than the start, because one of many worse steps may score higher by luck.

    Nor may one of its three accuracies be clearly worse.
    """
    start_scores = earlier[0].choice_scores
    if choice is None or start_scores is None:
        return False
    best = max(record.choice or 0 for record in earlier if record.is_best)
    if choice.means()["score"] <= best + _MARGIN:
        return False
    verdict = compare_scores(ImageScores.from_json(start_scores), choice)
    if verdict is None or verdict.answer != BETTER:
        return False
    return all(part.answer != WORSE for part in verdict.differences.values())
