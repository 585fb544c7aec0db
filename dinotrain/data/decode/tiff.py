"""Reads TIFF files with tifffile, except for the few whose codec or colour space only Pillow knows."""

import io
import itertools
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.data.decode.arrays import band_axis, bands_last
from dinotrain.data.decode.bands import as_target, bands_of, holds_plain_pixels, interpret, is_grey
from dinotrain.data.decode.pixels import Stored
from dinotrain.data.decode.plain_tiff import read_remembered, remember_header
from dinotrain.data.file_types import check_pixels
from dinotrain.errors import UnreadableImage

_ORIENTATION = 274
_OVERVIEW_OR_MASK = 0b101  # bits of the tag NewSubfileType

# Values of the tag PhotometricInterpretation.
_CMYK = 5
_YCBCR = 6
_LAB = 8

# Values of the tag Compression.
_JPEG_2000 = 34712
_JPEG_CODECS = (7, 33007, 34892)  # these decode YCbCr to RGB
_FAX_AND_OLD_CODECS = (2, 3, 4, 6, 32771, 32809)
_CODECS_PILLOW_KNOWS_TOO = (1, 5, 7, 8, 32773, 32946, 34925, 50000)

_BIG_ENDIAN_BIGTIFF = b"MM\0+"  # Pillow cannot open a file with this signature


def read_tiff(data: bytes, max_pixels: int, channels: int, is_target: bool = False) -> tuple[Stored, int] | None:
    """Return the image and its EXIF orientation, or None if the header shows that Pillow must read the file."""
    if stored := read_remembered(data, max_pixels):
        return stored, 1
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if _is_for_pillow(page) and not data.startswith(_BIG_ENDIAN_BIGTIFF):
            return None
        mask_page = find_mask_page(file)
        if mask_page is None and _has_a_page_per_band(file):
            values = _read_pages(file, max_pixels, channels)
        else:  # reading the page ignores the file's description, which an editor may have left out of date
            values = _read_array(page, max_pixels, channels)
            remember_header(data, page)

        if needs_conversion(page):
            stored = Stored(_convert_to_rgb(page, values), ".tif")
        elif mask_page is None and holds_plain_pixels(page):
            stored = Stored(values, ".tif", starts_with_rgb=not is_grey(page))
        elif is_target:
            stored = as_target(values, bands_of(page))
        else:
            mask = None if mask_page is None else _read_array(mask_page, max_pixels, channels)
            stored = interpret(values, bands_of(page), channels, mask)
        return stored, orientation_of(page)


def orientation_of(page: Any) -> int:
    """Return the EXIF orientation of a page of tifffile."""
    orientation = page.tags.valueof(_ORIENTATION, 1)
    return int(orientation) if isinstance(orientation, int) else 1


def find_mask_page(file: Any) -> Any | None:
    """Return the page that is the first page's transparency mask, if there is one. Overviews may lie between them."""
    if not file.pages.is_multipage:
        return None
    for page in itertools.islice(file.pages, 1, None):
        if not page.subfiletype & _OVERVIEW_OR_MASK:
            break
        if page.is_mask and not page.is_reduced:
            return page
    return None


def needs_conversion(page: Any) -> bool:
    """Return whether the page decodes to another colour space than RGB or grey."""
    return page.photometric in (_CMYK, _LAB) or (page.photometric == _YCBCR and page.compression not in _JPEG_CODECS)


def _is_for_pillow(page: Any) -> bool:
    is_ycbcr = page.photometric == _YCBCR and page.compression not in _JPEG_CODECS
    return page.compression in _FAX_AND_OLD_CODECS or (is_ycbcr and page.compression in _CODECS_PILLOW_KNOWS_TOO)


def _has_a_page_per_band(file: Any) -> bool:
    page = file.pages.first
    if not is_grey(page) or page.bitspersample <= 1 or page.extrasamples:  # such as the pages of a scanned document
        return False
    if file.pages.is_multipage:
        return True
    # In a "truncated" stack, only the first page has a header.
    return bool((file.is_imagej or file.is_shaped) and file.series and file.series[0].is_truncated)


def _read_array(page_or_series: Any, max_pixels: int, channels: int) -> np.ndarray:
    axis = band_axis(page_or_series.shape, page_or_series.axes, page_or_series.dtype, max_pixels, channels)
    return bands_last(page_or_series.asarray(maxworkers=1), axis)


def _read_pages(file: Any, max_pixels: int, channels: int) -> np.ndarray:
    """Read the grey pages of one size as the bands of one image."""
    series = file.series[0]
    appended = [other for other in file.series if other.shape == series.shape] if series.ndim == 2 else [series]
    if len(appended) == 1:
        return _read_array(series, max_pixels, channels)
    check_pixels(series.shape[0], series.shape[1], len(appended), max_pixels)
    return np.concatenate([_read_array(other, max_pixels, channels) for other in appended], axis=2)


def _convert_to_rgb(page: Any, values: np.ndarray) -> np.ndarray:
    """Convert by Pillow's formulas, so that the colours are the same whichever library decoded the file."""
    mode, bands = {_CMYK: ("CMYK", 4), _LAB: ("LAB", 3), _YCBCR: ("YCbCr", 3)}[page.photometric]
    if values.shape[2] < bands or values.dtype.kind not in "ui" or values.itemsize > 2:
        raise UnreadableImage(f"{values.shape[2]} bands of {values.dtype} are not {mode}")
    if page.photometric == _YCBCR and page.compression == _JPEG_2000:  # this codec has already converted them
        return values[..., :3]
    values = (values[..., :bands] >> 8 * (values.itemsize - 1)).astype(np.uint8)
    return np.array(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert("RGB"))
