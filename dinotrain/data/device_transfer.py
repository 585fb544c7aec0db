"""Copies batches to and from the device. On a GPU the copies run on side streams, and overlap with queued kernels."""

import functools
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dinotrain.utils.torch_internals import tree_leaves, tree_map_only

Batch = TypeVar("Batch")


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copies for use on the current stream. If `batch` is pinned, the host does not wait, and may drop it at once."""
    if device.type != "cuda":
        return _copy_tensors(batch, device)
    compute_stream = torch.cuda.current_stream(device)
    copy_stream = _copy_stream(device, "up")
    # The copies are allocated from the side stream's own pool, so it need not wait for the compute stream.
    with torch.cuda.stream(copy_stream):
        batch = _copy_tensors(batch, device)
    compute_stream.wait_stream(copy_stream)
    _record_stream(compute_stream, batch)
    return batch


class Download(Generic[Batch]):
    """An asynchronous copy to the host. It waits for the queued kernels, and later kernels do not wait for it."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch = batch
        self._done = None
        if device.type != "cuda":
            return
        copy_stream = _copy_stream(device, "down")
        copy_stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(copy_stream):
            self._batch = _copy_tensors(batch, torch.device("cpu"))  # into pinned memory
        self._done = copy_stream.record_event()
        _record_stream(copy_stream, batch)

    def result(self) -> Batch:
        """Waits for this copy alone."""
        if self._done is not None:
            self._done.synchronize()
        return self._batch


def _record_stream(stream: torch.cuda.Stream, batch: Batch) -> None:
    """Keeps the allocator from reusing the batch's memory before `stream` has read it."""
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor) and leaf.untyped_storage().device.type == "cuda":  # a fake tensor has no memory
            leaf.record_stream(stream)


def _copy_tensors(batch: Batch, device: torch.device) -> Batch:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


@functools.cache
def _copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """One stream for each direction, because the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)
