"""Some formats give an image only by decoding a block of many. Decoded blocks are kept on the disk or in memory."""

import fcntl
import functools
import hashlib
import os
import struct
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.utils.files import replacing
from dinotrain.utils.storage import cache_folder

MEMORY_BYTES = 128 << 20  # in each process, for all sources together
_FEWEST_IN_MEMORY = 2  # threads that read in order straddle a boundary
_MISSES_REMEMBERED = 4
_OFFSET, _TWO_OFFSETS = np.dtype("<i8"), struct.Struct("<2q")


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


class DiskCache:
    """A file for each of a source's first blocks, which starts with the offsets of its items.

    Every pass reads every image, so evicting one block for another would gain nothing.
    """

    def __init__(self, kind: str, root: Path, limit_gib: float) -> None:
        self._folder = cache_folder(kind, str(root))
        self._limit_gib = limit_gib
        self._needed_bytes = 0
        self._files: list[tuple[str, int]] = []  # for each, the start of its blocks' names, and how many are kept
        self._failed: set[tuple[int, int]] = set()

    def add_file(self, path: Path, reading: str, block_bytes: Sequence[int], sidecars: Sequence[Path] = ()) -> None:
        """Call it for each file in turn. `reading` tells apart the ways in which one file can be read."""
        identity = _short_hash(f"{path.absolute()} {reading}")
        stats = [file.stat() for file in (path, *sidecars)]
        version = _short_hash(repr([(found.st_size, found.st_mtime_ns) for found in stats]))
        kept = 0
        for size in block_bytes:
            self._needed_bytes += size
            kept += self._needed_bytes <= self._limit_gib * 2**30
        self._files.append((f"{identity}-{version}", kept))

    def remove_stale(self) -> None:
        """Deletes what older versions of these files, or a larger limit, have left."""
        kept = dict(self._files)
        identities = {start.partition("-")[0] for start in kept}
        for path in self._folder.glob("*-*-*"):
            start, _, block = path.stem.rpartition("-")
            if start.partition("-")[0] in identities and int(block) >= kept.get(start, 0):
                with suppress(OSError):
                    path.unlink()

    def notices(self, root: Path) -> list[str]:
        needed_gib = self._needed_bytes / 2**30
        if needed_gib <= self._limit_gib:
            return []
        return [f"{root} is slow to read at random without data.cache_gib={needed_gib:.2g}, or `pack`"]

    def item(self, number: int, block: int, place: int, count: int, items: Callable[[], Iterable[Any]]) -> bytes | None:
        """One of a block's `count` items, whose bytes `items` gives. None if the block is not kept."""
        start, kept = self._files[number]
        if block >= kept or (number, block) in self._failed:
            return None
        path = f"{self._folder}/{start}-{block}"
        try:
            with suppress(FileNotFoundError):
                return _read_item(path, place)
            self._keep(Path(path), count, items)
            return _read_item(path, place)
        except OSError:  # a full disk only makes the run slower
            self._failed.add((number, block))
            return None

    def _keep(self, path: Path, count: int, items: Callable[[], Iterable[Any]]) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
        with lock(os.getpid()), path.with_suffix(".lock").open("w") as turn:
            fcntl.lockf(turn, fcntl.LOCK_EX)
            if path.exists():
                return
            with replacing(path) as file:
                offsets = [file.seek(_OFFSET.itemsize * (count + 1))]
                for data in items():
                    offsets.append(offsets[-1] + file.write(data))
                file.seek(0)
                file.write(np.array(offsets, _OFFSET).data)


def _read_item(path: str, place: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        start, end = _TWO_OFFSETS.unpack(os.pread(descriptor, _TWO_OFFSETS.size, _OFFSET.itemsize * place))
        return os.pread(descriptor, end - start, start)
    finally:
        os.close(descriptor)


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
