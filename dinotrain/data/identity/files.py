"""Computes a digest of the files that a source reads, at a bounded cost. A copy of the files has the same digest."""

import functools
import hashlib
import itertools
import os
import stat
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dinotrain.data.identity.cache import DigestCache
from dinotrain.errors import DataOutage
from dinotrain.utils.parallel import in_threads
from dinotrain.utils.terminal import progress

NO_STAMP = 0  # see `Source.stamp`

# Stored digests depend on these limits.
MAX_FILES_READ = 200_000
MAX_BYTES_READ = 8 << 30
MAX_FILES_LISTED = 2_000_000
MAX_FILES_SAMPLED = 4096
_PIECE_BYTES = 16 << 10
_LEAST_PIECES = 3  # read from each sampled file; with fewer files, more are read from each
_TIME_GROUPS = 64

_READ_BYTES = 1 << 20
_FILES_AT_ONCE = 4096
_FILES_TIMED = 16
_FAST_S = 2e-4  # for one file; on faster storage, threads only get in each other's way
_MISSING_CHECKED = 32
_MISSING = -1
_STATUS = np.dtype([("size", "<i8"), ("mtime", "<i8"), ("ctime", "<i8"), ("inode", "<u8")])


@dataclass(frozen=True)
class Digest:
    """A digest of the files that one source reads. The names of the fields are stored."""

    contents: str | None  # None for remote files, which are not read
    is_complete: bool = True  # whether it can be trusted to show a change of any one image
    # Where not all bytes were read: the modification times or ETags, as a digest for each group of files.
    versions: list[str] = field(default_factory=list)
    place: str = ""  # differs between a copy and its original: a single file's inode, or a digest of the URL
    reading: dict[str, Any] = field(default_factory=dict)  # the reader's settings that are not at their defaults

    def has_other_contents(self, earlier: "Digest") -> bool:
        return None not in (self.contents, earlier.contents) and self.contents != earlier.contents

    def was_written_since(self, earlier: "Digest") -> bool:
        """Tells a write from a copy: a copy keeps the modification times of all files, or of none."""
        if len(self.versions) != len(earlier.versions) or self.versions == earlier.versions:
            return False
        if self.place and self.place == earlier.place:
            return True
        return any(new == old for new, old in zip(self.versions, earlier.versions, strict=True))


def digest_files(files: Iterable[str], on_missing: Callable[[int], object] = lambda position: None) -> Digest:
    """Hashes small data whole. For larger data it hashes the sizes, the modification times and samples of the bytes.

    `on_missing` is called with the positions of some missing files, and may raise a DataOutage.
    """
    paths = list(itertools.islice(files, MAX_FILES_LISTED))
    status = _map_files(_file_status, paths, _STATUS, "checking the data")
    missing = np.flatnonzero(status["size"] == _MISSING)
    for position in _subsample(missing, _MISSING_CHECKED).tolist():
        on_missing(position)

    present = np.flatnonzero(status["size"] != _MISSING)
    contents = hashlib.sha256(status["size"].tobytes())
    if len(paths) <= MAX_FILES_READ and status["size"][present].sum() <= MAX_BYTES_READ:
        contents.update(_digest_each(paths, status, present, None).tobytes())
        return Digest(contents.hexdigest())

    sampled = _subsample(present, MAX_FILES_SAMPLED)
    pieces = _LEAST_PIECES * MAX_FILES_SAMPLED // max(len(sampled), 1)
    contents.update(_digest_each(paths, status, sampled, pieces).tobytes())
    return Digest(
        contents.hexdigest(),
        is_complete=False,
        versions=digest_versions(status["mtime"][present] // 10**9),  # tar and many file systems keep only the seconds
        place=str(status["inode"][0]) if len(paths) == 1 else "",
    )


def digest_versions(versions: np.ndarray) -> list[str]:
    """The value of `Digest.versions`, from a modification time or a hashed ETag for each file."""
    groups = np.array_split(versions, min(len(versions), _TIME_GROUPS)) if len(versions) else []
    return [hashlib.sha256(group.tobytes()).hexdigest()[:12] for group in groups]


def file_digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def stamp_files(paths: Iterable[str]) -> int:
    """A hash of the files' sizes, times and inodes. While it stays the same, the files need not be read again."""
    return file_digest("".join(repr(_file_status(path)) for path in paths).encode())


def _file_status(path: str) -> tuple[int, int, int, int]:
    try:
        found = os.stat(path)  # noqa: PTH116 (pathlib would take three times as long)
    except OSError:  # whether the file or its storage is at fault shows when it is read
        return _MISSING, 0, 0, 0
    if not stat.S_ISREG(found.st_mode):
        return _MISSING, 0, 0, 0
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _digest_each(paths: list[str], status: np.ndarray, positions: np.ndarray, pieces: int | None) -> np.ndarray:
    """Hashes `pieces` pieces of each file at `positions`, or the whole file for None. Cached files are not read."""
    if not len(positions):
        return np.zeros(0, np.int64)
    status = status[positions]
    stamps = np.array([file_digest(row[0]) for row in struct.iter_unpack("32s", status.tobytes())], np.int64)
    cache = DigestCache(paths[positions[0]], paths[positions[-1]], f"{pieces or 'all'}-pieces")
    digests, is_known = cache.look_up(stamps)

    new = np.flatnonzero(~is_known)
    started_ns = time.time_ns()
    new_paths = [paths[position] for position in positions[new].tolist()]
    digests[new] = _map_files(
        functools.partial(_digest_file, pieces), new_paths, np.dtype(np.int64), "hashing the data"
    )
    cache.remember(stamps[new], digests[new], started_ns - status["ctime"][new])
    return digests


def _digest_file(pieces: int | None, path: str) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return _hash_file(descriptor, os.fstat(descriptor).st_size, pieces)
        finally:
            os.close(descriptor)
    except PermissionError:  # this is one bad image, and no outage
        return 0
    except OSError as error:
        raise DataOutage(f"cannot read {path}: {error.strerror}; when it is back, run the same command") from error


def _hash_file(descriptor: int, size: int, pieces: int | None) -> int:
    """The pieces lie at even steps, from the start to the end."""
    if pieces is None or size <= pieces * _PIECE_BYTES:
        return _hash_ranges(descriptor, range(0, size, _READ_BYTES), min(size, _READ_BYTES))
    last = size - _PIECE_BYTES
    return _hash_ranges(descriptor, (last * piece // (pieces - 1) for piece in range(pieces)), _PIECE_BYTES)


def _hash_ranges(descriptor: int, starts: Iterable[int], length: int) -> int:
    digest = hashlib.sha256()
    for start in starts:
        digest.update(os.pread(descriptor, length, start))
    return int.from_bytes(digest.digest()[:8], signed=True)


def _map_files(work: Callable[[str], Any], paths: Sequence[str], dtype: np.dtype, activity: str) -> np.ndarray:
    """Calls `work` on each path, with threads where the storage is slow to answer."""
    results = np.empty(len(paths), dtype)
    starts = range(0, len(paths), _FILES_AT_ONCE)
    for start in progress(starts, activity, " parts", len(starts)):
        part = paths[start : start + _FILES_AT_ONCE]
        started = time.perf_counter()
        found = list(map(work, part[:_FILES_TIMED]))
        is_fast = time.perf_counter() - started < _FILES_TIMED * _FAST_S
        rest = part[_FILES_TIMED:]
        found += map(work, rest) if is_fast else in_threads(work, rest)
        results[start : start + len(part)] = found
    return results


def _subsample(positions: np.ndarray, most: int) -> np.ndarray:
    count = min(most, len(positions))
    return positions[np.arange(count) * len(positions) // max(count, 1)]
