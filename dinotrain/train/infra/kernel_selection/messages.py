"""The messages between the trainer and the child process of the start-up check."""

from typing import NamedTuple

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.train.infra.kernel_selection.workloads import WorkloadShapes
from dinotrain.train.infra.runtime import Runtime

TIMED_OUT = "gave no answer in"  # the phrase by which a stored reason shows a timeout


class CheckRequest(NamedTuple):
    """Asks the child to compare two runtimes, which differ in the fast path `name`."""

    name: str
    fast: Runtime
    reference: Runtime
    shapes: WorkloadShapes
    settings: ComputeConfig
    is_timed: bool


class Stage(NamedTuple):
    """What the child is about to do. It sets the time limit, and says whose fault a crash would be."""

    compiles: bool = False
    runs_reference: bool = False


class CheckResult(NamedTuple):
    fault: str | None = None  # why the fast path cannot be used; None if it agrees with the reference
    seconds: tuple[float, ...] = ()  # the fast path's time in each round, if it was timed
    reference_seconds: tuple[float, ...] = ()
    is_final: bool = True  # False if the fault may lie elsewhere, so that a later start should check again
