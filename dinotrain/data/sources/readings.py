"""The windows and scales at which an open source's images really are read, whatever wraps its files."""

import json

from dinotrain.config.reading import Reading
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.slides.source import Slides
from dinotrain.data.shards.index import PACK_MANIFEST
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.described import Described
from dinotrain.data.sources.mixture import Mixture
from dinotrain.data.sources.selection import Selection
from dinotrain.data.sources.shards import ShardSource
from dinotrain.utils.storage import Store


def reading_of(source: Source) -> Reading:
    """A selection and a pack have their own, whatever the command's settings say."""
    if isinstance(source, Mixture):
        return Reading.joined(reading_of(part.source) for part in source.parts)
    if isinstance(source, Described):
        return reading_of(source.inner)
    if isinstance(source, Selection):
        return reading_of(source.pool)
    if isinstance(source, ShardSource):
        return Reading.joined(_of_pack(folder) for folder in source.pack_folders())
    if isinstance(source, Containers):
        return _of_files(source)
    return Reading()


def _of_pack(folder: str) -> Reading:
    manifest = json.loads(Store(folder).read_all(PACK_MANIFEST))
    return Reading(**manifest.get("windows_and_scales", {}))


def _of_files(source: Containers) -> Reading:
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
