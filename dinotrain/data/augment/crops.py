"""The geometry of views, on uint8 or float32 pixels."""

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
    """[H, W, C] to [C, H, W], still with its channels last in memory."""
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"]).reshape(-1)).view(pixels.shape).permute(2, 0, 1)


def stack_crops(crops: Sequence[Tensor]) -> Tensor:
    """uint8 if all are, and else float32. Channels stay last in memory, so that it is a plain copy."""
    if any(crop.is_floating_point() for crop in crops):
        crops = [as_float(crop) for crop in crops]
    return torch.stack([crop.permute(1, 2, 0) for crop in crops]).permute(0, 3, 1, 2)


def as_float(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels / 255


def random_region(image: Tensor, area: Sequence[float], rng: np.random.Generator) -> Tensor:
    """A view of `image` [C, H, W] through a `random_window`."""
    rows, columns = random_window(image.shape[1], image.shape[2], area, rng)
    return image[:, rows, columns]


def random_window(
    height: int, width: int, area: Sequence[float], rng: np.random.Generator, aspects: Sequence[float] | None = None
) -> Window:
    """It has a uniform share of the image's area and a log-uniform aspect."""
    middle, reach = (
        (math.sqrt(aspects[0] * aspects[1]), math.sqrt(aspects[1] / aspects[0])) if aspects else (1, MAX_ASPECT)
    )
    for _ in range(_ATTEMPTS):
        pixels = height * width * (area[0] + (area[1] - area[0]) * rng.random())
        aspect = middle * reach ** (2 * rng.random() - 1)
        rows, columns = round(math.sqrt(pixels / aspect)), round(math.sqrt(pixels * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(rng.random() * (height - rows + 1)), int(rng.random() * (width - columns + 1))
            return slice(top, top + rows), slice(left, left + columns)
    rows, columns = max(round(width * reach / middle), 1), max(round(height * reach * middle), 1)
    return _centre(height, width, min(height, rows), min(width, columns))


def resize(image: Tensor, size: int) -> Tensor:
    return F.interpolate(image[None], (size, size), mode="bicubic", antialias=True)[0]


def centre_view(image: Tensor, size: int, share: float, rounds_down: bool = False) -> Tensor:
    """The test view: a central square of `share` of the shorter side."""
    exact = min(image.shape[1:]) * share
    side = max(int(exact) if rounds_down else round(exact), 1)
    rows, columns = _centre(image.shape[1], image.shape[2], side, side)
    return resize(image[:, rows, columns], size)


def _centre(height: int, width: int, rows: int, columns: int) -> Window:
    top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)
