"""The ranks and GPUs that a job would get, from the `cluster` settings."""

import os

import torch

from dinotrain.config.schema.training import Config
from dinotrain.distributed.devices import GpuInfo, count_gpus
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.train.infra.gpus import GPUS, GpuSpec, known_gpu

GIB = 1 << 30
_NEEDED = ("card_gib", "card_tflops", "card_memory_gb_s")
_SAME_SIZE = 0.1  # 80 and 79.6 GiB name one GPU


def gpus_per_node(config: Config) -> int:
    if config.compute.device == "cpu":
        return 0
    return count_gpus("compute.device") if config.cluster.gpus_per_node is None else config.cluster.gpus_per_node


def ranks_per_node(config: Config) -> int:
    return config.cluster.ranks_per_node or gpus_per_node(config) or 1


def requested_world(config: Config) -> World:
    """Its ranks may be unable to share the batch."""
    cluster = config.cluster
    if cluster.launcher == "local" and cluster.nodes > 1:
        raise UserError(f"cluster=local has one node, not cluster.nodes={cluster.nodes}")
    if cluster.launcher == "slurm" and cluster.gpus_per_node is None:
        raise UserError("a SLURM job needs cluster.gpus_per_node")
    gpus, each = gpus_per_node(config), ranks_per_node(config)
    if cluster.nodes == 1 and not cluster.ranks_per_node and not config.students:
        each = min(each, config.micro_batches)  # a small recipe takes only part of a node
    if 0 < gpus < each:
        raise UserError(f"cluster.ranks_per_node={each} needs as many GPUs on a node, and there are {gpus}")
    return World(size=cluster.nodes * each, local_size=each)


def cores_per_rank(config: Config, world: World) -> int:
    if config.cluster.launcher == "local":
        return max(len(os.sched_getaffinity(0)) // world.local_size, 1)
    return config.cluster.cpus_per_rank


def planned_gpu(config: Config) -> tuple[GpuInfo, GpuSpec] | None:
    """The table's figures, with those of the settings on top. Of an unknown GPU in this machine, rates may be 0."""
    cluster = config.cluster
    if not gpus_per_node(config):
        return None
    name, gib, capability = cluster.card, cluster.card_gib, None
    if cluster.gpus_per_node is None:
        name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        gib = gib or torch.cuda.get_device_properties(0).total_memory / GIB
    known = known_gpu(name)
    if not (known or capability) and (missing := [key for key in _NEEDED if not getattr(cluster, key)]):
        raise UserError(
            f"cluster.card={name} is none of {', '.join(GPUS)}; describe it with cluster.{', cluster.'.join(missing)}"
        )
    usual = GPUS[known] if known else GpuSpec(0, (8, 0), 0, 0, 0, 32, 25)
    if known and not capability and gib and abs(gib / usual.gib - 1) > _SAME_SIZE:
        name = f"GPU with the speed of {known} (cluster.card)"
    if cluster.card_capability:
        capability = divmod(round(10 * cluster.card_capability), 10)
    capability = capability or usual.capability
    tflops = cluster.card_tflops
    spec = GpuSpec(
        gib or usual.gib,
        capability,
        tflops or usual.bf16_tflops,
        tflops if tflops and capability < (8, 0) else usual.float32_tflops or (tflops or 0) / 4,
        cluster.card_memory_gb_s or usual.memory_gb_s,
        cluster.link_gb_s or usual.link_gb_s,
        cluster.network_gbit or usual.network_gbit,
    )
    return GpuInfo(name, capability), spec
