"""Turns a scene's coordinates into the GeoTIFF tags of its map.

rasterio encodes them in a GeoTIFF of one pixel, from which they are copied. It does not write the map itself, because
it raises no error if a write fails while the file is being closed, as on a full disk.
"""

import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.data.formats.containers import library
from dinotrain.data.formats.scenes.source import Georeference
from dinotrain.inference.maps.tiff import Tag

SIDECAR_SUFFIX = ".aux.xml"
# ModelPixelScale, ModelTiepoint, ModelTransformation, GeoKeyDirectory, GeoDoubleParams, GeoAsciiParams, RPCCoefficient
GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)


class GeoTags(NamedTuple):
    tags: list[Tag]
    sidecar: bytes | None  # GDAL's file for what the tags cannot express, such as a rotated pole


def geotags(scene: Georeference, downsample: float) -> GeoTags:
    """For a map whose pixels are `downsample` pixels of the scene wide."""
    rasterio = library("rasterio", "geo")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "pixel.tif"
        with warnings.catch_warnings(action="ignore"):  # rasterio warns if the file has no coordinates
            rasterio.open(path, "w", "GTiff", 1, 1, 1, dtype="uint8", **_scaled(scene, downsample)).close()
        sidecar = path.with_name(path.name + SIDECAR_SUFFIX)
        return GeoTags(_read_tags(path), sidecar.read_bytes() if sidecar.exists() else None)


def _scaled(scene: Georeference, downsample: float) -> dict[str, Any]:
    """The arguments of `rasterio.open` that place the map."""
    rasterio = library("rasterio", "geo")
    options = {"crs": scene.crs}
    if scene.transform is not None:
        options["transform"] = _scaled_transform(scene.transform, downsample)
    elif scene.gcps:
        options["gcps"] = [_scaled_gcp(point, downsample) for point in scene.gcps]
        options["crs"] = scene.gcp_crs or rasterio.CRS()  # with points, rasterio does not accept None
    if scene.rpcs is not None:
        options["rpcs"] = _scaled_rpcs(scene.rpcs, downsample)
    return options


def _scaled_transform(transform: Any, downsample: float) -> Any:
    """This is a product with `Affine.scale`, but the operator for that differs between the releases of affine."""
    a, b, x, d, e, y = transform[:6]
    return library("rasterio", "geo").Affine(a * downsample, b * downsample, x, d * downsample, e * downsample, y)


def _scaled_gcp(point: Any, downsample: float) -> Any:
    control = library("rasterio.control", "geo")
    return control.GroundControlPoint(point.row / downsample, point.col / downsample, point.x, point.y, point.z)


def _scaled_rpcs(rpcs: Any, downsample: float) -> Any:
    """RPCs count from the centre of the first pixel, while transforms and control points count from its corner."""
    fields = rpcs.to_dict()
    for axis in ("line", "samp"):
        fields[f"{axis}_off"] = (fields[f"{axis}_off"] + 0.5) / downsample - 0.5
        fields[f"{axis}_scale"] /= downsample
    return library("rasterio.rpc", "geo").RPC(**fields)


def _read_tags(path: Path) -> list[Tag]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        return [tag.astuple() for tag in file.pages.first.tags if tag.code in GEO_TAGS]
