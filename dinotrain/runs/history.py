"""The records in which a checkpoint describes the run's past: its source weights, its changes and its data position."""

from collections.abc import Sequence
from typing import NamedTuple


class Origin(NamedTuple):
    """Weights that a run derives from, such as its initial weights or its teacher."""

    name: str
    step: int = 0
    role: str = ""
    licence: str | None = None


class Change(NamedTuple):
    """A fork, or a change of settings or data at a resume."""

    step: int  # the number of steps that were done before the change
    what: str


class Position(NamedTuple):
    """How far a run has come in the stream of shuffled passes over one data source."""

    name: str
    fingerprint: str
    seed: int
    taken: int = 0  # images
    # The skipped parts of the stream, oldest first. Each is a pair: the images taken before it, and the images skipped.
    gaps: Sequence[Sequence[int]] = ()
