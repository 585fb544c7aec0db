"""Keeps decoded blocks of images on the disk. All jobs that read the same data folder share one cache folder."""

import decimal
import hashlib
import os
import re
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.formats.memory_cache import process_lock
from dinotrain.utils.cache import CacheRoom, cache_folder, locked, make_private

_OFFSET = np.dtype("<i8")
_TWO_OFFSETS = struct.Struct("<2q")
# A block's name has hashes of its file's name, its version and the way it is read, and then the block's number.
_NAME = re.compile(r"(?P<start>(?P<file>\w{16})-(?P<version>\w{16})-\w{16})-\d+(?P<suffix>\.lock|\.\w+\.partial)?")
_FORMER_NAME = re.compile(r"\.?[0-9a-f]{24}-\d+(\.lock|\.partial)?")  # as earlier releases named blocks
_ROUNDING_UP = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)


class CacheBlock(NamedTuple):
    """Images that are decoded together, and cached in one file."""

    items: int
    nbytes: int  # the size of all its items, as far as that is known before decoding them

    @property
    def file_bytes(self) -> int:
        return _OFFSET.itemsize * (self.items + 1) + self.nbytes


class DiskCache:
    """Caches a source's first blocks, as many as fit the limit. A block's file starts with the offsets of its items.

    Nothing is evicted. Every epoch reads every image, so replacing one block by another would gain nothing.
    """

    def __init__(self, kind: str, root: Path, limit_gib: float) -> None:
        self._root = root
        self._folder = cache_folder(kind, str(root))
        self._limit_bytes = limit_gib * 2**30
        self._room = CacheRoom(self._folder, self._limit_bytes, _NAME)
        self._needed_bytes = 0
        self._other_bytes = 0  # cached for other files of the root, or for other ways of reading them
        self._versions: dict[str, str] = {}
        # For each file, the prefix of its blocks' names, and the blocks that fit the limit.
        self._files: list[tuple[str, list[CacheBlock]]] = []
        self._failed: set[tuple[int, int]] = set()  # the blocks that could not be cached

    def add_file(self, name: str, paths: Sequence[Path], reading: str, blocks: Iterable[CacheBlock]) -> None:
        """Register a file by its name within the root. Call this for each file in order, and then call `tidy`.

        `paths` are the files that hold its pixels. `reading` tells apart the ways in which it can be read.
        """
        file = _short_hash(name)
        version = files_version(paths)
        if paths:  # without them, nothing tells whether another job's blocks are stale
            self._versions[file] = version
        kept = []
        for block in blocks:
            self._needed_bytes += block.file_bytes
            if self._needed_bytes <= self._limit_bytes:
                kept.append(block)
        self._files.append((f"{file}-{version}-{_short_hash(reading)}", kept))

    def tidy(self) -> None:
        """Delete the cached files that no job can use any more, and count the size of the rest."""
        prefixes = {prefix for prefix, _ in self._files}
        with suppress(OSError):  # there is no folder yet, or it is read-only
            self._folder.chmod(self._folder.stat().st_mode & 0o700)
            for path in self._folder.iterdir():
                with suppress(OSError):
                    self._remove_if_useless(path)
            sizes = self._room.recount()
            self._other_bytes = sum(size for name, size in sizes.items() if name.rpartition("-")[0] not in prefixes)

    def notices(self) -> list[str]:
        needed_bytes = self._needed_bytes + self._other_bytes
        if not self._needed_bytes or needed_bytes <= self._limit_bytes:
            return []
        needed_gib = _ROUNDING_UP.create_decimal_from_float(needed_bytes / 2**30)
        notice = f"{self._root} is slow to read at random without data.cache_gib={needed_gib:f}, or `pack`"
        if self._other_bytes:
            notice += f"; that includes what other files or settings have left in {self._folder}, which you may delete"
        return [notice]

    def item(self, file_index: int, block: int, position: int, decode: Callable[[], Iterable[bytes]]) -> bytes | None:
        """Return one item of a block, or None if the block cannot be cached. `decode` yields all its items."""
        prefix, kept = self._files[file_index]
        if block >= len(kept):
            return None
        path = self._folder / f"{prefix}-{block}"
        data = _read_item(path, position)
        if data is not None or (file_index, block) in self._failed:
            return data
        with suppress(OSError):  # a full disk only makes the run slower
            make_private(self._folder)
            with _locked(path.with_suffix(".lock")):
                if _read_item(path, position) is None:  # another process may have written it meanwhile
                    self._store_block(path, kept[block], decode)
        data = _read_item(path, position)
        if data is None:
            self._failed.add((file_index, block))
        return data

    def _store_block(self, path: Path, block: CacheBlock, decode: Callable[[], Iterable[bytes]]) -> None:
        if path.exists():  # the block exists but could not be read, so it is damaged
            path.unlink()
            self._room.recount()
        # Deleting the cache deletes the locks too, so two processes may be writing the same block.
        staging = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            if not self._room.reserve(staging, block.file_bytes):
                return
            size = self._write(staging, block, decode())
            if size:
                self._room.finish(staging, size, path)
        finally:
            if staging.exists():
                self._room.remove(staging)

    def _write(self, path: Path, block: CacheBlock, items: Iterable[bytes]) -> int | None:
        """Write a block, and return the file's size, or None if it did not fit.

        Parquet stores equal images only once, so a block can be far larger than its stated size.
        """
        with path.open("r+b") as file:
            offsets = [file.seek(_OFFSET.itemsize * (block.items + 1))]
            for data in items:
                end = offsets[-1] + len(data)
                if end > block.file_bytes and not self._room.reserve(path, end):
                    return None
                file.write(data)
                offsets.append(end)
            file.seek(0)
            file.write(np.array(offsets, _OFFSET).data)
            file.flush()
            os.fsync(file.fileno())
        return offsets[-1] if len(offsets) == block.items + 1 else None

    def _remove_if_useless(self, path: Path) -> None:
        name = _NAME.fullmatch(path.name)
        if not name:
            if _FORMER_NAME.fullmatch(path.name):
                path.unlink()
        elif name["version"] != self._versions.get(name["file"], name["version"]):
            path.unlink()
        elif path.suffix == ".partial":
            with _locked(path.with_suffix("").with_suffix(".lock"), wait=False):  # fails while its writer lives
                path.unlink()


def files_version(paths: Iterable[Path]) -> str:
    """Hash the files' sizes and times. The ctime is included, because renaming or copying a file can keep its mtime.

    Inodes are left out, because on some shared file systems each machine numbers them in its own way.
    """
    stats = (path.stat() for path in paths)
    return _short_hash(repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]))


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[None]:
    with process_lock(), locked(path, wait):
        yield


def _read_item(path: Path, position: int) -> bytes | None:
    """Return None if the block is missing, truncated or unfinished. Offsets are written last, and are 0 until then."""
    with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
        start, end = _TWO_OFFSETS.unpack(os.pread(file.fileno(), _TWO_OFFSETS.size, _OFFSET.itemsize * position))
        if 0 < start <= end <= os.fstat(file.fileno()).st_size:
            return os.pread(file.fileno(), end - start, start)
    return None


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
