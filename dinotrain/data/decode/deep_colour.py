"""Reads colour PNG, JPEG 2000 and PPM files of more than 8 bits, of which Pillow would keep only the upper 8."""

import re

import numpy as np
from PIL import ImageFile

from dinotrain.data.decode.pixels import Stored

_PNG_DEPTH_OFFSET = 24
_JPEG2000_CODESTREAM = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_OFFSET = 42  # within the codestream: the first component's entry in the SIZ segment


def read_deep_colour(image: ImageFile.ImageFile, data: bytes) -> Stored | None:
    """Return the image in 16 bits, or None if Pillow can hold it. `image` is Pillow's view of the file `data`."""
    if image.format == "PNG" and data[_PNG_DEPTH_OFFSET] == 16 and not image.mode.startswith("I"):
        return _read_png(data)
    if image.format == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA") and 8 < _jpeg2000_depth(data) <= 16:
        return _read_jpeg2000(data)
    if image.format == "PPM" and image.mode == "RGB":
        _, _, start, decoder_arguments = image.tile[0]
        if isinstance(decoder_arguments, tuple) and decoder_arguments[-1] > 255:
            return _read_ppm(data, start, image.height, image.width, max_value=decoder_arguments[-1])
    return None


def _read_png(data: bytes) -> Stored:
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return Stored(values, ".png", ends_in_alpha=values.shape[2] in (2, 4))


def _jpeg2000_depth(data: bytes) -> int:
    """Return the bits per sample, or 0 for signed samples, which are left to Pillow because it shifts them."""
    codestream = data.index(_JPEG2000_CODESTREAM, max(data.find(b"jp2c"), 0))
    entry = data[codestream + _JPEG2000_DEPTH_OFFSET]
    is_signed = entry & 0x80
    return 0 if is_signed else entry + 1


def _read_jpeg2000(data: bytes) -> Stored:
    """The values are shifted up to 16 bits, as Pillow does for grey images."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False)) << (16 - _jpeg2000_depth(data))
    return Stored(values, ".jp2", ends_in_alpha=values.shape[2] in (2, 4))


def _read_ppm(data: bytes, start: int, height: int, width: int, max_value: int) -> Stored:
    """The values are scaled up to 16 bits, as Pillow does for grey images."""
    count = height * width * 3
    if data.startswith(b"P3"):  # decimal numbers as text, with comments
        numbers = re.sub(rb"#[^\r\n]*", b"", data[start:]).split()
        values = np.array(numbers[:count], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", count, start)
    if max_value < 65535:
        values = (values / max_value * 65535).round().clip(max=65535)
    return Stored(values.astype(np.uint16).reshape(height, width, 3), ".ppm")
