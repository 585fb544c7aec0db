"""Estimates a step's time from its three parts, which overlap: computation, communication and loading."""

from dataclasses import replace
from typing import NamedTuple

import torch

from dinotrain.config.lengths import with_fitted_heads
from dinotrain.config.schema.training import Config
from dinotrain.data.loader import MAX_WORKERS
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import cores_per_rank, planned_gpu
from dinotrain.launch.plan.measurement import read_measurement
from dinotrain.launch.plan.step_work import step_work
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.flops import flops_per_image
from dinotrain.train.infra.gpus import GPUS, H100_SUSTAINED, GpuSpec
from dinotrain.train.infra.memory import MemoryEstimate

# The fractions of its data sheet's rates that a GPU is taken to reach. The float8 rate is relative to that of bf16.
_BF16_EFFICIENCY = H100_SUSTAINED.bf16 / (GPUS["H100"].bf16_tflops * 1e12)
_FLOAT8_EFFICIENCY = H100_SUSTAINED.float8 / (GPUS["H100"].bf16_tflops * 1e12)
_MEMORY_EFFICIENCY = H100_SUSTAINED.memory / (GPUS["H100"].memory_gb_s * 1e9)
_ATTENTION_EFFICIENCY = 0.19  # of both passes together, fitted to the operator traces of `make gpu-compile`
_FLOAT32_EFFICIENCY = 0.75  # assumed
LINKS = 0.8  # assumed

# The loader's costs, as the `loader` benchmark measures them.
_DECODING_S = 1.63e-3  # for one image
_CROPPING_S = 16e-9  # for one pixel of a crop

# The upper end of the estimated range allows each part to take this many times as long.
_MODELLED_MARGIN = 1.4
_MEASURED_MARGIN = 1.1
_LOADER_MARGIN = 2
_LOADER_BOUND_SHARE = 0.1  # A benchmark that waited for data for more of its step than this was limited by the loader.


class StepTime(NamedTuple):
    """The seconds that each part of a step takes."""

    compute: float
    communication: float
    loader: float
    basis: str  # tells the user where the estimate comes from
    margin: float = _MODELLED_MARGIN  # on `compute`

    @property
    def limit(self) -> str:
        """The name of the slowest part."""
        seconds = {"compute": self.compute, "communication": self.communication, "loader": self.loader}
        return max(seconds, key=lambda part: seconds[part])

    @property
    def range(self) -> tuple[float, float]:
        """The step's time if all communication overlaps with computation, and if none does."""
        best = max(self.compute, self.communication, self.loader)
        worst = max(self.margin * self.compute + self.communication, _LOADER_MARGIN * self.loader)
        return best, worst


def step_time(estimate: MemoryEstimate, teacher_share: float = 1) -> StepTime | None:
    """Return None if neither a data sheet nor a benchmark gives the hardware's speed."""
    config = estimate.recipe
    cluster = config.cluster
    spec = _data_sheet(config)
    if spec is None and not cluster.benchmark:
        return None
    if cluster.benchmark and cluster.share_of_peak:
        raise UserError("cluster.benchmark and cluster.share_of_peak both give the speed; set one of them to null")

    images = config.batch.size // estimate.runtime.world.size
    time = StepTime(
        compute=_compute_s(estimate, spec, teacher_share),
        communication=_communication_s(estimate, spec) if spec else 0,
        loader=images * _loader_s_per_image(config, estimate.runtime.world),
        basis="modelled from data sheets; cluster.benchmark takes a measurement",
    )
    if cluster.benchmark:
        return _scale_to_benchmark(time, config, cluster.benchmark)
    if spec and cluster.share_of_peak:
        flops = images * flops_per_image(config, estimate.frozen_teacher, teacher_share)
        peak_tflops = spec.bf16_tflops if estimate.runtime.dtype == torch.bfloat16 else spec.float32_tflops
        basis = f"at an MFU of {cluster.share_of_peak:.0%} of {peak_tflops:.0f} TFLOP/s (cluster.share_of_peak)"
        return time._replace(compute=flops / (cluster.share_of_peak * peak_tflops * 1e12), basis=basis, margin=1)
    return time


def _data_sheet(config: Config) -> GpuSpec | None:
    """Return the planned GPU's rates, or None for a CPU or a GPU whose rates are unknown."""
    gpu = planned_gpu(config)
    if gpu and gpu.spec.float32_tflops and gpu.spec.memory_gb_s:
        return gpu.spec
    return None


def _compute_s(estimate: MemoryEstimate, spec: GpuSpec | None, teacher_share: float = 1) -> float:
    """Without a data sheet this returns the FLOPs, which a benchmark then scales to seconds."""
    work = step_work(estimate, teacher_share)
    if spec is None:
        return work.flops
    memory_s = work.bytes_moved / (_MEMORY_EFFICIENCY * spec.memory_gb_s * 1e9)
    if estimate.runtime.dtype == torch.float32:
        return work.flops / (_FLOAT32_EFFICIENCY * spec.float32_tflops * 1e12) + memory_s
    peak = spec.bf16_tflops * 1e12
    block_efficiency = _FLOAT8_EFFICIENCY if estimate.runtime.float8 else _BF16_EFFICIENCY
    return (
        work.block_flops / (block_efficiency * peak)
        + work.attention_flops / (_ATTENTION_EFFICIENCY * peak)
        + work.other_flops / (_BF16_EFFICIENCY * peak)
        + memory_s
    )


def _communication_s(estimate: MemoryEstimate, spec: GpuSpec) -> float:
    """A ring across nodes is limited by the network and also by the links within each node."""
    link_rate = LINKS * 1e9 * spec.link_gb_s
    network_rate = LINKS * 1e9 * spec.network_gbit / 8
    network_bytes_per_gpu = estimate.sent_by_node() / estimate.runtime.world.local_size
    return max(sum(estimate.traffic()) / link_rate, network_bytes_per_gpu / network_rate)


def _loader_s_per_image(config: Config, world: World) -> float:
    cores = cores_per_rank(config, world)
    workers = min(cores - 1, MAX_WORKERS) if config.data.workers is None else min(config.data.workers, cores)
    pixels = sum(share * sized.pixels_per_image for sized, share in config.by_size())
    rgb_image_s = _DECODING_S + _CROPPING_S * pixels
    return rgb_image_s * max(config.model.channels / 3, 1) / max(workers, 1)


def _scale_to_benchmark(time: StepTime, config: Config, path: str) -> StepTime:
    """Model the benchmark's own step, and correct `time` by the ratio of its measured to its modelled time."""
    gpu = planned_gpu(config)
    measured = read_measurement(path, gpu)
    batch_size = measured.ranks * measured.images_per_rank
    measured_config = replace(load_config([*measured.overrides, f"batch.size={batch_size}"]), cluster=config.cluster)
    world = World(size=measured.ranks, local_size=min(measured.ranks, config.cluster.gpus_per_node or measured.ranks))

    estimate = MemoryEstimate(with_fitted_heads(measured_config), world, gpu.info if gpu else None, None)
    compute_factor = (measured.step_s - measured.data_wait_s) / _compute_s(estimate, _data_sheet(config))
    loader_factor = measured.step_s / (measured.images_per_rank * _loader_s_per_image(measured_config, world))
    if measured.data_wait_s <= _LOADER_BOUND_SHARE * measured.step_s:
        loader_factor = min(loader_factor, 1)  # The loader kept up, so the measurement is only an upper bound.

    basis = f"scaled from the {measured.step_s:.3g} s a step that {measured_config.name} took in {path}"
    return StepTime(
        compute_factor * time.compute, time.communication, loader_factor * time.loader, basis, _MEASURED_MARGIN
    )
