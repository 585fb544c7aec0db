"""Finds identical images. Cheap tests come first, so that few files are read whole.

The functions give each item a code, which is the position of the first identical item.
"""

import hashlib
import os
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.formats.containers import Containers
from dinotrain.data.local_files import opened
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.unwrapping import SourcePart
from dinotrain.errors import UnreadableImage
from dinotrain.utils.parallel import in_threads
from dinotrain.utils.terminal import progress

Item = TypeVar("Item")
_PIECE_BYTES = 4096
_ITEMS_AT_ONCE = 4096  # the watchdog must see the calling thread wake up


def equal_codes(keys: Iterable[Hashable | None]) -> np.ndarray:
    """Gives items with equal keys the same code. An item whose key is None equals no other."""
    first_positions: dict[Hashable, int] = {}
    codes = (place if key is None else first_positions.setdefault(key, place) for place, key in enumerate(keys))
    return np.fromiter(codes, np.int64)


def copy_codes(origins: Sequence[SourcePart], max_pixels: int) -> np.ndarray:
    """A code for each image, at the origins' places.

    Unreadable and blank images are never copies, since every volume has the same black plane.
    """
    count = sum(len(origin.places) for origin in origins)
    if all(isinstance(origin.source, FileSource) for origin in origins):
        paths = np.empty(count, object)
        for origin in origins:
            paths[origin.places] = [origin.source.file(index) for index in origin.indices.tolist()]
        codes = _identical_file_codes(paths.tolist())
    elif all(map(_is_cut_from_files, origins)):
        items = np.empty(count, np.int64)
        for origin in origins:
            items[origin.places] = _files_and_items(origin)[1]
        return equal_codes(zip(file_codes(origins, count).tolist(), items.tolist(), strict=True))
    else:
        checksum_codes = equal_codes(_measure_images(origins, np.ones(count, bool), _checksum))
        codes = equal_codes(_measure_images(origins, _is_repeated(checksum_codes), _digest))
    is_first_copy = _is_repeated(codes) & (codes == np.arange(count))
    is_blank = np.array(_measure_images(origins, is_first_copy, partial(_is_blank, max_pixels)), bool)
    return np.where(is_blank[codes], np.arange(count), codes)


def file_codes(origins: Sequence[SourcePart], count: int) -> np.ndarray:
    """For origins that are `Containers`: the images of one file, or of identical files, get one code."""
    numbers: dict[str, int] = {}
    file_of_image = np.full(count, -1)
    for origin in origins:
        assert isinstance(origin.source, Containers)
        files, file_numbers = np.unique(_files_and_items(origin)[0], return_inverse=True)
        paths = [os.path.realpath(origin.source.path(file)) for file in files.tolist()]
        path_numbers = np.array([numbers.setdefault(path, len(numbers)) for path in paths])
        file_of_image[origin.places] = path_numbers[file_numbers]
    same = _identical_file_codes(list(numbers)).tolist()
    return equal_codes(None if file < 0 else same[file] for file in file_of_image.tolist())


def _is_cut_from_files(origin: SourcePart) -> bool:
    """Tiles and planes are slow to read, so their files are compared instead."""
    source = origin.source
    return isinstance(source, Containers) and source.SECTION in ("tiles", "scans") and source.path(0).is_file()


def _files_and_items(origin: SourcePart) -> tuple[np.ndarray, np.ndarray]:
    """Each image's file, and its number within that file."""
    assert isinstance(origin.source, Containers)
    files = origin.source.starts.searchsorted(origin.indices, "right") - 1
    return files, origin.indices - origin.source.starts[files]


def _is_repeated(codes: np.ndarray) -> np.ndarray:
    return np.bincount(codes)[codes] > 1


def _identical_file_codes(paths: Sequence[str]) -> np.ndarray:
    """Each test is dearer than the one before, and reads only the files that still look alike."""
    codes = np.zeros(len(paths), np.int64)
    for measure in (os.path.getsize, _middle_checksum, _file_digest):
        repeated = np.flatnonzero(_is_repeated(codes)).tolist()
        keys: list[Hashable | None] = [None] * len(paths)
        found = _map_in_batches(
            partial(_measure_if_readable, measure), [paths[place] for place in repeated], is_serial=False
        )
        for place, key in zip(repeated, found, strict=True):
            if key is not None:
                keys[place] = int(codes[place]), key
        codes = equal_codes(keys)
    return codes


def _measure_if_readable(measure: Callable[[str], Hashable], path: str) -> Hashable | None:
    """Errors are ignored here. Reading the file as an image later tells a bad file from an outage."""
    try:
        return measure(path)
    except (OSError, UnreadableImage):
        return None


def _middle_checksum(path: str) -> int:
    with opened(path) as (descriptor, size):
        return zlib.crc32(os.pread(descriptor, _PIECE_BYTES, max(size - _PIECE_BYTES, 0) // 2))


def _file_digest(path: str) -> bytes:
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib interns every name that it sees)
        return hashlib.file_digest(file, "sha256").digest()


def _measure_images(
    origins: Sequence[SourcePart], is_wanted: np.ndarray, measure: Callable[[Source, int], Hashable]
) -> list[Hashable | None]:
    """`measure` of each image, by place. None where an image is not wanted, or cannot be fetched."""

    def if_readable(source: Source, index: int) -> Hashable | None:
        try:
            return measure(source, index)
        except UnreadableImage:
            return None

    keys: list[Hashable | None] = [None] * len(is_wanted)
    for source, indices, places in origins:
        wanted = is_wanted[places]
        found = _map_in_batches(partial(if_readable, source), indices[wanted].tolist(), source.is_serial)
        for place, key in zip(places[wanted].tolist(), found, strict=True):
            keys[place] = key
    return keys


def _checksum(source: Source, index: int) -> tuple[int, int]:
    if isinstance(source, ShardSource):
        return source.size_and_checksum(index)
    data = source.fetch(index)
    return len(data), zlib.crc32(data)


def _digest(source: Source, index: int) -> bytes:
    return hashlib.sha256(source.fetch(index)).digest()


def _is_blank(max_pixels: int, source: Source, index: int) -> bool:
    try:
        stored = read_stored(source.fetch(index), Decoding(max_pixels=max_pixels, least_pixels=1))
    except UnreadableImage:
        return True
    values = stored.values[..., : stored.channels]
    return bool((values == values.flat[0]).all() or np.isnan(values).all())


def _map_in_batches(
    measure: Callable[[Item], Hashable | None], items: Sequence[Item], is_serial: bool
) -> list[Hashable | None]:
    found: list[Hashable | None] = []
    for first in progress(range(0, len(items), _ITEMS_AT_ONCE), "looking for copies", " batches"):
        batch = items[first : first + _ITEMS_AT_ONCE]
        found += map(measure, batch) if is_serial else in_threads(measure, batch)
    return found
