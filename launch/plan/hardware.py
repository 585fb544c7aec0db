"""The ranks and GPUs that a job would get, from the `cluster` settings."""

import os
from typing import NamedTuple

import torch

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.distributed.devices import GpuInfo, count_gpus
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.train.infra.gpus import GPUS, GpuSpec, known_gpu
from dinotrain.train.infra.memory import GIB

_REQUIRED_FOR_UNKNOWN_GPU = ("card_gib", "card_tflops", "card_memory_gb_s")
_UNKNOWN_GPU = GpuSpec(
    gib=0, capability=(8, 0), bf16_tflops=0, float32_tflops=0, memory_gb_s=0, link_gb_s=32, network_gbit=25
)
_MEMORY_TOLERANCE = 0.1  # Sizes this close, such as 80 and 79.6 GiB, describe the same GPU.


class PlannedGpu(NamedTuple):
    info: GpuInfo
    spec: GpuSpec  # Its rates are 0 for an unknown GPU in this machine, unless the settings give them.


def gpus_per_node(config: Config) -> int:
    if config.compute.device == "cpu":
        return 0
    if config.cluster.gpus_per_node is None:
        return count_gpus("compute.device")
    return config.cluster.gpus_per_node


def ranks_per_node(config: Config) -> int:
    return config.cluster.ranks_per_node or gpus_per_node(config) or 1


def requested_world(config: Config) -> World:
    """Return the ranks that the settings ask for, without checking that they can share the batch."""
    cluster = config.cluster
    if cluster.launcher == "local" and cluster.nodes > 1:
        raise UserError(f"cluster=local has one node, not cluster.nodes={cluster.nodes}")
    if cluster.launcher == "slurm" and cluster.gpus_per_node is None:
        raise UserError("a SLURM job needs cluster.gpus_per_node")
    gpus = gpus_per_node(config)
    ranks = ranks_per_node(config)
    if cluster.nodes == 1 and not cluster.ranks_per_node and not config.students:
        ranks = min(ranks, config.micro_batches)  # A small recipe takes only part of a node.
    if 0 < gpus < ranks:
        raise UserError(f"cluster.ranks_per_node={ranks} needs as many GPUs on a node, and there are {gpus}")
    return World(size=cluster.nodes * ranks, local_size=ranks)


def cores_per_rank(config: Config, world: World) -> int:
    if config.cluster.launcher == "local":
        return max(len(os.sched_getaffinity(0)) // world.local_size, 1)
    return config.cluster.cpus_per_rank


def planned_gpu(config: Config) -> PlannedGpu | None:
    """Return the job's GPU, or None for a CPU. The `cluster` settings override the figures of its data sheet."""
    if not gpus_per_node(config):
        return None
    cluster = config.cluster
    name, spec = _installed_gpu() if cluster.gpus_per_node is None else _named_gpu(cluster)
    spec = _apply_settings(spec, cluster)
    return PlannedGpu(GpuInfo(name, spec.capability, round(spec.gib * GIB)), spec)


def planned_gpu_info(config: Config) -> GpuInfo | None:
    gpu = planned_gpu(config)
    return gpu.info if gpu else None


def _installed_gpu() -> tuple[str, GpuSpec]:
    name = torch.cuda.get_device_name()
    known = known_gpu(name)
    spec = GPUS[known] if known else _UNKNOWN_GPU
    gib = torch.cuda.get_device_properties(0).total_memory / GIB
    return name, spec._replace(gib=gib, capability=torch.cuda.get_device_capability())


def _named_gpu(cluster: ClusterConfig) -> tuple[str, GpuSpec]:
    known = known_gpu(cluster.card)
    if known is None:
        missing = [f"cluster.{key}" for key in _REQUIRED_FOR_UNKNOWN_GPU if not getattr(cluster, key)]
        if missing:
            raise UserError(
                f"cluster.card={cluster.card} is none of {', '.join(GPUS)}; describe it with {', '.join(missing)}"
            )
        return cluster.card, _UNKNOWN_GPU
    spec = GPUS[known]
    if cluster.card_gib and abs(cluster.card_gib / spec.gib - 1) > _MEMORY_TOLERANCE:
        return f"GPU with the speed of {known} (cluster.card)", spec
    return cluster.card, spec


def _apply_settings(spec: GpuSpec, cluster: ClusterConfig) -> GpuSpec:
    capability = spec.capability
    if cluster.card_capability:
        capability = divmod(round(10 * cluster.card_capability), 10)
    float32_tflops = spec.float32_tflops
    if cluster.card_tflops:
        if capability < (8, 0):  # Such a GPU has no bf16, so the setting gives its float32 rate.
            float32_tflops = cluster.card_tflops
        elif not float32_tflops:
            float32_tflops = cluster.card_tflops / 4
    return GpuSpec(
        gib=cluster.card_gib or spec.gib,
        capability=capability,
        bf16_tflops=cluster.card_tflops or spec.bf16_tflops,
        float32_tflops=float32_tflops,
        memory_gb_s=cluster.card_memory_gb_s or spec.memory_gb_s,
        link_gb_s=cluster.link_gb_s or spec.link_gb_s,
        network_gbit=cluster.network_gbit or spec.network_gbit,
    )
