"""Looks through mixtures, selections and metadata tables to the sources that really hold the images."""

import json
from typing import NamedTuple

import numpy as np

from dinotrain.config.reading import Reading
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.slides.source import Slides
from dinotrain.data.shards.packs import PACK_MANIFEST
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import Mixture
from dinotrain.data.sources.selection import Selection
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.with_metadata import SourceWithMetadata
from dinotrain.utils.storage import Store


class SourcePart(NamedTuple):
    """Those of the requested images that one underlying source holds."""

    source: Source
    indices: np.ndarray  # in that source, sorted
    places: np.ndarray  # of the same images among the requested ones


def origins_of(source: Source, indices: np.ndarray, first_place: int = 0) -> list[SourcePart]:
    """Splits the images `indices` by their underlying source. Their places are numbered from `first_place`."""
    return _find_origins(source, indices, first_place + np.arange(len(indices)))


def _find_origins(source: Source, indices: np.ndarray, places: np.ndarray) -> list[SourcePart]:
    if not len(indices):
        return []
    if isinstance(source, SourceWithMetadata):
        return _find_origins(source.inner, indices, places)
    if isinstance(source, Selection):
        return _find_origins(source.pool, source.chosen()[indices], places)
    if not isinstance(source, Mixture):
        order = indices.argsort()
        return [SourcePart(source, indices[order], places[order])]
    origins = []
    start = 0
    for part in source.parts:
        inside = (indices >= start) & (indices < start + len(part.source))
        origins += _find_origins(part.source, indices[inside] - start, places[inside])
        start += len(part.source)
    return origins


def reading_of(source: Source) -> Reading:
    """The scan windows and tile scales at which the images are really read.

    A selection and a pack have stored theirs, whatever the command's settings say.
    """
    if isinstance(source, Mixture):
        return Reading.joined(reading_of(part.source) for part in source.parts)
    if isinstance(source, SourceWithMetadata):
        return reading_of(source.inner)
    if isinstance(source, Selection):
        return reading_of(source.pool)
    if isinstance(source, ShardSource):
        return Reading.joined(_reading_of_pack(folder) for folder in source.pack_folders())
    if isinstance(source, Containers):
        return _reading_of_containers(source)
    return Reading()


def _reading_of_pack(folder: str) -> Reading:
    manifest = json.loads(Store(folder).read_all(PACK_MANIFEST))
    return Reading(**manifest.get("windows_and_scales", {}))


def _reading_of_containers(source: Containers) -> Reading:
    asked = Reading.of_settings(source.settings)
    if source.SECTION == "scans":
        return Reading(windows=asked.windows)
    if source.SECTION != "tiles":
        return Reading()
    if not isinstance(source, Slides):
        return Reading(tile_sizes=asked.tile_sizes)
    if asked.microns == [None]:
        return Reading.joined([Reading(microns=source.scanned_microns, tile_sizes=asked.tile_sizes)])
    return Reading(microns=asked.microns, magnifications=asked.magnifications, tile_sizes=asked.tile_sizes)
