"""The cases that `make gpu-compile` compiles, and the budgets that they are held to."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.request import run_python


@dataclass(frozen=True)
class Case:
    overrides: Sequence[str]  # the run's settings, in which each rank gets one micro-batch
    ranks: int = 1
    sm: int = 90  # the GPU's compute capability: 90 for an H100, 80 for an A100
    teacher: Sequence[str] = ()  # the overrides of the run that made a frozen teacher
    crops: Sequence[int] = ()  # the global and local size to record out of a mix of sizes; by default the commonest
    embeds: bool = False  # record a batch of `dinotrain embed` with the recipe's backbone, and not a step

    def run(self, program: Sequence[str] = ("-m", "benchmarks.gpu.compile.record")) -> dict[str, Any]:
        """Record the case in a new process. Return the summary of its operator trace, or an `error`."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder) / "trace.json"
            environment = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            error = run_python([*program, json.dumps(asdict(self)), str(out)], None, environment=environment)
            return {"error": error} if error else json.loads(out.read_text())


class Budget(NamedTuple):
    launches: float = math.inf
    gb_outside_products: float = math.inf
    modelled_ms: float = math.inf
    peak_memory_mib: float = math.inf


def _two_blocks(recipe: str, *overrides: str, ranks: int = 1, teacher: Sequence[str] = ()) -> Case:
    """A case with one inner block and the last one, which compiles the same graphs as any greater depth."""
    return Case([f"recipe={recipe}", "model.depth=2", *overrides], ranks, teacher=teacher)


_AS_IF_DEEP = "compute.keep_weights_mib=0"  # The whole 7B is too large to keep its gathered weights.
_SELECTIVE = "compute.recompute=selective"
_LATER_STAGE = _AS_IF_DEEP, "init.weights=unread"  # Such a recipe requires weights, but recording never opens them.
# `compute.recompute=auto` chooses this for all 40 blocks.
_HIGHRES = _two_blocks("dinov3_7b_highres", *_LATER_STAGE, "compute.recompute=full", ranks=256)
_ON_H100 = {
    "dinov3_vitl16/1": Case(["recipe=dinov3_vitl16"]),
    "dinov3_vitl16/8": Case(["recipe=dinov3_vitl16"], 8),
    "dinov3_vitl16/8/float8": Case(["recipe=dinov3_vitl16", "compute.float8=rowwise"], 8),
    "dinov3_vitl16/8/tensorwise": Case(["recipe=dinov3_vitl16", "compute.float8=tensorwise"], 8),
    "dinov3_vits16/8": Case(["recipe=dinov3_vitl16", "model=vit_s"], 8),
    "dinov3_7b/256": Case(["recipe=dinov3_7b"], 256),
    "embed/dinov3_vitl16": Case(["recipe=dinov3_vitl16"], embeds=True),
    "two_blocks/embed": replace(_two_blocks("dinov3_vitl16"), embeds=True),
    "two_blocks/dinov3_vitl16/1": _two_blocks("dinov3_vitl16"),
    "two_blocks/dinov3_vitl16/8/float8": _two_blocks("dinov3_vitl16", "compute.float8=rowwise", ranks=8),
    "two_blocks/dinov3_7b/256": _two_blocks("dinov3_7b", _AS_IF_DEEP, ranks=256),
    "two_blocks/tensorwise/256": _two_blocks(
        "dinov3_7b", _AS_IF_DEEP, _SELECTIVE, "compute.float8=tensorwise", "compute.float8_all_gather=true", ranks=256
    ),
    "two_blocks/dino/1": _two_blocks("dino_vits16"),
    "two_blocks/ibot/1": _two_blocks("ibot_vits16"),
    "two_blocks/dinov2/8": _two_blocks("dinov2_vitl16", ranks=8),
    "two_blocks/gram/256": _two_blocks("dinov3_7b_gram", *_LATER_STAGE, _SELECTIVE, ranks=256),
    "two_blocks/highres/256": _HIGHRES,
    "two_blocks/highres_768/256": replace(_HIGHRES, crops=(768, 336)),
    "two_blocks/distillation/8": _two_blocks(
        "dinov3_distill", "distill.teacher=unread", ranks=8, teacher=["recipe=dinov3_7b", "model.depth=2"]
    ),
    "two_blocks/varlen/1": _two_blocks("dinov3_vitl16", "compute.attention=varlen"),
    "two_blocks/xformers/1": _two_blocks("dinov3_vitl16", "compute.attention=xformers"),
}
CASES = _ON_H100 | {
    f"{name}/sm_80": replace(case, sm=80)
    for name, case in _ON_H100.items()
    if "tensorwise" not in name and "float8" not in name  # an A100 has no float8
}

# The full cases have the project's targets. The others have today's counts, so that any added pass shows in CI.
BUDGETS = {
    "dinov3_vitl16/1": Budget(2200, 145, 169, 35712),
    "dinov3_vitl16/8": Budget(modelled_ms=165),
    "dinov3_vitl16/8/float8": Budget(modelled_ms=130),
    "dinov3_7b/256": Budget(modelled_ms=580, peak_memory_mib=50000),
    "two_blocks/embed": Budget(51, 1.08, peak_memory_mib=290),
    "two_blocks/dinov3_vitl16/1": Budget(486, 17.27, peak_memory_mib=4580),
    "two_blocks/dinov3_vitl16/8/float8": Budget(606, 16.84, peak_memory_mib=3210),
    "two_blocks/dinov3_7b/256": Budget(617, 25.56, peak_memory_mib=4340),
    "two_blocks/tensorwise/256": Budget(725, 32.54, peak_memory_mib=3880),
    "two_blocks/dino/1": Budget(365, 7.85, peak_memory_mib=1770),
    "two_blocks/ibot/1": Budget(423, 7.86, peak_memory_mib=1660),
    "two_blocks/dinov2/8": Budget(549, 14.61, peak_memory_mib=2810),
    "two_blocks/gram/256": Budget(718, 46.34, peak_memory_mib=6250),
    "two_blocks/highres/256": Budget(752, 62.72, peak_memory_mib=5630),
    "two_blocks/highres_768/256": Budget(813, 142.69, peak_memory_mib=9420),
    "two_blocks/distillation/8": Budget(558, 25.94, peak_memory_mib=4650),
    "two_blocks/varlen/1": Budget(480, 17.27, peak_memory_mib=4580),
    "two_blocks/xformers/1": Budget(482, 17.52, peak_memory_mib=4590),
    "two_blocks/dinov3_vitl16/1/sm_80": Budget(486, 17.27, peak_memory_mib=4580),
    "two_blocks/dinov3_7b/256/sm_80": Budget(556, 26.13, peak_memory_mib=4610),
}
# The tensorwise case is too slow to compile in CI.
IN_CI = [name for name in BUDGETS if name.startswith("two_blocks/") and "tensorwise" not in name]


def problems(name: str, trace: dict[str, Any]) -> list[str]:
    """List what is wrong with the trace of the case `name`."""
    if "error" in trace:
        return [trace["error"]]
    found = []
    for key, limit in BUDGETS.get(name, Budget())._asdict().items():
        if trace[key] > limit:
            found.append(f"{key} is {trace[key]:,}, over its budget of {limit:,}")
    found += [f"the host waits for {what}" for what in trace["waits"]]
    found += [f"{kernel} spills registers" for kernel in trace["spills"] if " blocks" in kernel]
    if trace["new_graphs"]:
        found.append(f"a step with known shapes compiled {trace['new_graphs']} new graphs")
    return found
