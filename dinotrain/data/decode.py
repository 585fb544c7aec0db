"""From an image file to pixels."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
# A file is opened by its content, whatever its suffix; other formats' readers, some of which start programs, stay out.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")


class UnreadableImage(Exception):
    pass


def decode(path: Path, channels: int) -> Tensor:
    """uint8 [channels, H, W], upright."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return to_pixels(image, channels)
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: not an image") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{path}: {error}") from error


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
