"""Reads JPEG, PNG and the other ordinary picture formats through Pillow."""

import functools
import io
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from dinotrain.data.decode.deep_colour import read_deep_colour
from dinotrain.data.decode.pixels import Decoding, Stored
from dinotrain.data.file_types import check_pixels

# Pillow's other readers start external programs, delegate to any reader, or only recognise a file. Formats without a
# signature come last.
_FORMATS = (
    "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "QOI", "PSD", "SGI", "SUN", "DDS", "BLP",
    "ICNS", "ICO", "CUR", "DCX", "PCX", "MSP", "XBM", "XPM", "FITS", "DIB", "IM", "TGA",
)  # fmt: skip
# The suffix of any other format is its name.
_SUFFIXES = {"JPEG": ".jpg", "TIFF": ".tif", "JPEG2000": ".jp2", "SUN": ".ras"}
# The mode in which an image of each mode is read. Any other mode is converted to RGB.
_READ_MODES = {"1": "L", "L": "L", "LA": "LA", "F": "F", "P": "RGBA", "PA": "RGBA", "RGBA": "RGBA"}
_ICON_SIGNATURES = (b"\0\0\1\0", b"icns")
_PNG_WIDTH_AND_HEIGHT = re.compile(rb"\x89PNG\r\n\x1a\n....IHDR(....)(....)", re.DOTALL)
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"


def read_with_pillow(data: bytes, decoding: Decoding) -> tuple[Stored, int]:
    """Return the image and its EXIF orientation."""
    if data.startswith(_ICON_SIGNATURES):  # merely opening an icon decodes the PNGs inside it
        for width, height in _PNG_WIDTH_AND_HEIGHT.findall(data):
            check_pixels(int.from_bytes(height), int.from_bytes(width), 1, decoding.max_pixels)
    with limits_lifted(), _open(data) as image:
        check_pixels(image.height, image.width, 1, decoding.max_pixels)
        stored = read_deep_colour(image, data) or _read_pixels(image, data, decoding)
        return stored, _exif_orientation(image)


class _JpegFile(JpegImagePlugin.JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """The resolution is not needed, and Pillow 13.1 refuses the whole file if that tag is cut short."""


def _open(data: bytes) -> ImageFile.ImageFile:
    if data.startswith(_JPEG_START):
        return _JpegFile(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=_available_formats())


def _read_pixels(image: ImageFile.ImageFile, data: bytes, decoding: Decoding) -> Stored:
    width, height = image.size
    max_reduction = min(math.sqrt(width * height / decoding.least_pixels), min(width, height) / decoding.least_side)
    if max_reduction >= 2:
        image.draft(None, (math.ceil(width / max_reduction), math.ceil(height / max_reduction)))  # only JPEG obeys
    if image.size == (width, height):
        values = _direct_jpeg(image, data)
        if values is not None:
            return Stored(values, ".jpg")

    image.load()
    suffix = _SUFFIXES.get(image.format or "", f".{image.format}".lower())
    if image.mode.startswith("I"):  # Pillow's conversion to another mode would clip these integers
        dtype = np.int32 if image.mode == "I" and suffix not in (".png", ".ppm") else np.uint16
        return Stored(np.asarray(image).astype(dtype)[..., None], suffix)
    mode = _READ_MODES.get(image.mode, "RGB")
    converted = image if image.mode == mode else image.convert(mode)
    values = np.atleast_3d(np.array(converted))
    zoom = round(width / image.width)
    unreduced_size = (height, width) if suffix == ".jpg" else None
    return Stored(values, suffix, ends_in_alpha=mode.endswith("A"), zoom=zoom, unreduced_size=unreduced_size)


@functools.cache
def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _direct_jpeg(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Decode an RGB JPEG with imagecodecs, or return None to leave the file to Pillow.

    The pixels are the same as Pillow's, but skip its intermediate buffer of four bytes a pixel.
    """
    if image.format != "JPEG" or image.mode != "RGB" or not _has_imagecodecs():
        return None
    assert image.fp  # its position is the end of the header
    # imagecodecs would fill in the missing part of a truncated file, which Pillow refuses.
    if not data.endswith(_JPEG_END, image.fp.tell()) or "progressive" in image.info:
        return None
    import imagecodecs

    try:
        return imagecodecs.jpeg8_decode(data, out=np.empty((image.height, image.width, 3), np.uint8))
    except (imagecodecs.Jpeg8Error, ValueError):
        return None


@functools.cache
def _has_imagecodecs() -> bool:
    """`make gpu-check` runs in environments that lack this dependency."""
    try:
        import imagecodecs
    except ImportError:
        return False
    return imagecodecs.JPEG8.available


def _exif_orientation(image: Image.Image) -> int:
    """`ImageOps.exif_transpose` is not used, because it rewrites all EXIF data and so fails on any odd tag."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not make the pixels invalid
        return 1


class _LimitState:
    """Counts the threads inside `limits_lifted`, and holds the limits that the last of them restores."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.saved = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK

    def renew_lock(self) -> None:
        self.lock = threading.Lock()


_limits = _LimitState()
os.register_at_fork(after_in_child=_limits.renew_lock)  # another thread may have held the lock during the fork


@contextmanager
def limits_lifted() -> Iterator[None]:
    """Lift Pillow's size limits. They are global, so they are restored as soon as none of our images is open."""
    with _limits.lock:
        if not _limits.users:
            _limits.saved = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        _limits.users += 1
        Image.MAX_IMAGE_PIXELS = None  # `Decoding.max_pixels` takes its place
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a valid colour profile can be large
    try:
        yield
    finally:
        with _limits.lock:
            _limits.users -= 1
            if not _limits.users:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = _limits.saved
