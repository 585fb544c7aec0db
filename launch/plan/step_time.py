"""An estimate of a step's time: the GPU's work, the collectives and the loader, of which the slowest binds."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from dinotrain.config.schema.training import Config
from dinotrain.data.loader import MAX_WORKERS
from dinotrain.distributed.collectives import World
from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import cores_per_rank, planned_gpu
from dinotrain.launch.plan.memory import Footprint
from dinotrain.launch.plan.step_work import step_work
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.flops import flops_per_image
from dinotrain.train.infra.gpus import GpuSpec, known_gpu

# Shares of the data sheet's rates. The first four are the ledger's, for an H100; the others are assumed.
_BF16, _FLOAT8, _ATTENTION, _MEMORY, _FLOAT32 = 650 / 989, 1200 / 989, 0.19, 2.6 / 3.35, 0.75
LINKS = 0.8
_DECODING_S, _CROPPING_S = 1.63e-3, 16e-9  # for an image and for a crop's pixel, as the `loader` benchmark measures
_SLOWER_THAN_MODELLED, _SLOWER_THAN_MEASURED, _SLOWER_LOADER = 1.4, 1.1, 2
_WAITS_FOR_DATA = 0.1  # of a benchmark's step


class StepTime(NamedTuple):
    compute: float
    communication: float
    loader: float
    basis: str
    margin: float = _SLOWER_THAN_MODELLED

    @property
    def limit(self) -> str:
        return max(self._fields[:3], key=lambda name: getattr(self, name))

    @property
    def range(self) -> tuple[float, float]:
        """With all communication hidden behind compute, and with none."""
        return max(self[:3]), max(self.margin * self.compute + self.communication, _SLOWER_LOADER * self.loader)


def step_time(need: Footprint, teacher_share: float = 1) -> StepTime | None:
    """None where nothing tells the hardware's speed."""
    config, world = need.recipe, need.runtime.world
    cluster, images, gpu = config.cluster, config.batch.size // world.size, planned_gpu(config)
    spec = gpu[1] if gpu and gpu[1].float32_tflops and gpu[1].memory_gb_s else None
    if not (spec or cluster.benchmark):
        return None
    time = StepTime(
        _compute_s(need, spec, teacher_share),
        communication_s(need, spec) if spec else 0,
        _loader_s(config, world) * images,
        "modelled from data sheets; cluster.benchmark takes a measurement",
    )
    if cluster.benchmark and cluster.share_of_peak:
        raise UserError("cluster.benchmark and cluster.share_of_peak both give the speed; set one of them to null")
    if cluster.benchmark:
        return _as_measured(time, config, spec)
    if spec and cluster.share_of_peak:
        flops = images * flops_per_image(config, need.frozen_teacher, teacher_share)
        peak = spec.bf16_tflops if need.runtime.dtype == torch.bfloat16 else spec.float32_tflops
        basis = f"at an MFU of {cluster.share_of_peak:.0%} of {peak:.0f} TFLOP/s (cluster.share_of_peak)"
        return time._replace(compute=flops / (cluster.share_of_peak * peak * 1e12), basis=basis, margin=1)
    return time


def communication_s(need: Footprint, spec: GpuSpec) -> float:
    """A ring across nodes goes no faster than the links within them."""
    link, network = (LINKS * 1e9 * rate for rate in (spec.link_gb_s, spec.network_gbit / 8))
    return max(sum(need.traffic()) / link, need.sent_by_node() / need.runtime.world.local_size / network)


def _compute_s(need: Footprint, spec: GpuSpec | None, teacher_share: float = 1) -> float:
    """Without a data sheet it is the FLOPs, which a benchmark then scales."""
    work, compute = step_work(need, teacher_share), need.runtime
    if not spec:
        return work["blocks"] + work["attention"] + work["other"]
    shares = {"blocks": _FLOAT8 if compute.float8 else _BF16, "attention": _ATTENTION, "other": _BF16}
    rates = {kind: share * spec.bf16_tflops * 1e12 for kind, share in shares.items()}
    if compute.dtype == torch.float32:
        rates = dict.fromkeys(shares, _FLOAT32 * spec.float32_tflops * 1e12)
    return sum(work[kind] / rates[kind] for kind in rates) + work["bytes"] / (_MEMORY * spec.memory_gb_s * 1e9)


def _loader_s(config: Config, world: World) -> float:
    """For each image."""
    cores = cores_per_rank(config, world)
    workers = min(cores - 1, MAX_WORKERS) if config.data.workers is None else min(config.data.workers, cores)
    pixels = sum(share * sized.pixels_per_image for sized, share in config.by_size())
    return (_DECODING_S + _CROPPING_S * pixels) * max(config.model.channels / 3, 1) / max(workers, 1)


def _as_measured(time: StepTime, config: Config, spec: GpuSpec | None) -> StepTime:
    """The model only carries the measurement over to this job's settings."""
    given, gpu = f"cluster.benchmark={config.cluster.benchmark}", planned_gpu(config)
    try:
        report = json.loads(Path(config.cluster.benchmark or "").expanduser().read_bytes())
        row = report["rows"].get("default") or next(one for one in report["rows"].values() if "phase_s" in one)
        words = [word for word in shlex.split(report["command"]) if "=" in word and not word.startswith("-")]
        ranks, images, step_s, waiting_s = row["ranks"], row["images_per_rank"], row["step_s"], row["phase_s"]["data"]
        theirs = report["card"] if row["device"] == "cuda" else "a CPU"
    except (OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
        raise UserError(f"{given} is not the JSON of `make bench`: {error or 'it has no timed step'}") from error
    ours = gpu[0].name if gpu else "a CPU"
    plain_ours, plain_theirs = (re.sub(r"[\W_]", "", name.lower()) for name in (ours, theirs))
    is_same = known_gpu(theirs) == known_gpu(ours) and (known_gpu(ours) or plain_ours in plain_theirs)
    if not is_same or (row["device"] == "cuda") != bool(gpu):
        raise UserError(f"{given} was measured on {theirs}, and this job is planned for {ours}")
    measured = replace(load_config([*words, f"batch.size={ranks * images}"]), cluster=config.cluster)
    world = World(size=ranks, local_size=min(ranks, config.cluster.gpus_per_node or ranks))
    factor = (step_s - waiting_s) / _compute_s(Footprint(measured, world, gpu and gpu[0], None), spec)
    loader = step_s / (images * _loader_s(measured, world))  # it was at least so fast
    loader = loader if waiting_s > _WAITS_FOR_DATA * step_s else min(loader, 1)
    basis = f"scaled from the {step_s:.3g} s a step that {measured.name} took in {config.cluster.benchmark}"
    return StepTime(factor * time.compute, time.communication, loader * time.loader, basis, _SLOWER_THAN_MEASURED)
