"""Applies a window to a DICOM frame or NIfTI slice, and resamples it to square pixels."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from dinotrain.config.schema.data import SourceConfig
from dinotrain.errors import UserError

_NEARLY_SQUARE = 1.02


def apply_window(values: np.ndarray, window: Sequence[float] | None, function: str = "LINEAR") -> np.ndarray:
    """Map `values` to grey levels from 0 to 1.

    `window` is a centre and a width, as in DICOM's part 3, C.11.2.1. If it is None, the image's range is used.
    """
    may_be_infinite = values.dtype.kind not in "iub"
    values = values.astype(np.float64)  # a copy, which the rest changes in place
    if may_be_infinite:
        values[~np.isfinite(values)] = 0
    if window is None:
        lowest = values.min()
        highest = values.max()
        values -= lowest
        values /= (highest - lowest) or 1
        return values
    centre, width = window
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT":
        centre = centre - 0.5
        width = width - 1
    values -= centre
    values /= width or 1e-9
    values += 0.5
    return values.clip(0, 1, out=values)


def check_window(settings: SourceConfig) -> None:
    if settings.scans.window and settings.scans.window[1] <= 0:
        raise UserError("data.scans.window is [centre,width], and the width must be above 0")


def square_shape(shape: tuple[int, int], spacing: Sequence[float]) -> tuple[int, int]:
    """Return the height and width that give both axes the finer spacing. `spacing` is vertical, then horizontal."""
    if not all(0 < step < math.inf for step in spacing):
        return shape
    finest = min(spacing)
    if max(spacing) <= _NEARLY_SQUARE * finest:
        return shape
    return round(shape[0] * spacing[0] / finest), round(shape[1] * spacing[1] / finest)


def resize_array(pixels: np.ndarray, shape: tuple[int, int], resampling: Image.Resampling) -> np.ndarray:
    """Resize [H, W] or [H, W, C] to the height and width `shape`. The type stays the same."""
    if pixels.shape[:2] == shape:
        return pixels
    if pixels.ndim == 3:
        channels = [resize_array(channel, shape, resampling) for channel in np.moveaxis(pixels, 2, 0)]
        return np.stack(channels, axis=2)
    floats = np.asarray(Image.fromarray(pixels.astype(np.float32)).resize(shape[::-1], resampling))
    if pixels.dtype.kind in "iu":
        limits = np.iinfo(pixels.dtype)
        floats = floats.astype(np.float64).round().clip(limits.min, limits.max)
    return floats.astype(pixels.dtype)
