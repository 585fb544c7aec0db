"""The program that runs the trials. It names each stage as it begins, since it may not live to name a failure."""

import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from dinotrain.train.infra.float8 import FLOAT8_KERNELS
from dinotrain.train.infra.kernel_selection.messages import Outcome, Question, Stage
from dinotrain.train.infra.kernel_selection.trials import Trial, block_trial, update_trial
from dinotrain.train.infra.runtime import Runtime, check_attention, configure_torch
from dinotrain.utils.parallel import die_with_parent
from dinotrain.utils.torch_internals import allow_graphs

# Relative to the norm. On a CPU, rounding alone parts two attention back ends by 2% in bf16 and by 7% in float8.
_TOLERANCES, _FLOAT8_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.06}, 0.2
_WORST_VALUE = 2.5  # times as much, relative to the largest value
_ROUNDS, _PASSES = 16, 4  # passes follow one another unawaited, as blocks do
_ENOUGH_S = 3  # of timing


def answer(question: Question, connection: Connection) -> Outcome:
    build = update_trial if question.name == "adamw" else block_trial
    reference, fast = question.reference, question.fast
    connection.send(Stage())
    check_attention(fast.attention, fast.device.type == "cuda", fast.dtype == torch.bfloat16)
    # Eagerly first, where a hang cannot pass for compilation, and without float8's noise unless that is on trial.
    eager = [
        replace(one, compile=False, float8=one.float8 if question.name in FLOAT8_KERNELS else None)
        for one in (reference, fast)
    ]
    for pair in [eager] if eager[1] == fast or build is update_trial else [eager, [reference, fast]]:
        trials, results = [], []
        for runtime in pair:
            connection.send(Stage(compiles=runtime.compile, runs_reference=runtime is pair[0]))
            trials.append(build(question.shapes, runtime))
            results.append(trials[-1]())
            _wait(runtime)
        connection.send(Stage())
        if difference := _difference(results[1], results[0], has_float8=bool(pair[1].float8)):
            return Outcome(difference)
    if not question.is_timed:
        return Outcome()
    del results
    times: list[list[float]] = []
    while len(times) < _ROUNDS and _PASSES * sum(map(sum, times)) < _ENOUGH_S:  # in turn, as clock rates drift
        times.append([_seconds(trial, fast) for trial in trials])
    reference_s, fast_s = zip(*times, strict=True)
    return Outcome(None, fast_s, reference_s)


@torch.no_grad()
def _difference(found: dict[str, Tensor], wanted: dict[str, Tensor], has_float8: bool) -> str | None:
    """The norm shows a small error everywhere, and the largest value a few wrong rows."""
    for name, tensor in wanted.items():
        tolerance = _FLOAT8_TOLERANCE if has_float8 else _TOLERANCES[tensor.dtype]
        for order, limit in ((2, tolerance), (torch.inf, _WORST_VALUE * tolerance)):
            gap, size = (torch.linalg.vector_norm(one, order) for one in (found[name].float() - tensor, tensor.float()))
            if not gap <= limit * size:
                return f"{name} differs from the reference by {gap / size:.1%}, and {limit:.1%} is allowed"
    return None


def _seconds(trial: Trial, runtime: Runtime) -> float:
    started, passes = time.perf_counter(), _PASSES if runtime.device.type == "cuda" else 1
    for _ in range(passes):
        trial()
    _wait(runtime)
    return (time.perf_counter() - started) / passes


def _wait(runtime: Runtime) -> None:
    if runtime.device.type == "cuda":
        torch.cuda.synchronize()


def main() -> None:
    die_with_parent()
    allow_graphs(64)  # every trial has graphs of its own
    connection = Connection(int(sys.argv[1]))
    while True:
        question: Question = connection.recv()
        configure_torch(question.settings, question.fast.device)
        if question.fast.device.type == "cuda":
            torch.cuda.set_device(question.fast.device)
        connection.send(answer(question, connection))


if __name__ == "__main__":
    main()
