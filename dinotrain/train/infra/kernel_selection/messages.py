"""What the trainer and its child process say to each other."""

from typing import NamedTuple

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.train.infra.kernel_selection.trials import Shapes
from dinotrain.train.infra.runtime import Runtime


class Question(NamedTuple):
    name: str  # of the fast path
    fast: Runtime
    reference: Runtime
    shapes: Shapes
    settings: ComputeConfig
    is_timed: bool


class Stage(NamedTuple):
    compiles: bool = False
    runs_reference: bool = False


class Outcome(NamedTuple):
    fault: str | None = None
    seconds: tuple[float, ...] = ()  # of each round, if it was timed
    reference_seconds: tuple[float, ...] = ()
    is_final: bool = True  # false if the fault may not be the fast path's own
