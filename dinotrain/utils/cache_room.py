"""Keeps a folder that many processes write within a limit.

A file takes its full size before anything is written to it. One more file holds the sum of those sizes, so that a
writer need not list the folder.
"""

import fcntl
import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TOTAL = "total"


class CacheRoom:
    """Only the files whose names match `counted` take room. Their sizes must change only through these methods."""

    def __init__(self, folder: Path, limit_bytes: float, counted: re.Pattern[str]) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._counted = counted

    def reserve(self, path: Path, size: int) -> bool:
        """Makes the file at least that large, if there is room. Only its owner can read a new one."""
        with self._locked() as total:
            growth = size - _size_of(path)
            if growth <= 0:
                return True
            total_bytes = self._read(total) + growth
            if total_bytes > self._limit_bytes:
                return False
            path.touch(0o600)
            os.truncate(path, size)
            _write(total, total_bytes)
            return True

    def finish(self, path: Path, size: int, name: Path) -> None:
        """Gives back what was reserved beyond `size`, and renames the file."""
        with self._locked() as total:
            total_bytes = self._read(total) - path.stat().st_size + size
            os.truncate(path, size)
            path.replace(name)
            _write(total, total_bytes)

    def remove(self, path: Path) -> None:
        with self._locked() as total:
            total_bytes = self._read(total) - _size_of(path)
            path.unlink(missing_ok=True)
            _write(total, max(total_bytes, 0))

    def recount(self) -> dict[str, int]:
        """The bytes of each file, by name. Call it after files were deleted or changed in another way."""
        with self._locked() as total:
            sizes = self._sizes()
            _write(total, sum(sizes.values()))
            return sizes

    def _read(self, total: int) -> int:
        if stored := os.pread(total, 8, 0):
            return int.from_bytes(stored)
        return sum(self._sizes().values())

    def _sizes(self) -> dict[str, int]:
        return {path.name: _size_of(path) for path in self._folder.iterdir() if self._counted.fullmatch(path.name)}

    @contextmanager
    def _locked(self) -> Iterator[int]:
        with _thread_lock(os.getpid()), locked(self._folder / _TOTAL) as descriptor:
            yield descriptor


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[int]:
    """Keeps out other processes, but not this one's other threads. Yields the file's descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


@functools.cache
def _thread_lock(process: int) -> threading.Lock:
    """A lock does not survive a fork, so each process has its own."""
    return threading.Lock()


def _write(total: int, total_bytes: int) -> None:
    os.pwrite(total, total_bytes.to_bytes(8), 0)


def _size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
