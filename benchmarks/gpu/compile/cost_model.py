"""Sums up an operator trace. Launches, bytes and FLOPs are counted. Times are derived from them, and not measured."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dinotrain.train.infra.gpus import H100_SUSTAINED

LAUNCH_S = 2e-6  # the least time that one launch takes
DIAGNOSTICS = "diagnostics"  # the part of the step that only logged steps have
_PRODUCTS = re.compile(r"aten::(mm|addmm|bmm|_scaled_mm)")
_ATTENTION = re.compile(r"aten::_scaled_dot|aten::_flash_att|torch_attn::|xformers")


class Call(NamedTuple):
    """One entry of the trace: an operator or a Triton kernel that the step gives to the GPU."""

    part: str  # of the step
    name: str
    launches: int
    bytes: int
    flops: int
    tensors: str  # the types and shapes of the largest ones

    @property
    def kind(self) -> str:
        if self.name.startswith(("c10d", "_c10d")):
            return "collectives"
        if _PRODUCTS.match(self.name):
            return "products"
        if _ATTENTION.match(self.name):
            return "attention"
        return "other"

    @property
    def seconds(self) -> float:
        """The slowest of arithmetic, memory and launching on an H100. Collectives are taken to overlap."""
        if self.kind == "collectives":
            return 0.0
        return max(self.flops / self._flop_rate, self.bytes / H100_SUSTAINED.memory, self.launches * LAUNCH_S)

    @property
    def _flop_rate(self) -> float:
        if self.kind == "attention":
            return H100_SUSTAINED.attention_backward if "backward" in self.name else H100_SUSTAINED.attention
        return H100_SUSTAINED.float8 if "_scaled_mm" in self.name else H100_SUSTAINED.bf16


def total(calls: list[Call]) -> dict[str, Any]:
    return {
        "launches": sum(call.launches for call in calls),
        "gb_outside_products": round(sum(call.bytes for call in calls if call.kind == "other") / 1e9, 3),
        "tflop": round(sum(call.flops for call in calls) / 1e12, 3),
        "modelled_ms": round(sum(call.seconds for call in calls) * 1e3, 3),
    }


def by_part(calls: Iterable[Call]) -> dict[str, dict[str, Any]]:
    def row(call: Call) -> str:
        if call.kind == "collectives":
            return call.kind
        if call.kind == "other":
            return call.part
        return f"{call.part}: {call.kind}"

    return _totals(calls, row)


def by_kernel(calls: Iterable[Call]) -> dict[str, dict[str, Any]]:
    return _totals(calls, lambda call: f"{call.part}: {call.name[:60]} {call.tensors}")


def _totals(calls: Iterable[Call], row: Callable[[Call], str]) -> dict[str, dict[str, Any]]:
    rows = defaultdict(list)
    for call in calls:
        rows[row(call)].append(call)
    return {name: total(rows[name]) for name in sorted(rows)}
