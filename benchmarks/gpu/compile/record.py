"""Records one case. It patches PyTorch for good, so it is a program of its own: `Case.run` starts it."""

import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_map_only

from benchmarks.gpu.compile.cases import Case
from benchmarks.gpu.compile.ledger import DIAGNOSTICS, by_kernel, by_part, total
from benchmarks.gpu.compile.patches import GPUS, graph_count, patch_xformers, pretend_gpu
from benchmarks.gpu.compile.recorder import Recorder, resources
from benchmarks.speed.pretend import pretend_group, pretend_world
from benchmarks.speed.request import Request
from dinotrain.config.lengths import settle
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.inference import EmbedSettings
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.loader import Workers
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources import open_source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.process_groups import build_mesh
from dinotrain.inference import passes
from dinotrain.inference.compiling import compile_encoder
from dinotrain.inference.encoder import Encoder
from dinotrain.inference.features import Inference
from dinotrain.inference.views import Viewing
from dinotrain.models.network import build_backbone
from dinotrain.optim.schedules import values_at
from dinotrain.train import step
from dinotrain.train.infra.runtime import choose_runtime, useful_kernels
from dinotrain.train.state import TrainState


def record(case: Case) -> dict[str, Any]:
    return _record_embedding(case) if case.embeds else _record_step(case)


def _record_step(case: Case) -> dict[str, Any]:
    """The ledger of the last step, whose shapes an earlier one has had. Its diagnostics are counted apart."""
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
    steps, graphs = _steps(config, case.crops), []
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
                    step.train_step(state, batches, values_at(config, number, len(source)), with_diagnostics=True)
                except (DataDependentOutputException, DynamicOutputShapeException) as error:
                    return {"error": f"the step reads a value from the GPU, with {error.func}"}
                graphs.append(graph_count())
                del batches
    diagnostics = total([call for call in recorder.calls if call.part == DIAGNOSTICS])
    recorder.calls = [call for call in recorder.calls if call.part != DIAGNOSTICS]
    ledger = _ledger(recorder, gpu.name, [runtime.attention, *runtime.kernels], graphs)
    mean_ms = ledger["modelled_ms"] + diagnostics["modelled_ms"] / config.log.every
    return ledger | {DIAGNOSTICS: diagnostics, "mean_modelled_ms": round(mean_ms, 3)}


def _record_embedding(case: Case) -> dict[str, Any]:
    """The ledger of one batch among others, from its pixels on the host to an earlier one's features there."""
    recorder, gpu, world = Recorder(downloads=True), GPUS[case.sm], pretend_world(1)
    mode, device = pretend_gpu(case.sm, recorder), torch.device("cuda", 0)
    config, settings = Request(list(case.words)).config(), EmbedSettings()
    viewing = Viewing.of_run(config)
    compute = ComputeConfig(compile=True, first_contact=False, kernels=["rope"])  # as if it had won its trial
    with pretend_group(world, device), mode, torch.no_grad():
        with device:
            backbone = build_backbone(config.model).eval()
        encoder = Encoder(backbone, device, torch.bfloat16, GpuInfo(gpu.name, (gpu.major, gpu.minor)))
        compile_encoder(encoder, world, settings.batch, viewing.size, lambda line: None, compute)
        run = Inference(settings, cast(Any, None), encoder, viewing, world, device, Workers())
        sizes = [settings.batch] * (passes.BATCHES_AHEAD + 2) + [settings.batch // 3]
        batches = [
            torch.empty(size, config.model.channels, viewing.size, viewing.size, dtype=torch.uint8) for size in sizes
        ]
        results = passes.overlapped(lambda pixels: run.encode(run.cls, pixels), batches, device)
        next(results)
        graphs = [graph_count()]
        recorder.begin_step()
        next(results)
        calls = list(recorder.calls)
        next(results)  # queues the short batch, which must need no graph of its own
        graphs.append(graph_count())
    recorder.calls = calls
    return _ledger(recorder, gpu.name, ["sdpa", "rope"], graphs)


def _ledger(recorder: Recorder, gpu: str, fast_paths: list[Any], graphs: list[int]) -> dict[str, Any]:
    usage = {name: [resources(cubin) for cubin in compile()] for name, compile in recorder.kernels.items()}
    spilling = {name for name, binaries in usage.items() if any(one["stack_bytes"] for one in binaries)}
    return total(recorder.calls) | {
        "gpu": gpu,
        "fast_paths": fast_paths,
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


def _steps(config: Config, sizes: Sequence[int]) -> list[int]:
    """Two with the same crop sizes, and other values of the schedules."""
    assert config.run.steps is not None
    shares = [(own.crops, share) for own, share in config.by_size()]
    if sizes:
        shares = [(crops, share) for crops, share in shares if [crops.global_size, crops.local_size] == list(sizes)]
    crops, _ = max(shares, key=lambda entry: entry[1])
    starts = config.run.steps // 20, config.run.steps // 10
    return [next(n for n in itertools.count(start) if config_at(config, n).crops == crops) for start in starts]


def main() -> None:
    fields, out = sys.argv[1:]
    Path(out).write_text(json.dumps(record(Case(**json.loads(fields)))))
    os._exit(0)  # PyTorch's destructors would trip over the patches


if __name__ == "__main__":
    main()
