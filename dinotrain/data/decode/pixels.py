"""An image's values as they are stored, and the way from there to the channels and scale that a network takes."""

from typing import NamedTuple

import numpy as np

from dinotrain.errors import UnreadableImage

LUMA = (0.299, 0.587, 0.114)


class Stored(NamedTuple):
    values: np.ndarray  # [H, W, C], upright, in the file's own type
    suffix: str  # the usual one for what the file really is
    ends_in_alpha: bool = False
    zoom: int = 1  # how many times larger the file is along each side, where it was decoded smaller
    starts_with_rgb: bool = False  # so that a network for RGB can do without its further bands

    @property
    def channels(self) -> int:
        return self.values.shape[2] - self.ends_in_alpha


def to_channels(stored: Stored, channels: int) -> np.ndarray:
    """[H, W, channels]: uint8 as it is, anything else in float32, with 16-bit values divided by their largest."""
    values = stored.values if stored.values.shape[2] == channels else stored.values[..., : stored.channels]
    if stored.starts_with_rgb and channels in (1, 3):
        values = values[..., :3]
    if values.dtype != np.uint8:
        values = _as_float(values)
    if values.shape[2] == channels:
        return values
    if (values.shape[2], channels) == (1, 3):
        return np.stack([values[..., 0]] * 3, axis=2)  # several times as fast as `repeat`
    if (values.shape[2], channels) == (3, 1):
        grey = values @ np.array(LUMA, dtype=np.float32)[:, None]
        return grey.round().astype(np.uint8) if values.dtype == np.uint8 else grey.clip(values.min(), values.max())
    raise UnreadableImage(f"it has {values.shape[2]} channels, and model.channels={channels}")


def interleaved(pixels: np.ndarray) -> np.ndarray:
    """Contiguous. NumPy's own copy of an array with its channels first would loop over the few channels innermost."""
    if pixels.flags.c_contiguous or pixels.ndim != 3 or not 1 < pixels.shape[2] <= 4:
        return np.ascontiguousarray(pixels)
    copy = np.empty(pixels.shape, pixels.dtype)
    for channel in range(pixels.shape[2]):
        copy[..., channel] = pixels[..., channel]
    return copy


def _as_float(values: np.ndarray) -> np.ndarray:
    floats = values.astype(np.float32)
    if values.dtype.kind in "iu" and values.dtype.itemsize <= 2:
        floats /= np.iinfo(values.dtype).max
        return floats
    return filled(floats)


def filled(values: np.ndarray) -> np.ndarray:
    """What is not finite becomes the mean of the rest of its channel."""
    known = np.isfinite(values)
    if known.all():
        return values
    if not known.any((0, 1)).all():
        raise UnreadableImage("one of its channels holds no value")
    return np.where(known, values, values.mean((0, 1), where=known, dtype=np.float64).astype(values.dtype))
