"""One measurement of the real loader and step, in this process. `Request.run_apart` starts it in a fresh one."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.machine import Stopwatch, product_rates
from benchmarks.request import Request
from dinotrain.config.lengths import settle
from dinotrain.data.batches import RawBatch, finish_batch
from dinotrain.data.loader import step_batches
from dinotrain.data.sources import open_source
from dinotrain.distributed import World, process_group
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.train.compute import choose_compute, configure_torch, find_card
from dinotrain.train.learner import Learner
from dinotrain.train.step import accumulate_gradients, apply_gradients, teacher_targets
from dinotrain.train.work import flops_per_image, patch_tokens, peak_flops, peak_memory_mib


def measure(request: Request) -> dict[str, Any]:
    """Rates are per rank."""
    world = World.from_environment()
    config = request.config(world.size)
    source = open_source(config.data.path, "data.path")
    config = settle(config, len(source))
    compute = choose_compute(config, world, find_card(config.compute, world))
    configure_torch(config.compute)
    on_gpu = compute.device.type == "cuda"
    # On a GPU the warm-up must also drain what the workers made while the step compiled.
    warmup = request.warmup or (2 * compute.workers.count + 5 if on_gpu else 1)
    steps = request.steps or (30 if on_gpu else 3)

    with process_group(world, compute.device):
        learner = Learner(config, compute)
        learner.initialise()
        loader = step_batches(config, source, range(warmup + steps), world, compute.workers)
        watch, rates = Stopwatch(compute.device), []
        for step in range(warmup + steps):
            now = values_at(config, step, len(source))
            timed_step(learner, loader, now, watch if step >= warmup else Stopwatch(compute.device))
            if not on_gpu:  # a shared CPU's speed drifts, so sample it between the steps
                rates += product_rates(compute.device, compute.dtype, 3)
        phases, memory = watch.seconds(), peak_memory_mib(compute.device)
        product_rate = statistics.median(rates or product_rates(compute.device, compute.dtype, 20))

    seconds = [sum(parts) for parts in zip(*phases.values(), strict=True)]
    images_per_s = config.batch.size / world.size / statistics.median(seconds)
    flops, peak = images_per_s * flops_per_image(config), peak_flops(compute.device, compute.dtype)
    return {
        "ranks": world.size,
        "images_per_rank": config.batch.size // world.size,
        "device": compute.device.type,
        "notices": compute.notices,
        "images_per_s": images_per_s,
        "patch_tokens_per_s": images_per_s * patch_tokens(config),
        "model_tflop_per_s": flops / 1e12,
        "product_tflop_per_s": product_rate / 1e12,
        "share_of_product_rate": flops / product_rate,
        "share_of_peak": peak and flops / peak,
        "step_s": statistics.median(seconds),
        "step_s_range": [min(seconds), max(seconds)],
        "timed_steps": steps,
        "phase_s": {phase: statistics.median(times) for phase, times in phases.items()},
        "peak_memory_mib": memory,
    }


def timed_step(learner: Learner, loader: Iterator[list[RawBatch]], now: StepValues, watch: Stopwatch) -> None:
    """`train_step`, with a mark between its phases."""
    config, compute = learner.config, learner.compute
    watch.mark()
    raw_batches = next(loader)
    watch.mark("data")
    batches = [finish_batch(raw, config, compute.device, compute.dtype, compute.compile) for raw in raw_batches]
    watch.mark("colour")
    targets = teacher_targets(learner, batches, now)
    watch.mark("teacher")
    accumulate_gradients(learner, batches, targets, now)
    watch.mark("student")
    apply_gradients(learner, now)
    watch.mark("update")


if __name__ == "__main__":
    try:
        result = measure(Request(**json.loads(sys.argv[1])))
    except torch.OutOfMemoryError:
        result = {"error": "out of memory"}
    Path(sys.argv[2]).write_text(json.dumps(result))
