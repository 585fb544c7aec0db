"""Reads `.npy` files, and finds the axis of an array that holds an image's bands."""

import functools
import io
import math
from collections.abc import Sequence

import numpy as np

from dinotrain.data.decode.pixels import Stored
from dinotrain.data.file_types import check_pixels
from dinotrain.errors import UnreadableImage

_NPY_LENGTH_START = 8  # the header's length is stored here, after the magic string and the version


def read_npy(data: bytes, max_pixels: int, channels: int) -> Stored:
    is_version_1 = data[6:8] == b"\1\0"
    length_end = _NPY_LENGTH_START + (2 if is_version_1 else 4)
    header_end = length_end + int.from_bytes(data[_NPY_LENGTH_START:length_end], "little")
    shape, is_fortran, dtype = _parse_npy_header(data[:header_end])
    axis = band_axis(shape, "", dtype, max_pixels, channels)
    values = np.frombuffer(data, dtype, math.prod(shape), header_end)
    values = values.reshape(shape, order="F" if is_fortran else "C")
    return Stored(bands_last(values, axis), ".npy")


@functools.lru_cache(256)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The result is cached, because the header is Python source and takes longer to parse than the image to read."""
    file = io.BytesIO(header)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def band_axis(shape: Sequence[int], axes: str, dtype: np.dtype, max_pixels: int, channels: int) -> int | None:
    """Check that an array is an image of an allowed size, and return the axis of its bands, or None if it is 2-D.

    `axes` holds tifffile's letter for each axis, or is empty if the file names none.
    """
    if len(shape) not in (2, 3) or min(shape) < 1 or dtype.kind not in "buif":
        raise UnreadableImage(f"an array of {dtype} with the shape {list(shape)} is not an image")
    if len(shape) == 2:
        check_pixels(shape[0], shape[1], 1, max_pixels)
        return None
    if "S" in axes:
        axis = axes.index("S")
    elif "C" in axes:
        axis = axes.index("C")
    else:
        # Prefer the end whose length is `channels`, then the end that leaves a square, then the shorter end.
        axis = min((2, 0), key=lambda end: (shape[end] != channels, shape[1] != shape[2 - end], shape[end]))
    height, width = (side for other, side in enumerate(shape) if other != axis)
    check_pixels(height, width, shape[axis], max_pixels)
    return axis


def bands_last(values: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return values[..., None]
    return values if axis == 2 else np.moveaxis(values, axis, 2)
