"""Records one case's operator trace. `Case.run` starts this as a separate process, because it patches PyTorch."""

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
from benchmarks.gpu.compile.cost_model import DIAGNOSTICS, by_kernel, by_part, total
from benchmarks.gpu.compile.patches import GPUS, graph_count, patch_xformers, pretend_gpu
from benchmarks.gpu.compile.recorder import Recorder, resources
from benchmarks.speed.pretend import pretend_group, pretend_world
from benchmarks.speed.request import Request
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.inference import EmbedSettings
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.loader import Workers
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.process_groups import build_mesh
from dinotrain.distributed.ranks import World
from dinotrain.inference import pipeline
from dinotrain.inference.compiling import compile_encoder
from dinotrain.inference.encoder import Encoder
from dinotrain.inference.features import Inference
from dinotrain.inference.views import Viewing
from dinotrain.models.network import build_backbone
from dinotrain.optim.schedules import values_at
from dinotrain.train import step
from dinotrain.train.infra.memory import fit_checkpointing
from dinotrain.train.infra.runtime import Runtime, choose_runtime, useful_kernels
from dinotrain.train.state import TrainState

_DECIDED_BY_TIMING = ("templates", "float8_cublas")  # Only a real GPU can tell whether these fast paths help.


def record(case: Case) -> dict[str, Any]:
    return _record_embedding(case) if case.embeds else _record_step(case)


def _record_step(case: Case) -> dict[str, Any]:
    """Run two steps with the same shapes, and return the trace of the second. Its diagnostics are counted apart."""
    recorder = Recorder()
    mode = pretend_gpu(case.sm, recorder)
    world = pretend_world(case.ranks)
    source = open_source(SAMPLE_TRAIN, "data.path")
    config = resolve_lengths(Request([*case.overrides, f"data.path={SAMPLE_TRAIN}"]).config(case.ranks), len(source))
    teacher = _teacher_spec(case)
    gpu = _gpu_info(case)
    runtime = fit_checkpointing(config, _runtime_with_kernels(config, world, gpu), gpu, teacher)
    if runtime.attention == "xformers":
        patch_xformers()
    steps = _two_steps(config, case.crops)
    raws = [draw_batch(config, source, number, 0) for number in steps]

    graphs = []
    with pretend_group(world, runtime.device):
        mesh = build_mesh(runtime.device, range(case.ranks), runtime.shard_size) if runtime.uses_fsdp else None
        with mode:
            state = TrainState(config, runtime, teacher, mesh)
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
    trace = _summarise(recorder, GPUS[case.sm].name, [runtime.attention, *runtime.kernels], graphs)
    mean_ms = trace["modelled_ms"] + diagnostics["modelled_ms"] / config.log.every
    trace["activation_checkpointing"] = runtime.activation_checkpointing
    return trace | {DIAGNOSTICS: diagnostics, "mean_modelled_ms": round(mean_ms, 3)}


def _teacher_spec(case: Case) -> NetworkSpec | None:
    if not case.teacher:
        return None
    config = Request(list(case.teacher)).config()
    return NetworkSpec(config.model, config.heads)


def _gpu_info(case: Case) -> GpuInfo:
    gpu = GPUS[case.sm]
    return GpuInfo(gpu.name, (gpu.major, gpu.minor), gpu.total_memory)


def _runtime_with_kernels(config: Config, world: World, gpu: GpuInfo) -> Runtime:
    """Return the runtime as if the kernels had passed the start-up check."""
    runtime = choose_runtime(config, world, gpu)
    if config.compute.kernels is not None:
        return runtime
    kernels = [name for name in useful_kernels(config, runtime) if name not in _DECIDED_BY_TIMING]
    return replace(runtime, kernels=tuple(kernels))


def _record_embedding(case: Case) -> dict[str, Any]:
    """Trace one batch in the middle of a job: the upload of its pixels, and the download of earlier features."""
    recorder = Recorder(downloads=True)
    mode = pretend_gpu(case.sm, recorder)
    world = pretend_world(1)
    device = torch.device("cuda", 0)
    config = Request(list(case.overrides)).config()
    settings = EmbedSettings()
    viewing = Viewing.of_run(config)
    compute = ComputeConfig(compile=True, first_contact=False, kernels=["norm", "rope"])  # as if they had passed
    with pretend_group(world, device), mode, torch.no_grad():
        with device:
            backbone = build_backbone(config.model).eval()
        encoder = Encoder(backbone, device, torch.bfloat16, _gpu_info(case))
        compile_encoder(encoder, world, settings.batch, viewing.size, lambda line: None, compute)
        run = Inference(settings, cast(Any, None), encoder, viewing, world, device, Workers())
        sizes = [settings.batch] * (pipeline.BATCHES_AHEAD + 2) + [settings.batch // 3]
        batches = [
            torch.empty(size, config.model.channels, viewing.size, viewing.size, dtype=torch.uint8) for size in sizes
        ]
        results = pipeline.overlapped(lambda pixels: run.encode(run.cls, pixels), batches, device)
        next(results)
        graphs = [graph_count()]
        recorder.begin_step()
        next(results)
        calls = list(recorder.calls)
        next(results)  # This queues the short batch, which must not compile a new graph.
        graphs.append(graph_count())
    recorder.calls = calls
    return _summarise(recorder, GPUS[case.sm].name, ["sdpa", "norm", "rope"], graphs)


def _summarise(recorder: Recorder, gpu: str, fast_paths: list[str], graphs: list[int]) -> dict[str, Any]:
    """`graphs` has the number of compiled graphs after each step or batch."""
    binaries = []
    spilling = set()
    for name, compile_kernel in recorder.kernels.items():
        for cubin in compile_kernel():
            usage = resources(cubin)
            binaries.append(usage)
            if usage["stack_bytes"]:
                spilling.add(name)
    return total(recorder.calls) | {
        "gpu": gpu,
        "fast_paths": fast_paths,
        "peak_memory_mib": round(recorder.peak / 2**20),
        "graphs": graphs[-1],
        "new_graphs": graphs[-1] - graphs[-2],
        "waits": recorder.waits,
        "cubins": len(binaries),
        "most_registers": max(usage["registers"] for usage in binaries),
        "spills": sorted({f"{call.part}: {call.name}" for call in recorder.calls if call.name in spilling}),
        "parts": by_part(recorder.calls),
        "kernels": by_kernel(recorder.calls),
    }


def _two_steps(config: Config, sizes: Sequence[int]) -> list[int]:
    """Return the numbers of two steps that have the same crop sizes but different values of the schedules."""
    assert config.run.steps is not None
    shares = [(sized.crops, share) for sized, share in config.by_size()]
    if sizes:
        shares = [(crops, share) for crops, share in shares if [crops.global_size, crops.local_size] == list(sizes)]
    crops, _ = max(shares, key=lambda entry: entry[1])
    steps = []
    for number in (config.run.steps // 20, config.run.steps // 10):
        while config_at(config, number).crops != crops:
            number += 1
        steps.append(number)
    return steps


def main() -> None:
    fields, out = sys.argv[1:]
    Path(out).write_text(json.dumps(record(Case(**json.loads(fields)))))
    os._exit(0)  # PyTorch's destructors would fail on the patched objects.


if __name__ == "__main__":
    main()
