"""Copies batches to the device. A GPU does so on a side stream, beside the kernels that are still queued."""

import functools
from typing import TypeVar

import torch
from torch import Tensor

from dinotrain.utils.torch_internals import tree_leaves, tree_map_only

Batch = TypeVar("Batch")


def to_device(batch: Batch, device: torch.device) -> Batch:
    """The result is for the current stream. If `batch` is pinned, the host does not wait, and may drop it at once."""
    if device.type != "cuda":
        return _copied(batch, device)
    compute_stream, copy_stream = torch.cuda.current_stream(device), _copy_stream(device)
    # The copies are allocated from the side stream's own pool, so it need not wait for the compute stream.
    with torch.cuda.stream(copy_stream):
        batch = _copied(batch, device)
    compute_stream.wait_stream(copy_stream)
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor) and leaf.untyped_storage().device.type == "cuda":  # a fake tensor has no memory
            leaf.record_stream(compute_stream)  # or a later copy could overwrite it before queued kernels have read it
    return batch


def _copied(batch: Batch, device: torch.device) -> Batch:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)
