"""Whether files still hold the images that they held. A folder's fingerprint covers only their names."""

import hashlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dinotrain.data.formats import UnreadableImage
from dinotrain.data.reach import opened
from dinotrain.data.sources.base import Source, naming_image, spread
from dinotrain.data.sources.mixture import parts_of
from dinotrain.utils.processes import in_threads

# Stored digests depend on these three.
_SIZES_COMPARED, _FILES_COMPARED, _PIECE = 100_000, 4096, 16 << 10


class Seen(NamedTuple):
    """An image as it was when it was read. Older results know less."""

    digest: int | None = None
    stamp: int | None = None


class Differences(NamedTuple):
    replaced: list[int]  # readable then, with other bytes now
    returned: list[int]  # unreadable then, and readable now


def sampled_contents(source: Source) -> str:
    """A digest that a copy of the data shares. Its cost is bounded, and the source keeps it."""
    if source.contents is None:
        parts = [part.source for part in parts_of(source) if part.source.has_files]
        looks = [(_looks(part, _SIZES_COMPARED, _size), _looks(part, _FILES_COMPARED, _pieces)) for part in parts]
        source.contents = hashlib.sha256(repr(looks).encode()).hexdigest() if parts else ""
    return source.contents


def _looks(source: Source, most: int, look: Callable[[str | bytes], object]) -> list[object]:
    def one(index: int) -> object:
        if (path := source.file(index)) is None:
            return None
        try:
            try:
                return look(path)
            except OSError:  # only `fetch` tells a bad image from an outage
                return look(source.fetch(index))
        except UnreadableImage:
            return None

    return in_threads(one, spread(len(source), most))


def _size(file: str | bytes) -> int:
    return len(file) if isinstance(file, bytes) else os.stat(file).st_size  # noqa: PTH116


def _pieces(file: str | bytes) -> bytes:
    """The start, the middle and the end, which is all of a small file."""

    def digest(size: int, read: Callable[[int], bytes]) -> bytes:
        starts = range(0, size, _PIECE) if size <= 3 * _PIECE else (0, (size - _PIECE) // 2, size - _PIECE)
        return hashlib.sha256(b"".join(map(read, starts))).digest()

    if isinstance(file, bytes):
        return digest(len(file), lambda start: file[start : start + _PIECE])
    with opened(file) as (descriptor, size):
        return digest(size, lambda start: os.pread(descriptor, _PIECE, start))


def file_digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def stamps(source: Source, indices: Sequence[int]) -> list[int]:
    """Of each file's size and times. While its stamp stays the same, it need not be read to know that it has."""

    def one(index: int) -> int:
        with suppress(OSError):
            if path := source.file(index):
                found = os.stat(path)  # noqa: PTH116
                return file_digest(repr((found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)).encode())
        return 0

    return in_threads(one, indices) if source.has_files else [0] * len(indices)


def differences(
    source: Source, indices: Sequence[int], seen: Mapping[int, Seen], decode: Callable[[bytes], object]
) -> Differences:
    """`seen` has those of `indices` that were readable."""

    def is_replaced(index: int) -> bool:
        with suppress(UnreadableImage):  # what was made of a file stays true when that is deleted
            return file_digest(source.fetch(index)) != seen[index].digest
        return False

    def is_readable(index: int) -> bool:
        with suppress(UnreadableImage), naming_image(source, index):
            decode(source.fetch(index))
            return True
        return False

    known = [index for index in indices if source.has_files and index in seen and seen[index].digest is not None]
    touched = [index for index, now in zip(known, stamps(source, known), strict=True) if now != seen[index].stamp]
    return Differences(
        list(itertools.compress(touched, in_threads(is_replaced, touched))),
        [index for index in indices if index not in seen and is_readable(index)],
    )
