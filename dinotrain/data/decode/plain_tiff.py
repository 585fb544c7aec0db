"""The file in which a source hands out an array: a TIFF that is a header and then the array's own bytes.

tifffile writes the header and parses it once for each shape, so an image costs one copy. Fingerprints, packs and the
digests beside features depend on these bytes.
"""

import functools
import io
from typing import Any, NamedTuple

import numpy as np

from dinotrain.data.decode.pixels import Stored, interleaved
from dinotrain.data.file_types import check_pixels

_LAYOUTS_KEPT = 256
_START_BYTES = 34  # they end with the width and the height


class _Layout(NamedTuple):
    header: bytes
    shape: tuple[int, ...]  # height, width, channels
    dtype: np.dtype


_parsed: dict[tuple[int, bytes], _Layout] = {}  # by a file's length and start


def as_file(pixels: np.ndarray) -> bytes:
    """[H, W, C] or [H, W]. A TIFF names its axes, so that no shape is guessed at later."""
    pixels = np.atleast_3d(pixels)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    header = _header(pixels.shape, pixels.dtype)
    if header is None:
        return _written(pixels)
    return b"".join((header, interleaved(pixels).data))


def remember_layout(data: bytes, page: Any) -> None:
    """If tifffile's `page` of `data` is such a file, `read_remembered` will know those of the same shape."""
    if not page.is_contiguous or page.software != "tifffile.py" or page.description or page.dtype is None:
        return
    shape = page.imagelength, page.imagewidth, page.samplesperpixel
    dtype = page.dtype.newbyteorder(page.parent.byteorder)
    header = _header(shape, dtype)
    if header and data.startswith(header) and len(data) == len(header) + page.nbytes:
        if len(_parsed) >= _LAYOUTS_KEPT:
            _parsed.clear()
        _parsed[len(data), data[:_START_BYTES]] = _Layout(header, shape, dtype)


def read_remembered(data: bytes, max_pixels: int) -> Stored | None:
    layout = _parsed.get((len(data), data[:_START_BYTES]))
    if layout is None or not data.startswith(layout.header):
        return None
    height, width, channels = layout.shape
    check_pixels(height, width, channels, max_pixels)
    values = np.ndarray(layout.shape, layout.dtype, data, len(layout.header))
    if not layout.dtype.isnative:
        values = values.astype(layout.dtype.newbyteorder("="))
    return Stored(values, ".tif", starts_with_rgb=channels == 3)


@functools.lru_cache(_LAYOUTS_KEPT)
def _header(shape: tuple[int, ...], dtype: np.dtype) -> bytes | None:
    """None for an array that tifffile does not simply append to one."""
    if dtype.kind not in "uif" or 0 in shape:
        return None
    ones = np.ones(shape, dtype)
    file = _written(ones)
    return file[: -ones.nbytes] if file.endswith(ones.tobytes()) else None


def _written(pixels: np.ndarray) -> bytes:
    import tifffile

    file = io.BytesIO()
    if pixels.shape[2] == 1:
        tifffile.imwrite(file, pixels[..., 0], photometric="minisblack", metadata=None)
    else:
        kind = "rgb" if pixels.shape[2] == 3 else "minisblack"
        tifffile.imwrite(file, pixels, photometric=kind, metadata=None, planarconfig="contig")
    return file.getvalue()
