"""TIFF files. tifffile reads them, but for the few kinds whose codec or colour space only Pillow knows."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.data.decode.arrays import band_axis, bands_last
from dinotrain.data.decode.pixels import Stored, filled
from dinotrain.data.decode.plain_tiff import read_remembered, remember_layout
from dinotrain.data.formats import UnreadableImage, check_pixels

_GDAL_NODATA, _ORIENTATION, _ASSOCIATED_ALPHA = 42113, 274, 1
_WHITE_IS_0, _BLACK_IS_0, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_JPEG_CODECS = (7, 33007, 34892)  # they give RGB for YCbCr
_FAX_AND_OLD_CODECS = (2, 3, 4, 6, 32771, 32809)
_CODECS_OF_BOTH = (1, 5, 7, 8, 32773, 32946, 34925, 50000)
_BIG_ENDIAN_BIGTIFF = b"MM\0+"  # which Pillow cannot open


def read_tiff(data: bytes, max_pixels: int, channels: int) -> tuple[Stored, int] | None:
    """With its EXIF orientation. None where the header says that it is one for Pillow."""
    if stored := read_remembered(data, max_pixels):
        return stored, 1
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if _is_for_pillow(page) and not data.startswith(_BIG_ENDIAN_BIGTIFF):
            return None
        is_grey = page.photometric not in (_RGB, _PALETTE, _CMYK, _YCBCR, _LAB)
        is_band = is_grey and page.bitspersample > 1 and not page.extrasamples  # the other pages of a scan are no bands
        if is_band and (file.pages.is_multipage or _is_truncated(file)):
            values = _read_pages(file, max_pixels, channels)
        else:  # without the description, which an editor may have left out of date
            values = _read(page, max_pixels, channels)
            remember_layout(data, page)
        orientation = page.tags.valueof(_ORIENTATION, 1)
        return _interpreted(page, values, is_grey), int(orientation) if isinstance(orientation, int) else 1


def _is_for_pillow(page: Any) -> bool:
    is_plain_ycbcr = page.photometric == _YCBCR and page.compression not in _JPEG_CODECS
    return page.compression in _FAX_AND_OLD_CODECS or (is_plain_ycbcr and page.compression in _CODECS_OF_BOTH)


def _is_truncated(file: Any) -> bool:
    """Only the first page of such a stack has a header."""
    return bool((file.is_imagej or file.is_shaped) and file.series and file.series[0].is_truncated)


def _read(part: Any, max_pixels: int, channels: int) -> np.ndarray:
    """`part` is a page or a series."""
    axis = band_axis(part.shape, part.axes, part.dtype, max_pixels, channels)
    return bands_last(part.asarray(maxworkers=1), axis)


def _read_pages(file: Any, max_pixels: int, channels: int) -> np.ndarray:
    """Grey pages of one size are the bands of one image."""
    series = file.series[0]
    appended = [one for one in file.series if one.shape == series.shape] if series.ndim == 2 else [series]
    if len(appended) == 1:
        return _read(series, max_pixels, channels)
    check_pixels(series.shape[0], series.shape[1], len(appended), max_pixels)
    return np.concatenate([_read(one, max_pixels, channels) for one in appended], axis=2)


def _interpreted(page: Any, values: np.ndarray, is_grey: bool) -> Stored:
    if page.photometric == _PALETTE:
        colours = np.pad((page.colormap.T >> 8).astype(np.uint8), ((0, 0), (0, 1)), constant_values=255)
        return Stored(colours[values[..., 0].astype(np.uint16, copy=False)], ".tif", ends_in_alpha=True)
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        values = (values * (255 / (2**page.bitspersample - 1))).round().astype(np.uint8)
    if page.photometric in (_CMYK, _LAB) or (page.photometric == _YCBCR and page.compression not in _JPEG_CODECS):
        return Stored(_as_rgb(page, values), ".tif")
    has_alpha = page.samplesperpixel == (2 if is_grey else 4) and any(page.extrasamples)
    is_picture = values.dtype == np.uint8 and values.shape[2] - has_alpha == (1 if is_grey else 3)
    if is_picture and has_alpha and page.extrasamples[0] == _ASSOCIATED_ALPHA:
        mode = "La" if is_grey else "RGBa"
        values = np.array(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert(mode.upper()))
        values[values[..., -1] == 0] = 0
    if not is_picture and (nodata := _nodata(page)) is not None:
        values = filled(values, ~np.isclose(values, nodata, 1e-5 * (values.dtype.kind == "f"), 0))
    if page.photometric == _WHITE_IS_0 and values.dtype.kind == "u":
        values = ~values
    return Stored(values, ".tif", has_alpha, starts_with_rgb=not is_grey)


def _as_rgb(page: Any, values: np.ndarray) -> np.ndarray:
    """By Pillow's formulas, so that every codec gives the same colours."""
    mode, bands = {_CMYK: ("CMYK", 4), _LAB: ("LAB", 3), _YCBCR: ("YCbCr", 3)}[page.photometric]
    if values.shape[2] < bands or values.dtype.kind not in "ui" or values.itemsize > 2:
        raise UnreadableImage(f"{values.shape[2]} bands of {values.dtype} are not {mode}")
    if page.photometric == _YCBCR and page.compression == 34712:  # JPEG 2000 converts by itself
        return values[..., :3]
    values = (values[..., :bands] >> 8 * (values.itemsize - 1)).astype(np.uint8)
    return np.array(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert("RGB"))


def _nodata(page: Any) -> float | None:
    """The tag is text, which may be rounded, or no number at all."""
    try:
        value = float(page.tags.valueof(_GDAL_NODATA, "").replace(",", "."))
    except (ValueError, AttributeError):
        return None
    return None if math.isnan(value) else value
