"""Forward passes over a stream of batches, with the copies to and from a GPU beside its work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from dinotrain.data.transfer import Download
from dinotrain.errors import UserError

Batch = TypeVar("Batch")
Result = TypeVar("Result")
BATCHES_AHEAD = 2  # that are queued on a GPU while the host takes an earlier one's result


def overlapped(
    compute: Callable[[Batch], Result], batches: Iterable[Batch], device: torch.device
) -> Iterator[tuple[Batch, Result]]:
    """Each batch in turn, with its result on the host. `compute` must not wait for the device."""
    ahead = BATCHES_AHEAD if device.type == "cuda" else 0
    queued: deque[tuple[Batch, Download[Result]]] = deque()

    def finished(keep: int) -> Iterator[tuple[Batch, Result]]:
        while len(queued) > keep:
            batch, download = queued.popleft()
            yield batch, download.result()

    try:
        for batch in batches:
            queued.append((batch, Download(compute(batch), device)))
            yield from finished(keep=ahead)
    except (UserError, OSError):  # the batches before one that cannot be read may complete a shard
        yield from finished(keep=0)
        raise
    yield from finished(keep=0)
