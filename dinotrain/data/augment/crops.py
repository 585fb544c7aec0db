"""Cuts and resizes random crops and centre crops. Pixels are uint8 or float32."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ASPECT = 4 / 3
_ATTEMPTS = 10

Window = tuple[slice, slice]  # rows and columns


def as_tensor(pixels: np.ndarray) -> Tensor:
    """Turn an array [H, W, C] into a tensor [C, H, W] whose channels are still last in memory."""
    contiguous = np.require(pixels, requirements=["C", "W"])
    # Flattening first also normalises the strides of axes of length 1, which may be negative.
    return torch.from_numpy(contiguous.reshape(-1)).view(pixels.shape).permute(2, 0, 1)


def stack_crops(crops: Sequence[Tensor]) -> Tensor:
    """Stack crops as uint8, or as float32 if any is float. Channels stay last in memory, so this is a plain copy."""
    if any(crop.is_floating_point() for crop in crops):
        crops = [as_float(crop) for crop in crops]
    return torch.stack([crop.permute(1, 2, 0) for crop in crops]).permute(0, 3, 1, 2)


def as_float(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels / 255


def random_region(image: Tensor, area: Sequence[float], rng: np.random.Generator) -> Tensor:
    """Return the part of `image` [C, H, W] inside a `random_window`, without copying it."""
    rows, columns = random_window(image.shape[1], image.shape[2], area, rng)
    return image[:, rows, columns]


def random_window(
    height: int, width: int, area: Sequence[float], rng: np.random.Generator, aspects: Sequence[float] | None = None
) -> Window:
    """Draw a crop whose share of the image is uniform within `area`, and whose aspect is log-uniform in `aspects`."""
    # The aspect ratio lies within a factor of `aspect_range` of `mid_aspect`.
    mid_aspect = 1.0
    aspect_range = MAX_ASPECT
    if aspects:
        mid_aspect = math.sqrt(aspects[0] * aspects[1])
        aspect_range = math.sqrt(aspects[1] / aspects[0])
    for _ in range(_ATTEMPTS):
        pixels = height * width * (area[0] + (area[1] - area[0]) * rng.random())
        aspect = mid_aspect * aspect_range ** (2 * rng.random() - 1)
        rows = round(math.sqrt(pixels / aspect))
        columns = round(math.sqrt(pixels * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(rng.random() * (height - rows + 1))
            left = int(rng.random() * (width - columns + 1))
            return slice(top, top + rows), slice(left, left + columns)
    # No attempt fitted, so take the largest central window with an allowed aspect ratio.
    max_rows = max(round(width * aspect_range / mid_aspect), 1)
    max_columns = max(round(height * aspect_range * mid_aspect), 1)
    return _centre(height, width, min(height, max_rows), min(width, max_columns))


def resize_crop(image: Tensor, size: int) -> Tensor:
    return F.interpolate(image[None], (size, size), mode="bicubic", antialias=True)[0]


def centre_view(image: Tensor, size: int, share: float, rounds_down: bool = False) -> Tensor:
    """Return the view for evaluation: a central square of `share` of the shorter side, resized to `size`."""
    exact = min(image.shape[1:]) * share
    side = max(int(exact) if rounds_down else round(exact), 1)
    rows, columns = _centre(image.shape[1], image.shape[2], side, side)
    return resize_crop(image[:, rows, columns], size)


def _centre(height: int, width: int, rows: int, columns: int) -> Window:
    top = (height - rows) // 2
    left = (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)
