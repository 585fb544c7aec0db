"""What a checkpoint says about the run's past."""

from collections.abc import Sequence
from typing import NamedTuple


class Origin(NamedTuple):
    """Weights that went into others."""

    name: str
    step: int = 0
    role: str = ""
    licence: str | None = None


class Change(NamedTuple):
    """A fork, or a change of settings or data."""

    step: int  # the steps done before it
    what: str


class Position(NamedTuple):
    """How far a run has come in one source's stream of shuffled passes."""

    name: str
    fingerprint: str
    seed: int
    taken: int = 0
    gaps: Sequence[Sequence[int]] = ()  # oldest first: after how many taken images, and how many are left out there
