"""Reads and writes tensors that FSDP may have sharded by rows. Every function also takes a plain tensor."""

import math
import sys
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    """Avoids the slow import of DTensor. Until something else has imported that class, no tensor can be of it."""
    dtensor_class = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor_class is not None and isinstance(tensor, dtensor_class)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, which shares the tensor's memory. Call this with gradients off."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def local_rows(tensor: Tensor) -> range:
    """The rows that this rank holds. A scalar counts as one row."""
    rows = range(len(tensor) if tensor.ndim else 1)
    if not is_dtensor(tensor):
        return rows
    assert tensor.placements[-1].is_shard(0)
    rows_per_shard = math.ceil(len(rows) / tensor.device_mesh.size(-1))
    first = rows_per_shard * tensor.device_mesh.get_local_rank("shard")
    return rows[first : first + rows_per_shard]


def whole(tensor: Tensor) -> Tensor:
    """Gather all rows of the tensor. Every rank must call this."""
    tensor = tensor.detach()
    if not is_dtensor(tensor):
        return tensor
    shard_count = tensor.device_mesh.size(-1)
    if not tensor.is_cpu or shard_count == 1:
        return tensor.full_tensor()

    # On the CPU this avoids `full_tensor`. gloo's two threads store a collective's name without a lock (seen in torch
    # 2.11 and 2.14). A name of over 15 characters lies on the heap, which they then sometimes corrupt, and the name
    # of `full_tensor`'s collective is ALLGATHER_COALESCED.
    rows_per_shard = math.ceil(len(tensor) / shard_count)
    padded_shard = torch.zeros(rows_per_shard, *tensor.shape[1:], dtype=tensor.dtype)
    padded_shard[: len(local_rows(tensor))] = local(tensor)
    rows = padded_shard.new_empty(shard_count * rows_per_shard, *tensor.shape[1:])
    dist.all_gather(list(rows.chunk(shard_count)), padded_shard, tensor.device_mesh.get_group("shard"))
    return rows[: len(tensor)]


@torch.no_grad()
def fill_from_whole(target: Tensor, source: Tensor) -> None:
    """Copy this rank's rows of the unsharded `source` into `target`, without communication."""
    if is_dtensor(target):
        rows = local_rows(target)
        source = source[rows.start : rows.stop]
    local(target).copy_(source)


def all_reduce_over_shards(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Sum `tensor` in place over the ranks that together hold one copy of `parameter`."""
    if is_dtensor(parameter) and parameter.device_mesh.size(-1) > 1:
        dist.all_reduce(tensor, group=parameter.device_mesh.get_group("shard"))
    return tensor
