"""Finds the GeoTIFFs that a source reads as whole images, and not as tiles."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dinotrain.data.decode.tiff import orientation_of
from dinotrain.data.formats.containers import library
from dinotrain.data.formats.kinds import TIFF_SUFFIXES
from dinotrain.data.formats.scenes.source import Georeference
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.inference.maps.geotags import GEO_TAGS, SIDECAR_SUFFIX

_WORLD_FILE_SUFFIXES = (".tfw", ".tifw", ".tiffw", ".wld", ".TFW")


class WholeScene(NamedTuple):
    number: int  # its index in the source
    width: int
    height: int
    orientation: int  # as in EXIF. The model sees the image upright, but its coordinates describe it as stored.
    place: Georeference


def whole_scenes(source: Source) -> Iterator[WholeScene]:
    """Reads only headers, and only those of TIFF files."""
    for index in range(len(source)):
        path = source.file(index)
        if path and path.lower().endswith(TIFF_SUFFIXES) and (scene := _read_header(index, path)):
            yield scene


def _read_header(index: int, path: str) -> WholeScene | None:
    """Returns None if the file has no coordinates. A damaged file is reported when its pixels are read."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            has_geo_tags = any(code in page.tags for code in GEO_TAGS)
            orientation = orientation_of(page)
    except Exception:
        return None
    if not has_geo_tags and not _has_sidecar(path):
        return None
    place = _read_place(path)
    if place.transform is None and not place.gcps and place.rpcs is None:
        return None
    return WholeScene(index, page.imagewidth, page.imagelength, orientation, place)


def _has_sidecar(path: str) -> bool:
    sidecars = [Path(path + SIDECAR_SUFFIX), *map(Path(path).with_suffix, _WORLD_FILE_SUFFIXES)]
    return any(map(os.path.exists, sidecars))  # `Path.exists` raises if a name is too long.


def _read_place(path: str) -> Georeference:
    rasterio = library("rasterio", "geo")
    try:
        # rasterio warns if the file has no coordinates. Listing a large folder for each file would be slow.
        with (
            warnings.catch_warnings(action="ignore"),
            rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"),
            rasterio.open(Path(path).absolute(), driver="GTiff") as scene,
        ):
            return Georeference.of(scene)
    except rasterio.errors.RasterioError as error:
        raise UserError(f"cannot read the coordinates of {path}: {error}") from error
