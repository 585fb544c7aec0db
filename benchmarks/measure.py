"""One measurement of the real loader and step, in this process. `Request.run_apart` starts it in a fresh one."""

import itertools
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.machine import Stopwatch, product_rates
from benchmarks.pretend import fill_quickly, pretend_group, pretend_world, stand_in_seconds
from benchmarks.request import Request
from dinotrain.config.lengths import settle
from dinotrain.config.schema import Config
from dinotrain.data.batches import MicroBatch, RawBatch, finish_batch, to_device
from dinotrain.data.loader import prefetch, step_batches
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.distributed import World, process_group
from dinotrain.errors import UserError
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.train.compute import Compute, choose_compute, configure_torch, find_card
from dinotrain.train.first_contact.choice import choose_fast_paths
from dinotrain.train.learner import Learner
from dinotrain.train.step import accumulate_gradients, apply_gradients, teach
from dinotrain.train.work import flops_per_image, patch_tokens, peak_flops, peak_memory_mib

Loader = Iterator[Sequence[RawBatch | MicroBatch]]


def measure(request: Request) -> dict[str, Any]:
    """Rates are per rank."""
    here = World.from_environment()
    world = pretend_world(request.pretend_ranks) if request.pretend_ranks else here
    config = request.config(world.size)
    source = open_source(config.data.path, "data.path")
    config = settle(config, len(source))
    if config.distill.teacher or (config.gram_size and request.per_crop_augmentation):
        raise UserError("the benchmarks have no frozen teacher, and their plain loader makes no Gram crops")
    compute = choose_compute(config, world, find_card(config.compute, here))
    configure_torch(config.compute, compute.device)
    on_gpu = compute.device.type == "cuda"
    warmup, steps = request.lengths(compute)
    if request.pretend_ranks:  # before its group exists, whose other ranks would never answer
        compute = _with_fast_paths(config, compute)

    with (pretend_group if request.pretend_ranks else process_group)(world, compute.device):
        compute = compute if request.pretend_ranks else _with_fast_paths(config, compute)
        learner = Learner(config, compute)
        (fill_quickly if request.pretend_ranks else Learner.initialise)(learner)
        loader = _loader(request, config, compute, source, warmup + steps + 1)
        watch, untimed, rates = Stopwatch(compute.device), Stopwatch(compute.device), []
        for step in range(warmup + steps):
            now = values_at(config, step, len(source))
            skipped = timed_step(learner, loader, now, watch if step >= warmup else untimed)
            if not on_gpu:  # a shared CPU's speed drifts, so sample it between the steps
                rates += product_rates(compute.device, compute.dtype, 3)
        phases, result = watch.seconds(), {"peak_memory_mib": peak_memory_mib(compute.device)}
        if request.pretend_ranks:
            result["stand_in_s"] = stand_in_seconds(lambda: timed_step(learner, loader, now, untimed), on_gpu)
            result["update_skipped"] = bool(skipped)
        elif skipped:
            return {"error": f"the loss or a gradient is not finite after {warmup + steps} steps"}
        product_rate = statistics.median(rates or product_rates(compute.device, compute.dtype, 20))
    return _figures(config, compute, phases, product_rate) | result


def timed_step(learner: Learner, loader: Loader, now: StepValues, watch: Stopwatch) -> Tensor:
    """`train_step`, with a mark between its phases. Returns whether the update was skipped."""
    config, compute = learner.config, learner.compute
    watch.mark()
    loaded = next(loader)
    watch.mark("data")
    batches = [
        finish_batch(batch, config, compute.device, compute.dtype, compute.compile)
        if isinstance(batch, RawBatch)
        else to_device(batch, compute.device)
        for batch in loaded
    ]
    watch.mark("colour")
    lesson = teach(learner, batches, now)
    watch.mark("teacher")
    terms = accumulate_gradients(learner, batches, lesson.targets, now)
    watch.mark("student")
    update = apply_gradients(learner, terms["loss"], lesson.centres, now)
    watch.mark("update")
    return update["skipped"]


def _with_fast_paths(config: Config, compute: Compute) -> Compute:
    choice, reasons = choose_fast_paths(config, compute)
    return replace(choice.applied_to(compute) if choice else compute, notices=(*compute.notices, *reasons))


def _loader(request: Request, config: Config, compute: Compute, source: Source, steps: int) -> Loader:
    if not request.per_crop_augmentation:
        return step_batches(config, source, range(steps), compute.world, compute.workers)
    from benchmarks.plain_loader import PlainBatches  # torchvision would add to every other row's memory

    assert isinstance(source, FileSource)
    each = config.micro_batches // compute.world.size
    batches = prefetch(PlainBatches(config, source), range(steps * each), compute.workers, ahead=each)
    return (list(itertools.islice(batches, each)) for _ in range(steps))


def _figures(config: Config, compute: Compute, phases: dict[str, list[float]], product_rate: float) -> dict[str, Any]:
    seconds = [sum(parts) for parts in zip(*phases.values(), strict=True)]
    images = config.batch.size // compute.world.size
    images_per_s = images / statistics.median(seconds)
    flops, peak = images_per_s * flops_per_image(config), peak_flops(compute.device, compute.dtype)
    return {
        "ranks": compute.world.size,
        "images_per_rank": images,
        "device": compute.device.type,
        "precision": str(compute.dtype).removeprefix("torch."),
        "float8": compute.float8,
        "attention": compute.attention,
        "kernels": compute.kernels,
        "notices": compute.notices,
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
