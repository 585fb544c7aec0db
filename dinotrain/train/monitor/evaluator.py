"""Scores the EMA model and draws pictures of its features during a run, and keeps the backbone that scored best."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from dinotrain.data.loader import Workers
from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.dtensors import local
from dinotrain.distributed.ranks import is_main
from dinotrain.eval.online import Findings, OnlineEvaluation
from dinotrain.models.backbone import named_weights
from dinotrain.runs.best import prune_best
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import append_record, read_records
from dinotrain.runs.verdicts import append_verdicts
from dinotrain.train.checkpoints import Checkpoints
from dinotrain.train.infra.parallelize import in_eval_mode
from dinotrain.train.loggers.console import Console
from dinotrain.train.monitor.verdicts import Verdicts
from dinotrain.train.state import TrainState
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path


@dataclass
class Evaluator:
    """Every rank must call each method."""

    state: TrainState
    evaluation: OnlineEvaluation | None
    checkpoints: Checkpoints
    folder: RunFolder
    console: Console
    # While the backbone is frozen: the last findings, and each rank's digest of the weights that gave them.
    _cached_findings: Findings | None = field(default=None, init=False)
    _cached_digests: list[bytes] = field(default_factory=list, init=False)

    def is_due(self, step: int) -> bool:
        config = self.state.config
        return self.evaluation is not None and (step % config.eval.every == 0 or step == config.run.steps)

    def is_scored(self, step: int) -> bool:
        """Whether this job or an earlier one has scored the step."""
        return on_main_rank(lambda: any(record["step"] == step for record in read_records(self.folder.scores)))

    def score(self, step: int, workers: Workers) -> None:
        findings = self._evaluate_or_reuse(step, workers)
        verdicts = self._verdicts()
        record = on_main_rank(lambda: verdicts.judge(step, findings))
        if record and record.is_best:
            self.checkpoints.write_best(step)
        if not is_main():
            return
        picture_paths = self._save_pictures(step, findings)
        self.console.scores(step, findings.scores, picture_paths)
        lines = list(findings.warnings)
        run = self.state.config.run
        if record and step not in (run.steps, run.stop_at):  # The summary gives the last verdict.
            lines += verdicts.lines(record.verdicts, f"step {step}: verdict")
        for line in lines:
            self.console.say(line)
        if record:
            append_verdicts(self.folder, record)
        # A step counts as scored from here on, so this comes after everything that a resume would have to repeat.
        append_record(self.folder.scores, {"step": step, **findings.scores})
        prune_best(self.folder)

    def summary(self, step: int) -> list[str]:
        """Says whether the run has helped, and which step is the best. Only the main rank gets the lines."""
        return self._verdicts().summary(step) if self.evaluation and is_main() else []

    def _verdicts(self) -> Verdicts:
        assert self.evaluation is not None
        return Verdicts(self.state.config, self.evaluation, self.folder)

    def _source_size(self, step: int) -> int | None:
        """The second size at which the step is scored, if there is one."""
        config = self.state.config
        if not config.eval.source_size_images or step not in (0, config.run.steps):
            return None
        if step > 0 and not on_main_rank(self._verdicts().has_start):
            return None
        return config.other_source_size

    def _save_pictures(self, step: int, findings: Findings) -> dict[str, Path]:
        folder = self.folder.picture_path(step)
        fresh_staging_folder(folder)
        for name, picture in findings.pictures.items():
            picture.save(staging_path(folder) / f"{name}.png", compress_level=1)
        publish_folder(folder)
        return {name: folder / f"{name}.png" for name in findings.pictures}

    def _evaluate_or_reuse(self, step: int, workers: Workers) -> Findings:
        """While the backbone is frozen, reuse the last findings if the EMA has not changed.

        The schedule alone cannot tell whether it has: the patch embedding may learn early, and an EMA that an earlier
        stage handed over still moves towards its student.
        """
        source_size = self._source_size(step)
        frozen_steps = self.state.config.schedule.backbone_freeze.steps
        if not frozen_steps or step > frozen_steps:
            return self._evaluate(workers, source_size)
        digests = on_all_ranks(self._backbone_digest)
        if self._cached_findings is None or digests != self._cached_digests or source_size:
            self._cached_findings = self._evaluate(workers, source_size)
            self._cached_digests = digests
            return self._cached_findings
        return self._cached_findings._replace(image_scores=self._cached_findings.image_scores[:1])

    def _evaluate(self, workers: Workers, source_size: int | None) -> Findings:
        assert self.evaluation is not None
        runtime = self.state.runtime
        with in_eval_mode(self.state.network_to_score()) as network:
            return self.evaluation.look(network, runtime.world, runtime.device, workers, source_size)

    def _backbone_digest(self) -> bytes:
        """A hash of this rank's shards of the EMA's backbone, with BatchNorm's statistics."""
        digest = hashlib.sha256()
        for weight in named_weights(self.state.ema.backbone).values():
            values = local(weight.detach()).float().cpu() + 0.0  # turns -0 into 0, as the EMA's first update does
            digest.update(values.contiguous().numpy().data)
        return digest.digest()
