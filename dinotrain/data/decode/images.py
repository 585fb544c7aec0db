"""Chooses the reader for an image file. The choice depends on the file's content, never on its suffix."""

import gzip
import io

import numpy as np
from PIL import UnidentifiedImageError

from dinotrain.data.decode.arrays import read_npy
from dinotrain.data.decode.pillow import read_with_pillow
from dinotrain.data.decode.pixels import Decoding, Stored, fitted
from dinotrain.data.decode.tiff import read_tiff
from dinotrain.errors import UnreadableImage

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_MAX_UNZIPPED_BYTES = 64 << 20
_TRANSPOSED = (5, 6, 7, 8)  # the EXIF orientations that swap rows and columns


def decode(data: bytes, decoding: Decoding) -> np.ndarray:
    """Return upright pixels [H, W, channels]: uint8, or float32 if the file holds more than 8 bits."""
    return fitted(read_stored(data, decoding), decoding)


def read_stored(data: bytes, decoding: Decoding) -> Stored:
    """Return the upright image with the file's own type and channels. A damaged file raises `UnreadableImage`."""
    try:
        image, orientation = _read_by_signature(data, decoding)
    except (UnreadableImage, ImportError, MemoryError):  # the last two are not the image's fault
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImage("not an image" if data else "the file is empty") from error
    except Exception as error:  # on a damaged file, the readers raise almost any type
        if "out of memory" in str(error):  # Pillow's decoders report this as an OSError
            raise MemoryError from error
        raise UnreadableImage(str(error) or type(error).__name__) from error
    if orientation == 1:
        return image
    if image.unreduced_size and orientation in _TRANSPOSED:
        height, width = image.unreduced_size
        image = image._replace(unreduced_size=(width, height))
    return image._replace(values=_turn_upright(image.values, orientation))


def _read_by_signature(data: bytes, decoding: Decoding) -> tuple[Stored, int]:
    """Return the image and its EXIF orientation."""
    if data.startswith(_GZIP_SIGNATURE):  # some of ImageNet-22k's JPEGs are gzipped
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MAX_UNZIPPED_BYTES + 1)
        if len(data) > _MAX_UNZIPPED_BYTES:
            raise UnreadableImage(f"it is compressed with gzip, and unpacks to over {_MAX_UNZIPPED_BYTES >> 20} MiB")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(data, decoding.max_pixels, decoding.channels), 1
    if data.startswith(_TIFF_SIGNATURES):
        result = read_tiff(data, decoding.max_pixels, decoding.channels, decoding.is_target)
        if result is not None:
            return result
    return read_with_pillow(data, decoding)


def _turn_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation, which is a number from 1 to 8."""
    if orientation in _TRANSPOSED:
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values


def turn_as_stored(upright: np.ndarray, orientation: int) -> np.ndarray:
    """The inverse of `_turn_upright`. Every orientation is its own inverse, except for the two quarter turns."""
    return _turn_upright(upright, {6: 8, 8: 6}.get(orientation, orientation))
