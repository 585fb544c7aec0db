"""Images that Pillow cannot hold: any number of bands, of any numeric type."""

import io
import math
from collections.abc import Sequence

import numpy as np

from dinotrain.data.formats import UnreadableImage, check_pixels
from dinotrain.data.pixels import Stored, filled

_GDAL_NODATA, _ORIENTATION = 42113, 274


def read_npy(data: bytes, max_pixels: int, channels: int) -> Stored:
    file = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    axis = _band_axis(shape, "", dtype, max_pixels, channels)
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape, order="F" if is_fortran else "C")
    return Stored(_bands_last(values, axis), ".npy")


def read_tiff(data: bytes, max_pixels: int, channels: int) -> tuple[Stored, int] | None:
    """With its EXIF orientation. None for an ordinary picture, whose palettes and colour spaces Pillow knows."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series, page = file.series[0], file.series[0].keyframe
        is_rgb, is_inverted = (
            page.photometric == tifffile.PHOTOMETRIC.RGB,
            page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
        )
        is_grey = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK or (is_inverted and series.dtype == np.uint16)
        appended = (
            [one for one in file.series if one.shape == series.shape] if is_grey and series.ndim == 2 else [series]
        )
        is_picture = page.samplesperpixel == 3 if is_rgb else series.ndim == 2 and len(appended) == 1
        if not (is_rgb or is_grey) or (page.bitspersample <= 8 and is_picture):
            return None
        if len(appended) > 1:
            _band_axis((*series.shape, len(appended)), "YXC", series.dtype, max_pixels, channels)
            values = np.stack([one.asarray(maxworkers=1) for one in appended], axis=2)
        else:
            axis = _band_axis(series.shape, series.axes, series.dtype, max_pixels, channels)
            values = _bands_last(series.asarray(maxworkers=1), axis)
        if _GDAL_NODATA in page.tags:  # the tag is text, and may be rounded
            tolerance = 1e-5 * (values.dtype.kind == "f")
            values = filled(values, ~np.isclose(values, float(page.tags[_GDAL_NODATA].value), tolerance, 0))
        has_alpha = page.samplesperpixel == (4 if is_rgb else 2) and any(page.extrasamples)
        stored = Stored(~values if is_inverted else values, ".tif", has_alpha, starts_with_rgb=is_rgb)
        return stored, int(page.tags.valueof(_ORIENTATION, 1))


def read_deep_png(data: bytes) -> Stored:
    """Of 16-bit colour, Pillow would keep only the upper bytes."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return Stored(values, ".png", values.shape[2] in (2, 4))


def _band_axis(shape: Sequence[int], axes: str, dtype: np.dtype, max_pixels: int, channels: int) -> int | None:
    """Unless the file names it: the end that has `channels`, that leaves a square, or else the shorter one."""
    if len(shape) not in (2, 3) or min(shape) < 1 or dtype.kind not in "buif":
        raise UnreadableImage(f"an array of {dtype} with the shape {list(shape)} is not an image")
    if len(shape) == 2:
        check_pixels(shape[0], shape[1], 1, max_pixels)
        return None
    likely = min((2, 0), key=lambda end: (shape[end] != channels, shape[1] != shape[2 - end], shape[end]))
    axis = next((axes.index(name) for name in "SC" if name in axes), likely)
    height, width = (side for place, side in enumerate(shape) if place != axis)
    check_pixels(height, width, shape[axis], max_pixels)
    return axis


def _bands_last(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values[..., None] if axis is None else np.moveaxis(values, axis, 2)
