"""A sum of weighted loss terms that remembers each term for the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# The metrics of the built-in terms, in the order in which the console shows them.
TERM_NAMES = ("dino", "ibot", "match_cls", "match_patches", "neighbours", "koleo", "kde", "sigreg", "gram")


@dataclass(frozen=True)
class LossTerms:
    """Zero or more scalar loss terms. `LossTerms()` stands for a term that is switched off, and costs nothing."""

    weighted: tuple[Tensor, ...] = ()  # the summands of the loss
    unweighted: dict[str, Tensor] = field(default_factory=dict)  # the values to log, by the name of their metric

    @classmethod
    def single(cls, name: str, value: Tensor, weight: float) -> "LossTerms":
        return cls((weight * value,), {name: value})

    def __add__(self, other: "LossTerms") -> "LossTerms":
        return LossTerms(self.weighted + other.weighted, self.unweighted | other.unweighted)

    def total(self) -> Tensor:
        """The sum of the weighted terms, from left to right. There must be at least one."""
        return sum(self.weighted[1:], start=self.weighted[0])


def average(losses: Sequence[LossTerms]) -> LossTerms:
    """The mean over micro-batches, which all have the same terms."""
    if len(losses) == 1:
        return losses[0]
    total = torch.stack([loss.total() for loss in losses]).mean()
    unweighted = {}
    for name in losses[0].unweighted:
        unweighted[name] = torch.stack([loss.unweighted[name] for loss in losses]).mean()
    return LossTerms((total,), unweighted)
