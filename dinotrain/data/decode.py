"""From an image file to pixels."""

from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
# A file is opened by its content, whatever its suffix; other formats' readers, some of which start programs, stay out.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(Exception):
    pass


def decode(path: Path, channels: int) -> Tensor:
    """uint8 [channels, H, W], upright."""
    try:
        # Given a path, Pillow maps a plain TIFF into memory and garbles it if it is stored on its side.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            image.load()
            turn = _upright_turn(image)
            return to_pixels(image if turn is None else image.transpose(turn), channels)
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: not an image") from error
    except Exception as error:  # on a damaged file, Pillow's readers raise almost any type
        raise UnreadableImage(f"{path}: {error}") from error


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Not `ImageOps.exif_transpose`, which rewrites all EXIF and so fails on an odd tag that nobody needs."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are sound, whatever is wrong with the metadata
        return None


def to_pixels(image: Image.Image, channels: int) -> Tensor:
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no known range")
    elif image.mode == "P":
        image = image.convert("RGBA")
    mode = "RGB" if channels == 3 else "L"
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
