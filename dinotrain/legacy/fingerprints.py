"""Reads what releases up to 89fe6a5 stored of their data, when each command had fingerprints of its own.

The fingerprints are computed exactly as those releases did, and only to check a result that has no `Identity`.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from dinotrain.data.formats.containers import Containers
from dinotrain.data.local_files import opened
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.dataset import DatasetSource
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.data.sources.mixture import Mixture, parts_of
from dinotrain.data.sources.with_metadata import SourceWithMetadata
from dinotrain.errors import UnreadableImage
from dinotrain.runs.history import Position
from dinotrain.utils.parallel import in_threads

_IMAGES_COMPARED = 16
_SIZES_COMPARED = 100_000
_FILES_COMPARED = 4096
_PIECE = 16 << 10


def misread(source: Source) -> str | None:
    """If such a release read these files wrongly, a clause that says how."""
    if not source.corrections:
        return None
    return f"an older dinotrain misread these files: {'; '.join(dict.fromkeys(source.corrections))}"


def has_fingerprint(source: Source, stored: str | None, balance: str | None = None) -> bool:
    """Whether `stored` names the source's images, today or in such a release."""
    return stored == source.fingerprint or stored == fingerprint(source, balance)


def fingerprint(source: Source, balance: str | None = None) -> str:
    """The fingerprint that such a release gave the source. `balance` is the run's `data.balance`."""
    if isinstance(source, Mixture):
        return source.fingerprint_of([fingerprint(part.source, balance) for part in source.parts])
    if isinstance(source, SourceWithMetadata):
        inner = fingerprint(source.inner)
        if not balance:
            return inner
        return hashlib.sha256(inner.encode() + source.column(balance).codes.tobytes()).hexdigest()
    if isinstance(source, Containers):
        return _containers_fingerprint(source)
    if isinstance(source, DatasetSource) and source.stated_fingerprint is None:
        return _dataset_fingerprint(source)
    return source.fingerprint


def content_id(source: Source) -> str:
    """The digest that features stored of their images. A curation still names its folders by it."""
    digest = hashlib.sha256(fingerprint(source).encode())
    for index in range(0, len(source), max(len(source) // _IMAGES_COMPARED, 1)):
        with suppress(UnreadableImage):
            digest.update(source.fetch(index))
    return digest.hexdigest()


def has_labelling(source: Source, stored: str) -> bool:
    """Whether `stored` fits the labels. For a mixture or a selection, those releases hashed only the classes."""
    return stored in (source.labelling(), Source.labelling(source))


def sampled_contents(source: Source) -> str:
    """The digest that runs, selections and scores stored of images that are separate files."""
    samples = []
    for part in parts_of(source):
        if part.source.has_files:
            sizes = _measure_sample(part.source, _SIZES_COMPARED, _size)
            pieces = _measure_sample(part.source, _FILES_COMPARED, _digest_pieces)
            samples.append((sizes, pieces))
    return hashlib.sha256(repr(samples).encode()).hexdigest() if samples else ""


def renamed_positions(positions: Sequence[Position], source: Source, balance: str | None) -> list[Position]:
    """The positions, with today's fingerprints in place of the old ones."""
    stored = {position.fingerprint for position in positions}
    today = {
        fingerprint(part.source, balance): part.source.fingerprint
        for part in parts_of(source)
        if part.source.fingerprint not in stored
    }
    return [
        position._replace(fingerprint=today.get(position.fingerprint, position.fingerprint)) for position in positions
    ]


def corrected_positions(positions: Sequence[Position], source: Source) -> list[Position]:
    """The old fingerprint of a source that was misread cannot be computed, so that source is known by its name."""
    today = {part.name: part.source.fingerprint for part in parts_of(source) if part.source.corrections}
    return [position._replace(fingerprint=today.get(position.name, position.fingerprint)) for position in positions]


def _containers_fingerprint(source: Containers) -> str:
    digest = hashlib.sha256(source.names.joined + source.starts.tobytes())
    for index in evenly_spaced(len(source), _IMAGES_COMPARED):
        with suppress(UnreadableImage):
            digest.update(os.fsencode(source.key(index)) + source.fetch(index))
    source.close()
    return digest.hexdigest()


def _dataset_fingerprint(source: DatasetSource) -> str:
    digest = hashlib.sha256(source.description().encode())
    for index in evenly_spaced(len(source), _IMAGES_COMPARED):
        with suppress(UnreadableImage):
            digest.update(source.fetch(index))
            metadata = sorted((name, np.asarray(value).tolist()) for name, value in source.metadata(index).items())
            digest.update(ascii(metadata).encode())
    return digest.hexdigest()


def _measure_sample(source: Source, count: int, measure: Callable[[str | bytes], object]) -> list[object]:
    """`measure` of up to `count` images, which it gets as a path or as bytes. None for an unreadable image."""

    def measure_image(index: int) -> object:
        path = source.file(index)
        if path is None:
            return None
        try:
            try:
                return measure(path)
            except OSError:  # only `fetch` tells a bad image from an outage
                return measure(source.fetch(index))
        except UnreadableImage:
            return None

    return in_threads(measure_image, evenly_spaced(len(source), count))


def _size(file: str | bytes) -> int:
    return len(file) if isinstance(file, bytes) else os.stat(file).st_size  # noqa: PTH116


def _digest_pieces(file: str | bytes) -> bytes:
    """Hashes the start, the middle and the end, which is all of a small file."""

    def digest(size: int, read: Callable[[int], bytes]) -> bytes:
        starts = range(0, size, _PIECE) if size <= 3 * _PIECE else (0, (size - _PIECE) // 2, size - _PIECE)
        return hashlib.sha256(b"".join(map(read, starts))).digest()

    if isinstance(file, bytes):
        return digest(len(file), lambda start: file[start : start + _PIECE])
    with opened(file) as (descriptor, size):
        return digest(size, lambda start: os.pread(descriptor, _PIECE, start))
