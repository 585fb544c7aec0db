"""Process groups, the device mesh and the few collectives that the step needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        """Reads the variables that torchrun sets."""
        size = int(os.environ.get("WORLD_SIZE", 1))
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
        )


@contextmanager
def process_group(world: World, device: torch.device) -> Iterator[None]:
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    if world.size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore() if world.size == 1 else None  # a lone process needs no rendezvous
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
    try:
        yield
    except BaseException:
        # With peers still inside a collective this could block, and the error would never show.
        if world.size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def build_mesh(device: torch.device, ranks: int, shard_size: int) -> DeviceMesh:
    if shard_size == ranks:
        return init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))
    return init_device_mesh(device.type, (ranks // shard_size, shard_size), mesh_dim_names=("replicate", "shard"))


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def barrier() -> None:
    sum_over_ranks(torch.zeros(1))


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """In place."""
    if rank_count() > 1:
        dist.all_reduce(tensor)
    return tensor


def logsumexp_over_ranks(tensor: Tensor) -> Tensor:
    if rank_count() == 1:
        return tensor
    largest = tensor.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest + sum_over_ranks((tensor - largest).exp()).log()


def sum_over_shards(tensor: Tensor, parameter: Tensor) -> Tensor:
    """In place, over the ranks that together hold one copy of `parameter`."""
    if isinstance(parameter, DTensor) and parameter.device_mesh.size(-1) > 1:
        dist.all_reduce(tensor, group=parameter.device_mesh.get_group("shard"))
    return tensor


def concatenate_ranks(tensor: Tensor) -> Tensor:
    if rank_count() == 1:
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(rank_count())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory. Call it with gradients off."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """The unsharded tensor. Every rank must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill_from_whole(target: Tensor, source: Tensor) -> None:
    """Copy this rank's rows of `source` into `target`, without communication."""
    if isinstance(target, DTensor):
        assert target.placements[-1] == Shard(0)
        rows = -(-len(source) // target.device_mesh.size(-1))
        first = rows * target.device_mesh.get_local_rank("shard")
        source = source[first : first + rows]
    local(target).copy_(source)
