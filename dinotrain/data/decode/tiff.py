"""TIFF files. tifffile reads them, but for the few kinds whose codec or colour space only Pillow knows."""

import io
import itertools
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.data.decode.arrays import band_axis, bands_last
from dinotrain.data.decode.bands import as_target, bands_of, interpret, is_grey, is_plain
from dinotrain.data.decode.pixels import Stored
from dinotrain.data.decode.plain_tiff import read_remembered, remember_layout
from dinotrain.data.file_types import check_pixels
from dinotrain.errors import UnreadableImage

_ORIENTATION = 274
_OVERVIEW_OR_MASK = 0b101  # of the tag NewSubfileType
_CMYK, _YCBCR, _LAB = 5, 6, 8
_JPEG_CODECS = (7, 33007, 34892)  # they give RGB for YCbCr
_FAX_AND_OLD_CODECS = (2, 3, 4, 6, 32771, 32809)
_CODECS_OF_BOTH = (1, 5, 7, 8, 32773, 32946, 34925, 50000)
_BIG_ENDIAN_BIGTIFF = b"MM\0+"  # which Pillow cannot open


def read_tiff(data: bytes, max_pixels: int, channels: int, is_target: bool = False) -> tuple[Stored, int] | None:
    """With its EXIF orientation. None where the header says that it is one for Pillow."""
    if stored := read_remembered(data, max_pixels):
        return stored, 1
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if _is_for_pillow(page) and not data.startswith(_BIG_ENDIAN_BIGTIFF):
            return None
        mask_page = mask_of(file)
        # The other pages of a scan are no bands.
        is_band = is_grey(page) and page.bitspersample > 1 and not page.extrasamples and mask_page is None
        if is_band and (file.pages.is_multipage or _is_truncated(file)):
            values = _read_pages(file, max_pixels, channels)
        else:  # without the description, which an editor may have left out of date
            values = _read(page, max_pixels, channels)
            remember_layout(data, page)
        if needs_conversion(page):
            stored = Stored(_as_rgb(page, values), ".tif")
        elif mask_page is None and is_plain(page):
            stored = Stored(values, ".tif", starts_with_rgb=not is_grey(page))
        elif is_target:
            stored = as_target(values, bands_of(page))
        else:
            mask = None if mask_page is None else _read(mask_page, max_pixels, channels)
            stored = interpret(values, bands_of(page), channels, mask)
        orientation = page.tags.valueof(_ORIENTATION, 1)
        return stored, int(orientation) if isinstance(orientation, int) else 1


def mask_of(file: Any) -> Any | None:
    """The page that is the first one's transparency mask. Overviews may lie between them."""
    if not file.pages.is_multipage:
        return None
    for page in itertools.islice(file.pages, 1, None):
        if not page.subfiletype & _OVERVIEW_OR_MASK:
            break
        if page.is_mask and not page.is_reduced:
            return page
    return None


def needs_conversion(page: Any) -> bool:
    """Whether its colours are in another space than RGB."""
    return page.photometric in (_CMYK, _LAB) or (page.photometric == _YCBCR and page.compression not in _JPEG_CODECS)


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


def _as_rgb(page: Any, values: np.ndarray) -> np.ndarray:
    """By Pillow's formulas, so that every codec gives the same colours."""
    mode, bands = {_CMYK: ("CMYK", 4), _LAB: ("LAB", 3), _YCBCR: ("YCbCr", 3)}[page.photometric]
    if values.shape[2] < bands or values.dtype.kind not in "ui" or values.itemsize > 2:
        raise UnreadableImage(f"{values.shape[2]} bands of {values.dtype} are not {mode}")
    if page.photometric == _YCBCR and page.compression == 34712:  # JPEG 2000 converts by itself
        return values[..., :3]
    values = (values[..., :bands] >> 8 * (values.itemsize - 1)).astype(np.uint8)
    return np.array(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert("RGB"))
