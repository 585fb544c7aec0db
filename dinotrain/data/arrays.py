"""Images that Pillow cannot hold: any number of bands, of any numeric type."""

import io
import math
from collections.abc import Sequence

import numpy as np

from dinotrain.data.formats import UnreadableImage, check_pixels
from dinotrain.data.pixels import Stored

_GDAL_NODATA, _ORIENTATION = 42113, 274


def read_npy(data: bytes, max_pixels: int) -> Stored:
    file = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    axis = _band_axis(shape, "", dtype, max_pixels)
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape, order="F" if is_fortran else "C")
    return Stored(_bands_last(values, axis), ".npy")


def read_tiff(data: bytes, max_pixels: int) -> tuple[Stored, int] | None:
    """With its EXIF orientation. None for an ordinary picture, whose palettes and colour spaces Pillow knows."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        page = series.keyframe
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        is_grey = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        has_alpha = page.samplesperpixel == (4 if is_rgb else 2) and (is_rgb or any(page.extrasamples))
        is_picture = page.samplesperpixel - has_alpha == 3 if is_rgb else len(series.shape) == 2
        if not (is_rgb or is_grey) or (page.bitspersample <= 8 and is_picture and not has_alpha):
            return None
        axis = _band_axis(series.shape, series.axes, series.dtype, max_pixels)
        values = _bands_last(series.asarray(maxworkers=1), axis)
        if values.dtype.kind == "f" and _GDAL_NODATA in page.tags:
            values = np.where(values == values.dtype.type(page.tags[_GDAL_NODATA].value), np.nan, values)
        return Stored(values, ".tif", has_alpha), int(page.tags.valueof(_ORIENTATION, 1))


def read_deep_png(data: bytes) -> Stored:
    """Of 16-bit colour, Pillow would keep only the upper bytes."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return Stored(values, ".png", values.shape[2] in (2, 4))


def _band_axis(shape: Sequence[int], axes: str, dtype: np.dtype, max_pixels: int) -> int | None:
    """Unless the file names it, the shorter of the first and the last axis. Refuses what is no image."""
    if len(shape) not in (2, 3) or min(shape) < 1 or dtype.kind not in "buif":
        raise UnreadableImage(f"an array of {dtype} with the shape {list(shape)} is not an image")
    if len(shape) == 2:
        check_pixels(shape[0], shape[1], 1, max_pixels)
        return None
    axis = next((axes.index(name) for name in "SC" if name in axes), 0 if shape[0] < shape[2] else 2)
    height, width = (side for place, side in enumerate(shape) if place != axis)
    check_pixels(height, width, shape[axis], max_pixels)
    return axis


def _bands_last(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values[..., None] if axis is None else np.moveaxis(values, axis, 2)
