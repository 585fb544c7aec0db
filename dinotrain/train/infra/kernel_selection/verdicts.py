"""Decides from a check's result whether a fast path is used, and words the reason for the log."""

import statistics
from collections.abc import Sequence

from dinotrain.train.infra.kernel_selection.messages import CheckResult

# A path is clearly faster if it saves more than `_MARGIN` of the time in at least `_ROUNDS_TO_WIN` of the rounds.
_MARGIN = 0.01
_ROUNDS_TO_WIN = 0.75


def has_passed(name: str, result: CheckResult) -> bool:
    if result.fault:
        # The reference attention is the first to run out of memory, which says nothing against PyTorch's SDPA.
        return name == "sdpa" and not result.is_final
    if not result.seconds:
        return True
    if name == "sdpa":  # It needs far less memory than the reference, so it stays unless it is clearly slower.
        return not _is_clearly_faster(result.reference_seconds, result.seconds)
    return _is_clearly_faster(result.seconds, result.reference_seconds)


def describe_verdict(result: CheckResult, is_used: bool) -> str:
    if result.fault:
        verdict = "used unchecked" if is_used else "not used"
        return f"{verdict}, because {result.fault}"
    if not result.seconds:
        return "used; it agrees with the reference" if is_used else "not used, because another back end is faster"

    fast_s = statistics.median(result.seconds)
    reference_s = statistics.median(result.reference_seconds)
    times = f"{fast_s * 1e3:.2f} against {reference_s * 1e3:.2f} ms"
    is_faster = _is_clearly_faster(result.seconds, result.reference_seconds)
    if is_used:
        speed = "faster" if is_faster else "not clearly slower"
        return f"used; it agrees with the reference and is {speed}, {times}"
    if is_faster:
        return "not used, because another back end is faster"
    speed = "slower" if fast_s > reference_s else "not clearly faster"
    return f"not used, because it is {speed}, {times}"


def _is_clearly_faster(seconds: Sequence[float], other_seconds: Sequence[float]) -> bool:
    rounds_won = sum(time < (1 - _MARGIN) * other for time, other in zip(seconds, other_seconds, strict=True))
    return rounds_won >= _ROUNDS_TO_WIN * len(seconds)
