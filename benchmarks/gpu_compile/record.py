"""Records one case. It patches PyTorch for good, so it is a program of its own: `Case.run` starts it."""

import itertools
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_map_only

from benchmarks.gpu_compile.cases import Case
from benchmarks.gpu_compile.ledger import by_kernel, by_part, total
from benchmarks.gpu_compile.patches import GPUS, graph_count, patch_xformers, pretend_gpu
from benchmarks.gpu_compile.recorder import Recorder, resources
from benchmarks.pretend import pretend_group, pretend_world
from benchmarks.request import Request
from dinotrain.config.lengths import settle
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources import open_source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.devices import GpuInfo
from dinotrain.distributed import build_mesh
from dinotrain.optim.schedules import values_at
from dinotrain.train import step
from dinotrain.train.infra.runtime import choose_runtime, useful_kernels
from dinotrain.train.state import TrainState


def record(case: Case) -> dict[str, Any]:
    """The ledger of the last step, whose shapes an earlier one has had."""
    recorder, gpu, world = Recorder(), GPUS[case.sm], pretend_world(case.ranks)
    mode, source = pretend_gpu(case.sm, recorder), open_source(SAMPLE_TRAIN, "data.path")
    config = settle(Request([*case.words, f"data.path={SAMPLE_TRAIN}"]).config(case.ranks), len(source))
    runtime = choose_runtime(config, world, GpuInfo(gpu.name, (gpu.major, gpu.minor)))
    if config.compute.kernels is None:  # as if they had won their trials; only a GPU can choose among the others
        winners = [one for one in useful_kernels(config, runtime) if one not in ("templates", "float8_cublas")]
        runtime = replace(runtime, kernels=tuple(winners))
    if runtime.attention == "xformers":
        patch_xformers()
    teacher = Request(list(case.teacher)).config() if case.teacher else None
    steps, graphs = _steps(config), []
    raws = [draw_batch(config, source, number, 0) for number in steps]
    with pretend_group(world, runtime.device):
        mesh = build_mesh(runtime.device, range(case.ranks), runtime.shard_size) if runtime.uses_fsdp else None
        with mode:
            state = TrainState(config, runtime, NetworkSpec(teacher.model, teacher.heads) if teacher else None, mesh)
            for number, raw in zip(steps, tree_map_only(Tensor, mode.from_tensor, raws), strict=True):
                recorder.begin_step()
                try:
                    batches = [
                        finish_batch(raw, config, runtime.device, runtime.dtype, runtime.compile)
                        for _ in range(config.micro_batches // case.ranks)
                    ]
                    step.train_step(state, batches, values_at(config, number, len(source)))
                except (DataDependentOutputException, DynamicOutputShapeException) as error:
                    return {"error": f"the step reads a value from the GPU, with {error.func}"}
                graphs.append(graph_count())
                del batches
    usage = {name: [resources(cubin) for cubin in compile()] for name, compile in recorder.kernels.items()}
    spilling = {name for name, binaries in usage.items() if any(one["stack_bytes"] for one in binaries)}
    return total(recorder.calls) | {
        "gpu": gpu.name,
        "fast_paths": [runtime.attention, *runtime.kernels],
        "peak_memory_mib": round(recorder.peak / 2**20),
        "graphs": graphs[-1],
        "new_graphs": graphs[-1] - graphs[-2],
        "waits": recorder.waits,
        "cubins": sum(map(len, usage.values())),
        "most_registers": max(one["registers"] for binaries in usage.values() for one in binaries),
        "spills": sorted({f"{call.part}: {call.name}" for call in recorder.calls if call.name in spilling}),
        "parts": by_part(recorder.calls),
        "kernels": by_kernel(recorder.calls),
    }


def _steps(config: Config) -> list[int]:
    """Two with the same crop sizes, and other values of the schedules. Of a mix of sizes, the commonest."""
    assert config.run.steps is not None
    crops = max(config.by_size(), key=lambda entry: entry[1])[0].crops
    starts = config.run.steps // 20, config.run.steps // 10
    return [next(n for n in itertools.count(start) if config_at(config, n).crops == crops) for start in starts]


def main() -> None:
    fields, out = sys.argv[1:]
    Path(out).write_text(json.dumps(record(Case(**json.loads(fields)))))
    os._exit(0)  # PyTorch's destructors would trip over the patches


if __name__ == "__main__":
    main()
