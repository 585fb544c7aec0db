"""Converts an image from the values that its file stores to the channels and scale that a network takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.data import MAX_PIXELS
from dinotrain.errors import UnreadableImage

LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Decoding:
    """What the caller needs from a decoded image."""

    channels: int = 3
    max_pixels: int = MAX_PIXELS
    # A JPEG is decoded at a half, a quarter or an eighth of its size if that still leaves this area and shorter side.
    least_pixels: float = math.inf
    least_side: int = 1
    unit_range: bool = False  # refuse floats outside 0 to 1
    needs_large_values: bool = False  # refuse integers that would be scaled to 0 to 1
    is_target: bool = False  # the image maps classes or depths, so gaps are not filled and a palette is not applied


class Stored(NamedTuple):
    """A decoded image that still has its file's type and channels."""

    values: np.ndarray  # [H, W, C]
    suffix: str  # the usual suffix of the file's real format
    ends_in_alpha: bool = False
    zoom: int = 1  # if the image was decoded at a reduced size, the factor by which each side shrank
    starts_with_rgb: bool = False  # if so, a network for RGB may drop the further bands
    unreduced_size: tuple[int, int] | None = None  # the height and width, if it may have been decoded at a reduced size

    @property
    def own_size(self) -> tuple[int, int]:
        """The height and width that the file has."""
        return self.unreduced_size or (self.values.shape[0], self.values.shape[1])

    @property
    def channels(self) -> int:
        """The number of channels without alpha."""
        return self.values.shape[2] - self.ends_in_alpha


def fitted(stored: Stored, decoding: Decoding) -> np.ndarray:
    """Convert an image to the network's channels, and refuse values on a scale that the network was not made for."""
    dtype = stored.values.dtype
    if decoding.needs_large_values and _is_small_integer(dtype):
        raise UnreadableImage(
            f"its {dtype} values count from 0 to 1, and the model was trained on larger ones; "
            "store it as float32 in the model's units"
        )
    pixels = to_channels(stored, decoding.channels)
    if decoding.unit_range and pixels.dtype != np.uint8 and (pixels.min() < -1e-3 or pixels.max() > 1 + 1e-3):
        raise UnreadableImage(
            f"its values run from {pixels.min():.4g} to {pixels.max():.4g}, not within 0 to 1; "
            "`dinotrain stats` gives the settings for such images"
        )
    return pixels


def to_channels(stored: Stored, channels: int) -> np.ndarray:
    """Return [H, W, channels]. uint8 stays as it is, and any other type becomes float32."""
    values = stored.values
    if values.shape[2] != channels:
        values = values[..., : stored.channels]  # drop alpha
    if stored.starts_with_rgb and channels in (1, 3):
        values = values[..., :3]
    if values.dtype != np.uint8:
        values = _as_float(values)
    found = values.shape[2]
    if found == channels:
        return values
    if found == 1 and channels == 3:
        return np.stack([values[..., 0]] * 3, axis=2)  # several times as fast as `repeat`
    if found == 3 and channels == 1:
        grey = values @ np.array(LUMA, dtype=np.float32)[:, None]
        if values.dtype == np.uint8:
            return grey.round().astype(np.uint8)
        return grey.clip(values.min(), values.max())
    raise UnreadableImage(f"it has {found} channels, and model.channels={channels}")


def interleaved(pixels: np.ndarray) -> np.ndarray:
    """Make `pixels` contiguous.

    If the channels lie apart in memory, NumPy's copy is slow, because its innermost loop runs over the few channels.
    """
    if pixels.flags.c_contiguous or pixels.ndim != 3 or not 1 < pixels.shape[2] <= 4:
        return np.ascontiguousarray(pixels)
    copy = np.empty(pixels.shape, pixels.dtype)
    for channel in range(pixels.shape[2]):
        copy[..., channel] = pixels[..., channel]
    return copy


def _is_small_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2


def _as_float(values: np.ndarray) -> np.ndarray:
    """Integers of up to 16 bits are divided by their type's largest value. Other numbers keep their scale."""
    floats = values.astype(np.float32)
    if _is_small_integer(values.dtype):
        floats /= np.iinfo(values.dtype).max
        return floats
    return filled(floats)


def filled(values: np.ndarray) -> np.ndarray:
    """Replace NaN and infinities by the mean of the channel's finite values."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return values
    if not is_finite.any((0, 1)).all():
        raise UnreadableImage("one of its channels holds no value")
    means = values.mean((0, 1), where=is_finite, dtype=np.float64).astype(values.dtype)
    return np.where(is_finite, values, means)
