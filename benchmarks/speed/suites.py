"""The suites of `python -m benchmarks`. Each yields (label, figures) as its measurements end.

A suite's docstring is its line in `--help`.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.speed.checkpoint_index import measure_index
from benchmarks.speed.data_scale import measure_scale
from benchmarks.speed.latency import measure_latency
from benchmarks.speed.loader import measure_loader
from benchmarks.speed.measure import measure
from benchmarks.speed.peer import measure_peer
from benchmarks.speed.pretend import pretend_world
from benchmarks.speed.request import Request
from benchmarks.speed.saving import measure_saving
from benchmarks.speed.traced import trace
from dinotrain.config.schema.operation import CHECKPOINTING_MODES
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.opening import open_data
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.train.infra.memory import MemoryEstimate
from dinotrain.train.infra.runtime import find_gpu

Rows = Iterator[tuple[str, dict[str, Any]]]
_ATTEMPTS_TO_FIT = 4


def throughput(request: Request, options: Namespace) -> Rows:
    """Speed by phase; also under torchrun."""
    yield "default", measure(request)


def memory(request: Request, options: Namespace) -> Rows:
    """Peak memory by activation checkpointing, precision and micro-batch, and the largest micro-batch that fits."""
    request = replace(request, warmup=request.warmup or 1, steps=request.steps or 1)
    config = request.config()
    rows = {}
    for mode in CHECKPOINTING_MODES:
        rows[mode] = _measure_with(request, f"compute.recompute={mode}")
        yield f"recompute={mode}", rows[mode]

    # The other rows keep one mode, because `auto` would choose anew for each.
    estimate = MemoryEstimate(config, World(), find_gpu(config.compute, World()), None)
    mode = estimate.runtime.activation_checkpointing
    request = request.plus(f"compute.recompute={mode}")
    whole = rows[mode]
    other = "float32" if whole.get("precision") == "bfloat16" else "bf16"
    yield f"precision={other}", _measure_with(request, f"compute.precision={other}")

    micro = max(config.batch.micro // 2, 2)
    half = _with_micro(request, micro)
    yield f"batch.micro={micro}", half
    if "error" not in whole and "error" not in half and micro < config.batch.micro:
        per_image = (whole["peak_memory_mib"] - half["peak_memory_mib"]) / (config.batch.micro - micro)
        limit = options.limit_mib or _usable_mib(whole["device"])
        if per_image > 0:
            micro_batch = micro + int((limit - half["peak_memory_mib"]) / per_image)
            yield _largest_fit(request, micro_batch, limit, options.most_micro)


def loader(request: Request, options: Namespace) -> Rows:
    """One loader worker alone, beside bare decoding and the plain loader."""
    config = request.config()
    source = open_data(config)
    assert isinstance(source, FileSource)
    yield from measure_loader(config, source, request.steps or 15).items()


def baseline(request: Request, options: Namespace) -> Rows:
    """The plain baseline against the default."""
    yield "plain", request.plain().run_in_subprocess()
    yield "default", request.run_in_subprocess()


def ablation(request: Request, options: Namespace) -> Rows:
    """From the plain baseline to the fast path, one switch a row."""
    request = request.plain()
    yield "plain", request.run_in_subprocess()
    request = replace(request, per_crop_augmentation=False)
    yield "+ uint8 crops, batched colour", request.run_in_subprocess()
    for label, switch in {"+ packed": "packed", "+ chunked loss": "chunked_loss", "+ compiled": "compile"}.items():
        request = request.plus(f"compute.{switch}=true")
        yield label, request.run_in_subprocess()


def peer(request: Request, options: Namespace) -> Rows:
    """lightly-train on the same model, crops, heads and batch."""
    if not options.peer_python.exists():
        raise UserError(f"{options.peer_python} is missing; run `make bench-peer`, or give --peer-python")
    yield "lightly-train", measure_peer(request, options.peer_python)
    yield "dinotrain", request.run_in_subprocess()


def rank(request: Request, options: Namespace) -> Rows:
    """One rank of a large job on one device: real compute and memory, no communication."""
    yield (
        f"1 rank of {options.ranks}, no communication",
        replace(request, pretend_ranks=options.ranks).run_in_subprocess(),
    )


def plan(request: Request, options: Namespace) -> Rows:
    """The bytes that `dinotrain plan` expects, beside the step traced on fake tensors as one rank of a large job."""
    config = request.config(options.ranks)
    world = pretend_world(options.ranks)
    yield f"1 rank of {options.ranks}, traced", trace(config, open_data(config), world)


def saving(request: Request, options: Namespace) -> Rows:
    """How long training stalls for a checkpoint, written in the background or not; also under torchrun."""
    yield from measure_saving(request).items()


def index(request: Request, options: Namespace) -> Rows:
    """Planning a save and opening a checkpoint, as one rank of a large job; it needs no GPU."""
    yield from measure_index(request.config(options.ranks), pretend_world(options.ranks))


def scale(request: Request, options: Namespace) -> Rows:
    """An index of 1.7 billion images, indexing time against the number of files, and a worker's memory."""
    yield from measure_scale(request.config())


def latency(request: Request, options: Namespace) -> Rows:
    """One loader worker of a large job, with 20 ms added to every request to the storage."""
    yield from measure_latency(request.config(options.ranks), pretend_world(options.ranks), request.steps or 125)


SUITES: dict[str, Callable[[Request, Namespace], Rows]] = {
    suite.__name__: suite
    for suite in (throughput, memory, loader, baseline, ablation, peer, rank, plan, saving, index, scale, latency)
}


def _measure_with(request: Request, *overrides: str) -> dict[str, Any]:
    print(f"measuring {' '.join(overrides)}", file=sys.stderr, flush=True)
    return request.plus(*overrides).run_in_subprocess()


def _with_micro(request: Request, micro: int) -> dict[str, Any]:
    return _measure_with(request, f"batch.size={micro}", f"batch.micro={micro}")


def _largest_fit(request: Request, micro_batch: int, limit_mib: float, most: int) -> tuple[str, dict[str, Any]]:
    """Try `micro_batch`, which was extrapolated from two measurements, and then somewhat smaller ones."""
    micro_batch = min(micro_batch, most)
    for _ in range(_ATTEMPTS_TO_FIT):
        if micro_batch < 2:
            break
        row = _with_micro(request, micro_batch)
        if "error" not in row and row["peak_memory_mib"] <= limit_mib:
            if micro_batch == most:
                return f"batch.micro={most} fits in {limit_mib:.0f} MiB; --most-micro allows more", row
            return f"largest in {limit_mib:.0f} MiB: batch.micro={micro_batch}", row
        micro_batch = int(micro_batch * 0.95)
    return f"largest in {limit_mib:.0f} MiB", {"error": f"no micro-batch above {micro_batch} fits"}


def _usable_mib(device: str) -> float:
    """A GPU's memory less a margin for the runtime; on a CPU half the memory, so that no other program is killed."""
    if device == "cuda":
        return 0.92 * torch.cuda.get_device_properties(0).total_memory / 2**20
    return 0.5 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
