"""Scales an image down for `shorter_side=`, and encodes it again."""

import io
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.data.decode.pixels import Stored, filled

_LOSSY_SUFFIXES = (".jpg", ".webp", ".avif")


def shrink_image(image: Stored, shorter_side: int, quality: int) -> tuple[str, bytes]:
    """Returns the new file's suffix and bytes. Only an image that was stored with loss becomes a JPEG."""
    image = image._replace(values=_scale_down(image.values, shorter_side))
    if image.values.dtype != np.uint8 or image.channels not in (1, 3):
        return ".tif", _encode_tiff(image)
    if image.suffix in _LOSSY_SUFFIXES and not image.ends_in_alpha:
        return ".jpg", _encode_with_pillow(image.values, format="JPEG", quality=quality)
    return ".png", _encode_with_pillow(image.values, format="PNG")


def _scale_down(values: np.ndarray, shorter_side: int) -> np.ndarray:
    """Resizes [H, W, C] values channel by channel, and keeps their dtype unless they are floats."""
    height, width = values.shape[:2]
    new_height = round(height * shorter_side / min(height, width))
    new_width = round(width * shorter_side / min(height, width))
    is_8_bit = values.dtype == np.uint8
    planes = np.moveaxis(values if is_8_bit else filled(values.astype(np.float32)), 2, 0)
    resized = [Image.fromarray(plane).resize((new_width, new_height), Image.Resampling.BICUBIC) for plane in planes]
    scaled = np.stack([np.asarray(plane) for plane in resized], axis=2)
    if is_8_bit:
        return scaled
    scaled = scaled.clip(planes.min((1, 2)), planes.max((1, 2)))  # bicubic interpolation overshoots
    return scaled if values.dtype.kind == "f" else scaled.round().astype(values.dtype)


def _encode_with_pillow(values: np.ndarray, **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(values[..., 0] if values.shape[2] == 1 else values).save(file, **options)
    return file.getvalue()


def _encode_tiff(image: Stored) -> bytes:
    import tifffile

    values = image.values
    bands = values.shape[2]
    is_rgb = image.starts_with_rgb or (image.ends_in_alpha and image.channels == 3)
    options: dict[str, Any] = {}
    if bands > 1:
        options["planarconfig"] = "contig"
    extra_bands = bands - (3 if is_rgb else 1)
    if extra_bands:
        options["extrasamples"] = ["unassalpha" if image.ends_in_alpha else "unspecified"] * extra_bands
    if bands == 1:
        values = values[..., 0]
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="rgb" if is_rgb else "minisblack", compression="zlib", **options)
    return file.getvalue()
