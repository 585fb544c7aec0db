"""The child process of the start-up check, which compares a fast path with its reference and times both.

It reports each stage before it begins, because after a crash it could not say what it was doing.
"""

import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from dinotrain.kernels.float8 import FLOAT8_KERNELS
from dinotrain.train.infra.kernel_selection.messages import CheckRequest, CheckResult, Stage
from dinotrain.train.infra.kernel_selection.workloads import Workload, block_workload, update_workload
from dinotrain.train.infra.runtime import Runtime, check_attention, configure_torch
from dinotrain.utils.parallel import die_with_parent
from dinotrain.utils.torch_internals import allow_graphs

# The allowed error, relative to the reference's norm. On a CPU, rounding alone makes two attention back ends differ by
# 2% in bf16 and by 7% in float8.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.06}
_FLOAT8_TOLERANCE = 0.2
_WORST_VALUE_FACTOR = 2.5  # A single value may be off by this many tolerances, relative to the largest value.
_MAX_ROUNDS = 16
_PASSES = 4  # in one round on a GPU. They are queued without waiting in between, as a network's blocks are.
_ENOUGH_TIMING_S = 3


def run_check(request: CheckRequest, connection: Connection) -> CheckResult:
    connection.send(Stage())
    check_attention(request.fast.attention, request.fast.device.type == "cuda", request.fast.dtype == torch.bfloat16)
    *earlier_pairs, last_pair = _comparisons(request)
    for reference, fast in earlier_pairs:
        result = _compare(request._replace(reference=reference, fast=fast, is_timed=False), connection)
        if result.fault:
            return result
    reference, fast = last_pair
    return _compare(request._replace(reference=reference, fast=fast), connection)


def _compare(request: CheckRequest, connection: Connection) -> CheckResult:
    """Build and compare two workloads. Returning frees them, so that the next pair has their memory."""
    build = update_workload if request.name == "adamw" else block_workload

    connection.send(Stage(compiles=request.reference.compile, runs_reference=True))
    run_reference = build(request.shapes, request.reference)
    expected = run_reference()
    _synchronize(request.reference)

    connection.send(Stage(compiles=request.fast.compile))
    run_fast = build(request.shapes, request.fast)
    actual = run_fast()
    _synchronize(request.fast)

    connection.send(Stage())
    difference = _describe_difference(actual, expected, has_float8=bool(request.fast.float8))
    if difference or not request.is_timed:
        return CheckResult(difference)
    del actual, expected  # The timing needs their memory.
    return _time_both(run_fast, run_reference, request.fast)


def _comparisons(request: CheckRequest) -> list[tuple[Runtime, Runtime]]:
    """Return the pairs of (reference, fast) runtimes to compare. The last pair is the one that is timed.

    The first pair is eager, so that a hang cannot be mistaken for compilation. It also leaves out float8 and its
    rounding errors, unless a float8 kernel is being checked.
    """

    def simplify(runtime: Runtime) -> Runtime:
        return replace(runtime, compile=False, float8=runtime.float8 if request.name in FLOAT8_KERNELS else None)

    pairs = [(simplify(request.reference), simplify(request.fast))]
    # Compilation and float8 change only the blocks, and not the optimizer's update.
    if request.name != "adamw" and simplify(request.fast) != request.fast:
        pairs.append((request.reference, request.fast))
    return pairs


@torch.no_grad()
def _describe_difference(actual: dict[str, Tensor], expected: dict[str, Tensor], has_float8: bool) -> str | None:
    """The 2-norm reveals a small error everywhere, and the maximum norm reveals a few wrong rows."""
    for name, reference in expected.items():
        tolerance = _FLOAT8_TOLERANCE if has_float8 else _TOLERANCES[reference.dtype]
        for order, limit in ((2, tolerance), (torch.inf, _WORST_VALUE_FACTOR * tolerance)):
            error = torch.linalg.vector_norm(actual[name].float() - reference, order)
            size = torch.linalg.vector_norm(reference.float(), order)
            if not error <= limit * size:  # This form also catches NaN.
                return f"{name} differs from the reference by {error / size:.1%}, and {limit:.1%} is allowed"
    return None


def _time_both(run_fast: Workload, run_reference: Workload, runtime: Runtime) -> CheckResult:
    """The two take turns, because a GPU's clock rate drifts."""
    fast_s: list[float] = []
    reference_s: list[float] = []
    while len(fast_s) < _MAX_ROUNDS and _PASSES * (sum(fast_s) + sum(reference_s)) < _ENOUGH_TIMING_S:
        reference_s.append(_seconds_per_pass(run_reference, runtime))
        fast_s.append(_seconds_per_pass(run_fast, runtime))
    return CheckResult(seconds=tuple(fast_s), reference_seconds=tuple(reference_s))


def _seconds_per_pass(workload: Workload, runtime: Runtime) -> float:
    passes = _PASSES if runtime.device.type == "cuda" else 1
    started = time.perf_counter()
    for _ in range(passes):
        workload()
    _synchronize(runtime)
    return (time.perf_counter() - started) / passes


def _synchronize(runtime: Runtime) -> None:
    if runtime.device.type == "cuda":
        torch.cuda.synchronize()


def main() -> None:
    die_with_parent()
    allow_graphs(64)  # Every check compiles new graphs.
    connection = Connection(int(sys.argv[1]))
    while True:
        request: CheckRequest = connection.recv()
        configure_torch(request.settings, request.fast.device)
        if request.fast.device.type == "cuda":
            torch.cuda.set_device(request.fast.device)
        connection.send(run_check(request, connection))


if __name__ == "__main__":
    main()
