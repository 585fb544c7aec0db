"""Keeps recently decoded blocks in memory, for formats that can give an image only by decoding a block of many."""

import functools
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

MEMORY_BYTES = 128 << 20  # in each process, for all sources together
_MIN_BLOCKS = 2  # threads that read in order may be on both sides of a boundary
_MISSES_REMEMBERED = 4


def process_lock() -> threading.RLock:
    """Return the lock that lets one thread of this process decode at a time."""
    return _lock_of(os.getpid())


@functools.cache
def _lock_of(pid: int) -> threading.RLock:
    """A lock may be held during a fork, so each process gets a new one."""
    return threading.RLock()


def in_memory(key: Hashable, decode: Callable[[], Any]) -> Any:
    """Return the cached block for `key`, or else decode and cache it. A block must have the attribute `nbytes`."""
    with process_lock():
        return _cache_of(os.getpid()).get(key, decode)


def in_memory_if_reused(key: Hashable, decode: Callable[[], Any]) -> Any | None:
    """Like `in_memory`, but return None unless the block is cached or was asked for a moment ago.

    The caller then reads only the image that it needs. Shuffled reads of large data never return to a block in time,
    and filling fresh memory would slow them down.
    """
    with process_lock():
        cache = _cache_of(os.getpid())
        return cache.get(key, decode) if cache.is_reused(key) else None


class _MemoryCache:
    """Evicts the least recently used blocks once they take more than `MEMORY_BYTES`."""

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
        self._shrink(_MIN_BLOCKS - 1)
        block = decode()
        size = block.nbytes + 1024  # the overhead counts too, so that tiny blocks cannot pile up
        self._blocks[key] = block, size
        self._bytes += size
        self._shrink(_MIN_BLOCKS)
        return block

    def _shrink(self, min_blocks: int) -> None:
        while self._bytes > MEMORY_BYTES and len(self._blocks) > min_blocks:
            _, (_, size) = self._blocks.popitem(last=False)
            self._bytes -= size


@functools.cache
def _cache_of(pid: int) -> _MemoryCache:
    return _MemoryCache()
