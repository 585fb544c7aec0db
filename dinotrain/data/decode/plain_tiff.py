"""Wraps an array as a plain TIFF, which is a header followed by the array's bytes, and unwraps it again.

Sources hand out arrays in this form. tifffile writes and parses the header only once for each shape, so an image
costs one copy. Fingerprints, packs and the digests beside features depend on these exact bytes.
"""

import functools
import io
from typing import Any, NamedTuple

import numpy as np

from dinotrain.data.decode.pixels import Stored, interleaved
from dinotrain.data.file_types import check_pixels

_HEADERS_KEPT = 256
_START_BYTES = 34  # so many bytes reach just past the width and the height


class _KnownHeader(NamedTuple):
    header: bytes
    shape: tuple[int, ...]  # height, width, channels
    dtype: np.dtype


_known_headers: dict[tuple[int, bytes], _KnownHeader] = {}  # by a file's length and first bytes


def encode_tiff(pixels: np.ndarray) -> bytes:
    """Encode [H, W, C] or [H, W] as a TIFF. A TIFF names its axes, so the decoder never has to guess them."""
    pixels = np.atleast_3d(pixels)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    header = _header(pixels.shape, pixels.dtype)
    if header is None:
        return _write_tiff(pixels)
    return b"".join((header, interleaved(pixels).data))


def remember_header(data: bytes, page: Any) -> None:
    """If `data` is a plain TIFF, let `read_remembered` recognise others of its shape. `page` is its tifffile page."""
    if not page.is_contiguous or page.software != "tifffile.py" or page.description or page.dtype is None:
        return
    shape = page.imagelength, page.imagewidth, page.samplesperpixel
    dtype = page.dtype.newbyteorder(page.parent.byteorder)
    header = _header(shape, dtype)
    if header and data.startswith(header) and len(data) == len(header) + page.nbytes:
        if len(_known_headers) >= _HEADERS_KEPT:
            _known_headers.clear()
        _known_headers[len(data), data[:_START_BYTES]] = _KnownHeader(header, shape, dtype)


def read_remembered(data: bytes, max_pixels: int) -> Stored | None:
    """Read a plain TIFF without parsing it. Return None unless `remember_header` has seen the same header."""
    known = _known_headers.get((len(data), data[:_START_BYTES]))
    if known is None or not data.startswith(known.header):
        return None
    height, width, channels = known.shape
    check_pixels(height, width, channels, max_pixels)
    values = np.ndarray(known.shape, known.dtype, data, len(known.header))
    if not known.dtype.isnative:
        values = values.astype(known.dtype.newbyteorder("="))
    return Stored(values, ".tif", starts_with_rgb=channels == 3)


@functools.lru_cache(_HEADERS_KEPT)
def _header(shape: tuple[int, ...], dtype: np.dtype) -> bytes | None:
    """Return the bytes that tifffile writes before such an array, or None if it does not simply append the array."""
    if dtype.kind not in "uif" or 0 in shape:
        return None
    ones = np.ones(shape, dtype)
    file = _write_tiff(ones)
    return file[: -ones.nbytes] if file.endswith(ones.tobytes()) else None


def _write_tiff(pixels: np.ndarray) -> bytes:
    import tifffile

    file = io.BytesIO()
    if pixels.shape[2] == 1:
        tifffile.imwrite(file, pixels[..., 0], photometric="minisblack", metadata=None)
    else:
        photometric = "rgb" if pixels.shape[2] == 3 else "minisblack"
        tifffile.imwrite(file, pixels, photometric=photometric, metadata=None, planarconfig="contig")
    return file.getvalue()
