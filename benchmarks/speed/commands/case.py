"""How a case is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

GROWTH = 10


@dataclass(frozen=True)
class Workload:
    inputs: Path  # the folder that the case's `make` filled
    size: int
    out: Path  # does not exist yet, and is removed afterwards


Call = Callable[[Workload], object]


@dataclass(frozen=True)
class Case:
    """`ours` and `plain` do the same job, at `size` and at ten times that.

    If `ours` is text, it is the arguments of `dinotrain`, with {inputs}, {size} and {out} filled in, and both sides
    are timed as whole processes. If it is a function, each side is first called on another input, untimed.

    The functions are pickled, so each is a module's own function or a `functools.partial` of one. They import their
    libraries inside, so that neither side pays for the other's imports.
    """

    name: str
    size: int
    unit: str  # what `size` counts
    make: Callable[[Path, int], object]  # fills an empty folder; cases with the same `make` and size share it
    ours: str | Call
    plain: Call
    peer: str  # the libraries that `plain` uses; "floor: ..." if it does only the least part of the job

    @property
    def sizes(self) -> tuple[int, int]:
        return self.size, GROWTH * self.size
