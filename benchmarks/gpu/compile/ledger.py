"""The cost model. Launches, bytes and FLOPs are counted; every time is derived from them, and none is measured."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# What an H100 sustains, in FLOP/s and bytes/s, and the least that a launch takes.
BF16_RATE, FLOAT8_RATE, ATTENTION_RATE, ATTENTION_BACKWARD_RATE = 650e12, 1200e12, 300e12, 200e12
BANDWIDTH, LAUNCH_S = 2.6e12, 2e-6
DIAGNOSTICS = "diagnostics"  # the part that only logged steps have


class Call(NamedTuple):
    """An operator or a Triton kernel, as the step gives it to the GPU."""

    part: str  # of the step
    name: str
    launches: int
    bytes: int
    flops: int
    tensors: str  # their types and shapes

    @property
    def kind(self) -> str:
        if self.name.startswith(("c10d", "_c10d")):
            return "collectives"
        if re.match(r"aten::(mm|addmm|bmm|_scaled_mm)", self.name):
            return "products"
        return (
            "attention" if re.match(r"aten::_scaled_dot|aten::_flash_att|torch_attn::|xformers", self.name) else "other"
        )

    @property
    def seconds(self) -> float:
        """The slowest of arithmetic, memory and launching. Collectives are taken to overlap with the rest."""
        if self.kind == "collectives":
            return 0.0
        rate = FLOAT8_RATE if "_scaled_mm" in self.name else BF16_RATE
        if self.kind == "attention":
            rate = ATTENTION_BACKWARD_RATE if "backward" in self.name else ATTENTION_RATE
        return max(self.flops / rate, self.bytes / BANDWIDTH, self.launches * LAUNCH_S)


def total(calls: list[Call]) -> dict[str, Any]:
    return {
        "launches": sum(call.launches for call in calls),
        "gb_outside_products": round(sum(call.bytes for call in calls if call.kind == "other") / 1e9, 3),
        "tflop": round(sum(call.flops for call in calls) / 1e12, 3),
        "modelled_ms": round(sum(call.seconds for call in calls) * 1e3, 3),
    }


def by_part(calls: Iterable[Call]) -> dict[str, dict[str, Any]]:
    def row(call: Call) -> str:
        return {"collectives": call.kind, "other": call.part}.get(call.kind, f"{call.part}: {call.kind}")

    return _totals(calls, row)


def by_kernel(calls: Iterable[Call]) -> dict[str, dict[str, Any]]:
    return _totals(calls, lambda call: f"{call.part}: {call.name[:60]} {call.tensors}")


def _totals(calls: Iterable[Call], row: Callable[[Call], str]) -> dict[str, dict[str, Any]]:
    rows = defaultdict(list)
    for call in calls:
        rows[row(call)].append(call)
    return {name: total(rows[name]) for name in sorted(rows)}
