"""From a file's bytes to pixels. A file is read by its content, whatever its suffix."""

import functools
import gzip
import io
import math
import re
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from dinotrain.config.schema.data import MAX_PIXELS
from dinotrain.data.decode.arrays import jpeg2000_depth, read_deep_jpeg2000, read_deep_png, read_deep_ppm, read_npy
from dinotrain.data.decode.pillow_limits import limits_lifted
from dinotrain.data.decode.pixels import Stored, to_channels
from dinotrain.data.decode.tiff import read_tiff
from dinotrain.data.file_types import check_pixels
from dinotrain.errors import UnreadableImage

# Pillow's other readers start programs, hand over to any reader, or only recognise a file. Those that have no
# signature come last.
_FORMATS = (
    "JPEG PNG WEBP BMP TIFF GIF PPM AVIF JPEG2000 QOI PSD SGI SUN DDS BLP ICNS ICO CUR DCX PCX MSP XBM XPM FITS DIB "
    "IM TGA"
)
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "TIFF": ".tif", "JPEG2000": ".jp2", "SUN": ".ras"}  # or the format's name
_ICON_STARTS, _PNG_SIZE = (b"\0\0\1\0", b"icns"), re.compile(rb"\x89PNG\r\n\x1a\n....IHDR(....)(....)", re.DOTALL)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_BYTE = 24
_GZIP_START, _MOST_UNZIPPED = b"\x1f\x8b\x08", 64 << 20
_JPEG_END = b"\xff\xd9"


@dataclass(frozen=True)
class Decoding:
    channels: int = 3
    max_pixels: int = MAX_PIXELS
    # A JPEG is decoded at a half, a quarter or an eighth of its size if that leaves this area and shorter side.
    least_pixels: float = math.inf
    least_side: int = 1
    unit_range: bool = False  # refuse floats outside 0 to 1
    needs_large_values: bool = False  # refuse integers that would be scaled to 0 to 1
    is_target: bool = False  # a map of classes or depths, whose gaps are not filled and whose palette is not applied


def decode(data: bytes, decoding: Decoding) -> np.ndarray:
    """[H, W, channels], upright: uint8, or float32 where the file holds more than 8 bits."""
    return fitted(read_stored(data, decoding), decoding)


def fitted(stored: Stored, decoding: Decoding) -> np.ndarray:
    if decoding.needs_large_values and stored.values.dtype.kind in "iu" and stored.values.dtype.itemsize <= 2:
        raise UnreadableImage(
            f"its {stored.values.dtype} values count from 0 to 1, and the model was trained on larger ones; "
            "store it as float32 in the model's units"
        )
    pixels = to_channels(stored, decoding.channels)
    if decoding.unit_range and pixels.dtype != np.uint8 and (pixels.min() < -1e-3 or pixels.max() > 1 + 1e-3):
        raise UnreadableImage(
            f"its values run from {pixels.min():.4g} to {pixels.max():.4g}, not within 0 to 1; "
            "`dinotrain stats` gives the settings for such images"
        )
    return pixels


def read_stored(data: bytes, decoding: Decoding) -> Stored:
    try:
        if data.startswith(_GZIP_START):  # as some of ImageNet-22k's JPEGs are
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_UNZIPPED + 1)
            if len(data) > _MOST_UNZIPPED:
                raise UnreadableImage(f"it is compressed with gzip, and unpacks to over {_MOST_UNZIPPED >> 20} MiB")
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return read_npy(data, decoding.max_pixels, decoding.channels)
        bands = None
        if data.startswith(_TIFF_STARTS):
            bands = read_tiff(data, decoding.max_pixels, decoding.channels, decoding.is_target)
        stored, orientation = bands or _read_picture(data, decoding)
    except (UnreadableImage, ImportError, MemoryError):  # the latter two are not the image's fault
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImage("not an image" if data else "the file is empty") from error
    except Exception as error:  # on a damaged file, the readers raise almost any type
        if "out of memory" in str(error):  # Pillow's decoders say so in an OSError
            raise MemoryError from error
        raise UnreadableImage(str(error) or type(error).__name__) from error
    return stored if orientation == 1 else stored._replace(values=_upright(stored.values, orientation))


def _read_picture(data: bytes, decoding: Decoding) -> tuple[Stored, int]:
    for size in _PNG_SIZE.findall(data) if data.startswith(_ICON_STARTS) else ():  # opening an icon decodes it
        check_pixels(int.from_bytes(size[1]), int.from_bytes(size[0]), 1, decoding.max_pixels)
    with limits_lifted(), Image.open(io.BytesIO(data), formats=_formats()) as image:
        check_pixels(image.height, image.width, 1, decoding.max_pixels)
        if deep := _read_deep(image, data):
            return deep, _orientation(image)
        spare = min(
            math.sqrt(image.width * image.height / decoding.least_pixels), min(image.size) / decoding.least_side
        )
        width, height = image.size
        if spare >= 2:
            image.draft(None, (math.ceil(image.width / spare), math.ceil(image.height / spare)))
        if image.size == (width, height) and (values := _direct_jpeg(image, data)) is not None:
            return Stored(values, ".jpg"), _orientation(image)
        image.load()
        suffix = _SUFFIXES.get(image.format or "", f".{image.format}".lower())
        if image.mode.startswith("I"):  # Pillow's own conversion would clip it
            kind = np.int32 if image.mode == "I" and suffix not in (".png", ".ppm") else np.uint16
            return Stored(np.asarray(image).astype(kind)[..., None], suffix), _orientation(image)
        mode = {"1": "L", "P": "RGBA", "PA": "RGBA"}.get(image.mode, image.mode)
        mode = mode if mode in ("L", "LA", "F", "RGBA") else "RGB"
        values = np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))
        return Stored(values, suffix, mode.endswith("A"), round(width / image.width)), _orientation(image)


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS.split() if name in Image.OPEN]


def _read_deep(image: ImageFile.ImageFile, data: bytes) -> Stored | None:
    """Colour of more than 8 bits, which Pillow cannot hold."""
    if image.format == "PNG" and data[_PNG_DEPTH_BYTE] == 16 and not image.mode.startswith("I"):
        return read_deep_png(data)
    if image.format == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA") and 8 < jpeg2000_depth(data) <= 16:
        return read_deep_jpeg2000(data)
    if image.format == "PPM" and image.mode == "RGB":
        *_, start, how = image.tile[0]
        if isinstance(how, tuple) and how[-1] > 255:
            return read_deep_ppm(data, start, image.height, image.width, how[-1])
    return None


def _direct_jpeg(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """The same pixels as Pillow's, without its detour through four bytes a pixel. None leaves the file to Pillow."""
    if image.format != "JPEG" or image.mode != "RGB" or not _has_imagecodecs():
        return None
    assert image.fp  # it stands at the end of the header
    # imagecodecs would fill in what is missing from these, where Pillow refuses a file that is cut short.
    if not data.endswith(_JPEG_END, image.fp.tell()) or "progressive" in image.info:
        return None
    import imagecodecs

    try:
        return imagecodecs.jpeg8_decode(data, out=np.empty((image.height, image.width, 3), np.uint8))
    except (imagecodecs.Jpeg8Error, ValueError):
        return None


@functools.cache
def _has_imagecodecs() -> bool:
    """`make gpu-check` runs in environments that lack it."""
    try:
        import imagecodecs
    except ImportError:
        return False
    return imagecodecs.JPEG8.available


def _orientation(image: Image.Image) -> int:
    """Not through `ImageOps.exif_transpose`, which rewrites all EXIF and so fails on an odd tag that nobody needs."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are sound, whatever is wrong with the metadata
        return 1


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
