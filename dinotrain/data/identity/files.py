"""A digest of the files that a source reads. A copy has the same one, and its cost is bounded."""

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

# Stored digests depend on these limits.
MOST_FILES_READ = 200_000
MOST_BYTES_READ = 8 << 30
MOST_FILES_LISTED = 2_000_000
MOST_FILES_SAMPLED = 4096
_PIECE_BYTES = 16 << 10
_LEAST_PIECES = 3  # of a sampled file. Fewer files have more each.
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
    """Of what one source reads."""

    contents: str | None  # None for remote files, which are not read
    is_complete: bool = True  # whether it can be trusted to show a change of any one image
    # Where not all bytes were read: the modification times or ETags, as a digest for each group of files.
    versions: list[str] = field(default_factory=list)
    place: str = ""  # where a copy would lie elsewhere: a lone file's inode, or a digest of the URL
    reading: dict[str, Any] = field(default_factory=dict)  # the reader's settings that are not at their defaults

    def has_other_contents(self, earlier: "Digest") -> bool:
        return None not in (self.contents, earlier.contents) and self.contents != earlier.contents

    def was_written_since(self, earlier: "Digest") -> bool:
        """A copy keeps the modification times of all files or of none."""
        if len(self.versions) != len(earlier.versions) or self.versions == earlier.versions:
            return False
        if self.place and self.place == earlier.place:
            return True
        return any(now == then for now, then in zip(self.versions, earlier.versions, strict=True))


def digest_files(files: Iterable[str], on_missing: Callable[[int], object] = lambda place: None) -> Digest:
    """Small data is read whole. Of larger data it takes the sizes, the modification times and samples.

    `on_missing` gets the places of some files that are not there, and may raise a DataOutage.
    """
    paths = list(itertools.islice(files, MOST_FILES_LISTED))
    status = _each(_status, paths, _STATUS, "checking the data")
    missing = np.flatnonzero(status["size"] == _MISSING)
    for place in _evenly(missing, _MISSING_CHECKED).tolist():
        on_missing(place)

    present = np.flatnonzero(status["size"] != _MISSING)
    contents = hashlib.sha256(status["size"].tobytes())
    if len(paths) <= MOST_FILES_READ and status["size"][present].sum() <= MOST_BYTES_READ:
        contents.update(_digests(paths, status, present, None).tobytes())
        return Digest(contents.hexdigest())

    sampled = _evenly(present, MOST_FILES_SAMPLED)
    pieces = _LEAST_PIECES * MOST_FILES_SAMPLED // max(len(sampled), 1)
    contents.update(_digests(paths, status, sampled, pieces).tobytes())
    return Digest(
        contents.hexdigest(),
        is_complete=False,
        versions=grouped(status["mtime"][present] // 10**9),  # tar and many file systems keep only the seconds
        place=str(status["inode"][0]) if len(paths) == 1 else "",
    )


def grouped(versions: np.ndarray) -> list[str]:
    """For `Digest.versions`, from a number for each file."""
    groups = np.array_split(versions, min(len(versions), _TIME_GROUPS)) if len(versions) else []
    return [hashlib.sha256(group.tobytes()).hexdigest()[:12] for group in groups]


def file_digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def stamp_files(paths: Iterable[str]) -> int:
    """Of their sizes, times and inodes. While it stays the same, the files need not be read again."""
    return file_digest("".join(repr(_status(path)) for path in paths).encode())


def _status(path: str) -> tuple[int, int, int, int]:
    try:
        found = os.stat(path)  # noqa: PTH116 (pathlib would take three times as long)
    except OSError:  # whether the file or its storage is at fault shows when it is read
        return _MISSING, 0, 0, 0
    if not stat.S_ISREG(found.st_mode):
        return _MISSING, 0, 0, 0
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _digests(paths: list[str], status: np.ndarray, places: np.ndarray, pieces: int | None) -> np.ndarray:
    """Of so many pieces of each file at `places`, or all of it. Only those are read that the cache does not know."""
    if not len(places):
        return np.zeros(0, np.int64)
    status = status[places]
    stamps = np.array([file_digest(row) for (row,) in struct.iter_unpack("32s", status.tobytes())], np.int64)
    cache = DigestCache(paths[places[0]], paths[places[-1]], f"{pieces or 'all'}-pieces")
    digests, is_known = cache.look_up(stamps)

    new = np.flatnonzero(~is_known)
    began_ns = time.time_ns()
    new_paths = [paths[place] for place in places[new].tolist()]
    digests[new] = _each(functools.partial(_digest, pieces), new_paths, np.dtype(np.int64), "hashing the data")
    cache.remember(stamps[new], digests[new], began_ns - status["ctime"][new])
    return digests


def _digest(pieces: int | None, path: str) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return _read(descriptor, os.fstat(descriptor).st_size, pieces)
        finally:
            os.close(descriptor)
    except PermissionError:  # one bad image
        return 0
    except OSError as error:
        raise DataOutage(f"cannot read {path}: {error.strerror}; when it is back, run the same command") from error


def _read(descriptor: int, size: int, pieces: int | None) -> int:
    """The pieces lie at even steps, from the start to the end."""
    if pieces is None or size <= pieces * _PIECE_BYTES:
        return _read_ranges(descriptor, range(0, size, _READ_BYTES), min(size, _READ_BYTES))
    last = size - _PIECE_BYTES
    return _read_ranges(descriptor, (last * piece // (pieces - 1) for piece in range(pieces)), _PIECE_BYTES)


def _read_ranges(descriptor: int, starts: Iterable[int], length: int) -> int:
    digest = hashlib.sha256()
    for start in starts:
        digest.update(os.pread(descriptor, length, start))
    return int.from_bytes(digest.digest()[:8], signed=True)


def _each(work: Callable[[str], Any], paths: Sequence[str], dtype: np.dtype, activity: str) -> np.ndarray:
    """`work` on each path, with threads where the storage is slow to answer."""
    results = np.empty(len(paths), dtype)
    starts = range(0, len(paths), _FILES_AT_ONCE)
    for start in progress(starts, activity, " parts", len(starts)):
        part = paths[start : start + _FILES_AT_ONCE]
        began = time.perf_counter()
        found = list(map(work, part[:_FILES_TIMED]))
        is_fast = time.perf_counter() - began < _FILES_TIMED * _FAST_S
        rest = part[_FILES_TIMED:]
        found += map(work, rest) if is_fast else in_threads(work, rest)
        results[start : start + len(part)] = found
    return results


def _evenly(places: np.ndarray, most: int) -> np.ndarray:
    count = min(most, len(places))
    return places[np.arange(count) * len(places) // max(count, 1)]
