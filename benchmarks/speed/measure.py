"""Times the real loader and training step, phase by phase. `Request.run_in_subprocess` runs this as a program."""

import itertools
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.kernel_times import kernel_times
from benchmarks.speed.pretend import fake_collective_seconds, fill_quickly, pretend_group, pretend_world
from benchmarks.speed.request import Request
from benchmarks.support.machine import Stopwatch, product_rates
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch, RawBatch, finish_batch
from dinotrain.data.device_transfer import to_device
from dinotrain.data.loader import prefetch, step_batches
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.opening import open_data
from dinotrain.distributed.machines import with_least_memory
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.train.infra.flops import flops_per_image, patch_tokens, peak_flops, peak_memory_mib
from dinotrain.train.infra.kernel_selection.choice import choose_fast_paths
from dinotrain.train.infra.memory import fit_checkpointing
from dinotrain.train.infra.runtime import Runtime, choose_runtime, configure_torch, find_gpu
from dinotrain.train.state import TrainState
from dinotrain.train.step import accumulate_gradients, apply_gradients, compute_targets

Loader = Iterator[Sequence[RawBatch | MicroBatch]]
_PROFILED_STEPS = 2  # at most: one for the kernels, and one for the fake collectives


def measure(request: Request) -> dict[str, Any]:
    """Return the figures of one rank, or an `error`."""
    real_world = World.from_environment()
    world = pretend_world(request.pretend_ranks) if request.pretend_ranks else real_world
    config = request.config(world.size)
    source = open_data(config)
    config = resolve_lengths(config, len(source))
    if config.distill.teacher or (config.gram_size and request.per_crop_augmentation):
        raise UserError("the benchmarks have no frozen teacher, and their plain loader makes no Gram crops")
    gpu = find_gpu(config.compute, real_world)
    runtime = choose_runtime(config, world, gpu)
    configure_torch(config.compute, runtime.device, saves_memory=runtime.saves_memory)

    if request.pretend_ranks:
        # The kernels are chosen before the group exists, because its other ranks would never answer.
        runtime = _with_fast_paths(config, fit_checkpointing(config, runtime, gpu))
        with pretend_group(world, runtime.device):
            state = TrainState(config, runtime)
            fill_quickly(state)
            return _time_steps(request, state, source)
    with process_group(world, runtime.device):
        runtime = fit_checkpointing(config, runtime, with_least_memory(gpu))
        state = TrainState(config, _with_fast_paths(config, runtime))
        state.initialise()
        return _time_steps(request, state, source)


def _time_steps(request: Request, state: TrainState, source: Source) -> dict[str, Any]:
    config, runtime = state.config, state.runtime
    on_gpu = runtime.device.type == "cuda"
    warmup, steps = request.lengths(runtime)
    loader = _loader(request, config, runtime, source, warmup + steps + _PROFILED_STEPS)
    watch = Stopwatch(runtime.device)
    untimed = Stopwatch(runtime.device)
    rates = []
    for step in range(warmup + steps):
        schedule = values_at(config, step, len(source))
        skipped = timed_step(state, loader, schedule, watch if step >= warmup else untimed)
        if not on_gpu:  # A shared CPU's speed drifts, so it is sampled between the steps.
            rates += product_rates(runtime.device, runtime.dtype, 3)
    phases = watch.seconds()

    result: dict[str, Any] = {"peak_memory_mib": peak_memory_mib(runtime.device)}
    another_step = partial(timed_step, state, loader, schedule, untimed)
    if on_gpu:
        result |= kernel_times(another_step)
    if request.pretend_ranks:
        result["stand_in_s"] = fake_collective_seconds(another_step, on_gpu)
        result["update_skipped"] = bool(skipped)
    elif skipped:
        return {"error": f"the loss or a gradient is not finite after {warmup + steps} steps"}
    product_rate = statistics.median(rates or product_rates(runtime.device, runtime.dtype, 20))
    return _figures(config, runtime, phases, product_rate) | result


def timed_step(state: TrainState, loader: Loader, schedule: StepValues, watch: Stopwatch) -> Tensor:
    """The phases of `train_step`, with a mark after each. Returns whether the update was skipped."""
    config, runtime = state.config, state.runtime
    watch.mark()
    loaded = next(loader)
    watch.mark("data")
    batches = [
        finish_batch(batch, config, runtime.device, runtime.dtype, runtime.compile)
        if isinstance(batch, RawBatch)
        else to_device(batch, runtime.device)
        for batch in loaded
    ]
    watch.mark("colour")
    state.set_batch_norm_mode(schedule)
    targets = compute_targets(state, batches, schedule)
    watch.mark("teacher")
    losses = accumulate_gradients(state, batches, targets, schedule)
    watch.mark("student")
    results = apply_gradients(state, losses["loss"], targets, schedule)
    watch.mark("update")
    return results["skipped"]


def _with_fast_paths(config: Config, runtime: Runtime) -> Runtime:
    choice, reasons = choose_fast_paths(config, runtime)
    return replace(choice.applied_to(runtime) if choice else runtime, notices=(*runtime.notices, *reasons))


def _loader(request: Request, config: Config, runtime: Runtime, source: Source, steps: int) -> Loader:
    if not request.per_crop_augmentation:
        return step_batches(config, source, range(steps), runtime.world, runtime.workers)
    from benchmarks.speed.plain_loader import PlainBatches  # torchvision would add to every other row's memory

    assert isinstance(source, FileSource)
    per_step = config.micro_batches // runtime.world.size
    batches = prefetch(PlainBatches(config, source), range(steps * per_step), runtime.workers, ahead=per_step)
    return (list(itertools.islice(batches, per_step)) for _ in range(steps))


def _figures(config: Config, runtime: Runtime, phases: dict[str, list[float]], product_rate: float) -> dict[str, Any]:
    seconds = [sum(parts) for parts in zip(*phases.values(), strict=True)]
    images = config.batch.size // runtime.world.size
    images_per_s = images / statistics.median(seconds)
    flops = images_per_s * flops_per_image(config)
    peak = peak_flops(runtime.device, runtime.dtype)
    return {
        "ranks": runtime.world.size,
        "images_per_rank": images,
        "device": runtime.device.type,
        "precision": str(runtime.dtype).removeprefix("torch."),
        "float8": runtime.float8,
        "activation_checkpointing": runtime.activation_checkpointing,
        "attention": runtime.attention,
        "kernels": runtime.kernels,
        "notices": runtime.notices,
        "images_per_s": images_per_s,
        "patch_tokens_per_s": images_per_s * patch_tokens(config),
        "model_tflop_per_s": flops / 1e12,
        "product_tflop_per_s": product_rate / 1e12,
        "share_of_product_rate": flops / product_rate,
        "share_of_peak": peak and flops / peak,
        "step_s": statistics.median(seconds),
        "step_s_range": [min(seconds), max(seconds)],
        "timed_steps": len(seconds),
        "phase_s": {phase: statistics.median(times) for phase, times in phases.items()},
    }


if __name__ == "__main__":
    try:
        result = measure(Request(**json.loads(sys.argv[1])))
    except torch.OutOfMemoryError:
        result = {"error": "out of memory"}
    except UserError as error:
        result = {"error": str(error)}
    Path(sys.argv[2]).write_text(json.dumps(result))
