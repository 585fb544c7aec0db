"""Runs forward passes over a stream of batches, while the results of earlier batches are copied from the GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from dinotrain.data.device_transfer import Download
from dinotrain.errors import UserError

Batch = TypeVar("Batch")
Result = TypeVar("Result")
BATCHES_AHEAD = 2  # The GPU has this many batches queued while the host takes the result of an earlier one.


def overlapped(
    compute: Callable[[Batch], Result], batches: Iterable[Batch], device: torch.device
) -> Iterator[tuple[Batch, Result]]:
    """Yields each batch in order, with its result on the host. `compute` must not wait for the device."""
    batches_ahead = BATCHES_AHEAD if device.type == "cuda" else 0
    queue: deque[tuple[Batch, Download[Result]]] = deque()

    def drain(keep: int) -> Iterator[tuple[Batch, Result]]:
        while len(queue) > keep:
            batch, download = queue.popleft()
            yield batch, download.result()

    try:
        for batch in batches:
            queue.append((batch, Download(compute(batch), device)))
            yield from drain(keep=batches_ahead)
    except (UserError, OSError):
        # The batches that were read before the error may still complete a shard.
        yield from drain(keep=0)
        raise
    yield from drain(keep=0)
