"""Finds the GeoTIFFs that a source reads as whole images, and not as tiles."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dinotrain.data.formats.kinds import TIFF_SUFFIXES
from dinotrain.data.sources.base import Source
from dinotrain.inference.maps.geotags import tags_of_page
from dinotrain.inference.maps.tiff import Tag


class WholeScene(NamedTuple):
    number: int  # its index in the source
    width: int
    height: int
    tags: list[Tag]  # its coordinates


def whole_scenes(source: Source, indices: Iterable[int]) -> Iterator[WholeScene]:
    """Reads only headers, and only those of TIFF files."""
    for index in indices:
        path = source.file(index)
        if path and path.lower().endswith(TIFF_SUFFIXES) and (scene := _read_header(index, path)):
            yield scene


def _read_header(index: int, path: str) -> WholeScene | None:
    """Returns None if the file has no coordinates. A damaged file is reported when its pixels are read."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            tags = tags_of_page(page)
    except Exception:
        return None
    return WholeScene(index, page.imagewidth, page.imagelength, tags) if tags else None
