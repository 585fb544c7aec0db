"""Images that Pillow cannot hold: any number of bands, of any numeric type."""

import functools
import io
import math
import re
from collections.abc import Sequence

import numpy as np

from dinotrain.data.decode.pixels import Stored
from dinotrain.data.file_types import check_pixels
from dinotrain.errors import UnreadableImage

_JPEG2000_START, _DEPTH_BYTE = b"\xff\x4f\xff\x51", 42  # of the first component, in the SIZ segment
_NPY_LENGTH_START = 8  # of the header's length, after the magic string and the version


def read_npy(data: bytes, max_pixels: int, channels: int) -> Stored:
    length_end = _NPY_LENGTH_START + (2 if data[6:8] == b"\1\0" else 4)  # by the format's version
    start = length_end + int.from_bytes(data[_NPY_LENGTH_START:length_end], "little")
    shape, is_fortran, dtype = _parse_npy_header(data[:start])
    axis = band_axis(shape, "", dtype, max_pixels, channels)
    values = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if is_fortran else "C")
    return Stored(bands_last(values, axis), ".npy")


@functools.lru_cache(256)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """It is Python source, which takes longer to parse than an image takes to read."""
    file = io.BytesIO(header)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read_deep_png(data: bytes) -> Stored:
    """Of 16-bit colour, Pillow would keep only the upper bytes."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return Stored(values, ".png", values.shape[2] in (2, 4))


def jpeg2000_depth(data: bytes) -> int:
    """0 for signed samples, which Pillow shifts."""
    byte = data[data.index(_JPEG2000_START, max(data.find(b"jp2c"), 0)) + _DEPTH_BYTE]
    return 0 if byte & 0x80 else byte + 1


def read_deep_jpeg2000(data: bytes) -> Stored:
    """Shifted up to 16 bits, as Pillow does for grey; of colour it would keep 8."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False)) << (16 - jpeg2000_depth(data))
    return Stored(values, ".jp2", values.shape[2] in (2, 4))


def read_deep_ppm(data: bytes, start: int, height: int, width: int, largest: int) -> Stored:
    """Scaled to 16 bits, as Pillow does for grey; of colour it would keep 8."""
    count = height * width * 3
    if data.startswith(b"P3"):
        values = np.array(re.sub(rb"#[^\r\n]*", b"", data[start:]).split()[:count], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", count, start)
    if largest < 65535:
        values = (values / largest * 65535).round().clip(max=65535)
    return Stored(values.astype(np.uint16).reshape(height, width, 3), ".ppm")


def band_axis(shape: Sequence[int], axes: str, dtype: np.dtype, max_pixels: int, channels: int) -> int | None:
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


def bands_last(values: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return values[..., None]
    return values if axis == 2 else np.moveaxis(values, axis, 2)
