"""The outcome of a paired comparison of two models, as it is stored and as it is put into words."""

from dataclasses import asdict, dataclass
from typing import Any

from dinotrain.config.schema.training import Config

BETTER = "better"
WORSE = "worse"
CANNOT_TELL = "cannot tell"
STARTING_WEIGHTS = "the starting weights"
PART_TITLES = {"knn": "standardised k-NN", "logistic": "logistic probe", "few_shot": "5-shot"}


def name_start(config: Config) -> str:
    """What the verdicts of a run compare it with. A resume may drop `init.weights`, but it keeps the record."""
    had_weights = config.init.weights or config.record.source_size
    return STARTING_WEIGHTS if had_weights else "the random starting weights"


@dataclass(frozen=True)
class Difference:
    """One accuracy of both models, in percent."""

    before: float
    after: float
    interval: list[float] | None  # 95%, of `after - before`; None if there are too few groups
    answer: str
    reason: str | None  # why the answer is `CANNOT_TELL`

    def describe(self) -> str:
        gain = f"{self.after - self.before:+z.1f}"
        if self.interval:
            low, high = self.interval
            gain += f" (95% interval {low:+z.1f} to {high:+z.1f})"
        return gain


@dataclass(frozen=True)
class Verdict:
    image_size: int
    images: int  # that were scored
    groups: int
    bank_images: int  # that the classifiers learnt from
    differences: dict[str, Difference]  # of `score`, and of the parts whose mean it is

    @property
    def score(self) -> Difference:
        return self.differences["score"]

    @property
    def answer(self) -> str:
        return self.score.answer

    def headline(self) -> str:
        """The answer, with the reason for a doubt, or with the parts that fell although the score rose."""
        text = self.answer
        if self.score.reason:
            text += f", because {self.score.reason}"
        fallen = [title for name, title in PART_TITLES.items() if self.differences[name].answer == WORSE]
        if fallen and self.answer != WORSE:
            text += f", but worse in {' and '.join(fallen)}"
        return text

    def describe(self, reference: str = STARTING_WEIGHTS) -> str:
        score = self.score
        scored = f"{self.images:,} images"
        if self.groups < self.images:
            scored += f" in {self.groups:,} groups"
        parts = []
        for name, title in PART_TITLES.items():
            part = self.differences[name]
            parts.append(f"{title} {part.before:.1f} to {part.after:.1f}")
        return (
            f"against {reference} at {self.image_size} px: {self.headline()}. "
            f"Score {score.before:.1f} to {score.after:.1f}, {score.describe()} on {scored}; {', '.join(parts)}"
        )

    def as_json(self) -> dict[str, Any]:
        return {"answer": self.answer, **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Verdict":
        differences = {name: Difference(**fields) for name, fields in stored["differences"].items()}
        return cls(stored["image_size"], stored["images"], stored["groups"], stored["bank_images"], differences)
