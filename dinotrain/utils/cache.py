"""The user's cache folder: where it is, who may read it, and how a part of it is kept within a size limit."""

import fcntl
import functools
import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dinotrain.utils.storage import is_url

_COUNTER_FILE = "total"
_COUNTER_BYTES = 8


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dinotrain"
    return Path(os.environ.get("DINOTRAIN_CACHE") or default).expanduser().absolute()


def cache_folder(kind: str, root: str) -> Path:
    """The folder in the cache for files that belong to the path or URL `root`, but cannot be stored there."""
    location = root if is_url(root) else Path(root).resolve()
    name = hashlib.sha256(os.fsencode(location)).hexdigest()[:24]
    folder = cache_root() / kind / name
    # Several users may share a cache, and this folder may be private to another of them.
    if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):
        return folder.with_name(f"{name}-{os.getuid()}")
    return folder


def make_private(folder: Path) -> None:
    """Creates a folder that only its owner can enter, or restricts an existing folder of this user."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    stat = folder.stat()
    if stat.st_mode & 0o077 and stat.st_uid == os.getuid():
        with suppress(OSError):  # some file systems have no permissions
            folder.chmod(stat.st_mode & 0o700)


class CacheRoom:
    """Keeps a folder within a size limit while many processes write to it.

    A file is grown to its full size before anything is written to it. A counter file holds the sum of those sizes, so
    a writer need not list the folder. Only files whose names match `counted` count towards the limit, and their sizes
    must change only through the methods of this class.
    """

    def __init__(self, folder: Path, limit_bytes: float, counted: re.Pattern[str]) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._counted = counted

    def reserve(self, path: Path, size: int) -> bool:
        """Grows the file to at least `size` bytes. Returns False if that exceeds the limit. New files are private."""
        with self._lock_counter() as counter:
            growth = size - _size_of(path)
            if growth <= 0:
                return True
            total_bytes = self._read_total(counter) + growth
            if total_bytes > self._limit_bytes:
                return False
            path.touch(0o600)
            os.truncate(path, size)
            _write_total(counter, total_bytes)
            return True

    def finish(self, path: Path, size: int, name: Path) -> None:
        """Releases the space that was reserved beyond `size`, and renames the file to `name`."""
        with self._lock_counter() as counter:
            total_bytes = self._read_total(counter) - path.stat().st_size + size
            os.truncate(path, size)
            path.replace(name)
            _write_total(counter, total_bytes)

    def remove(self, path: Path) -> None:
        with self._lock_counter() as counter:
            total_bytes = self._read_total(counter) - _size_of(path)
            path.unlink(missing_ok=True)
            _write_total(counter, max(total_bytes, 0))

    def recount(self) -> dict[str, int]:
        """Corrects the counter after files were changed in another way. Returns the bytes of each file, by name."""
        with self._lock_counter() as counter:
            sizes = self._sizes()
            _write_total(counter, sum(sizes.values()))
            return sizes

    def _read_total(self, counter: int) -> int:
        if stored := os.pread(counter, _COUNTER_BYTES, 0):
            return int.from_bytes(stored)
        return sum(self._sizes().values())

    def _sizes(self) -> dict[str, int]:
        return {path.name: _size_of(path) for path in self._folder.iterdir() if self._counted.fullmatch(path.name)}

    @contextmanager
    def _lock_counter(self) -> Iterator[int]:
        """Yields the descriptor of the counter file, locked against other threads and other processes."""
        with _thread_lock(os.getpid()), locked(self._folder / _COUNTER_FILE) as descriptor:
            yield descriptor


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[int]:
    """Locks a file against other processes, but not against other threads. Yields the file's descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


@functools.cache
def _thread_lock(pid: int) -> threading.Lock:
    """There is one lock per process, because a lock that is held during a fork stays locked in the child."""
    return threading.Lock()


def _write_total(counter: int, total_bytes: int) -> None:
    os.pwrite(counter, total_bytes.to_bytes(_COUNTER_BYTES), 0)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
