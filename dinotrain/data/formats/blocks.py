"""Some formats give an image only by decoding a block of many. The last decoded blocks are kept in memory."""

import functools
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

MEMORY_BYTES = 128 << 20  # in each process, for all sources together
_FEWEST_IN_MEMORY = 2  # threads that read in order straddle a boundary
_MISSES_REMEMBERED = 4


@functools.cache
def lock(process: int) -> threading.RLock:
    """A lock does not survive a fork, so each process has its own."""
    return threading.RLock()


def in_memory(key: Hashable, decode: Callable[[], Any]) -> Any:
    """What `decode` gives, which must have `nbytes`. Those used last are kept, and one is decoded at a time."""
    process = os.getpid()
    with lock(process):
        return _memory(process).get(key, decode)


def in_memory_if_reused(key: Hashable, decode: Callable[[], Any]) -> Any | None:
    """None unless the block is kept, or was asked for a moment ago. Then the caller reads only the image it needs.

    Shuffled reads of large data never meet a block again in time, and filling fresh memory would slow them down.
    """
    process = os.getpid()
    with lock(process):
        memory = _memory(process)
        return memory.get(key, decode) if memory.is_reused(key) else None


class _MemoryCache:
    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        self._missed: deque[Hashable] = deque(maxlen=_MISSES_REMEMBERED)

    def is_reused(self, key: Hashable) -> bool:
        if key in self._blocks or key in self._missed:
            return True
        self._missed.append(key)
        return False

    def get(self, key: Hashable, decode: Callable[[], Any]) -> Any:
        if key in self._blocks:
            self._blocks.move_to_end(key)
            return self._blocks[key][0]
        self._shrink(_FEWEST_IN_MEMORY - 1)
        block = decode()
        size = block.nbytes + 1024  # with its objects, so that tiny blocks cannot pile up
        self._blocks[key] = block, size
        self._bytes += size
        self._shrink(_FEWEST_IN_MEMORY)
        return block

    def _shrink(self, fewest: int) -> None:
        while self._bytes > MEMORY_BYTES and len(self._blocks) > fewest:
            _, (_, size) = self._blocks.popitem(last=False)
            self._bytes -= size


@functools.cache
def _memory(process: int) -> _MemoryCache:
    return _MemoryCache()
