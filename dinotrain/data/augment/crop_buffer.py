"""Resizes regions of images straight into their rows of a batch, so that no crop is transposed, stacked or copied."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dinotrain.data.augment.crops import as_float
from dinotrain.utils.torch_internals import resize_into, shared_storage


class CropBuffer:
    """A batch of crops whose rows can be filled in any order.

    Once every row is filled, `pixels` is bit for bit what `resize_crop` and `stack_crops` would give.
    """

    def __init__(self, rows: int, size: int, channels: int) -> None:
        self._shape = rows, size, size, channels
        self._rows: tuple[Tensor, ...] = ()
        self.pixels = torch.empty(0, channels, size, size, dtype=torch.uint8)

    def fill(self, row: int, region: np.ndarray) -> Tensor:
        """Resize `region` into a row, and return the crop as [1, C, size, size] in the region's type.

        `region` is [H, W, C], and must not have negative strides.
        """
        # Views are taken in NumPy, where they cost far less than in PyTorch.
        source = torch.from_numpy(region.transpose(2, 0, 1)[None])
        size = self._shape[1:3]
        if not self._rows or (source.is_floating_point() and not self.pixels.is_floating_point()):
            self._allocate(source.dtype)
        if source.dtype == self.pixels.dtype:
            return resize_into(source, size, False, out=self._rows[row])
        crop = resize_into(source, size, False, out=torch.empty_like(self._rows[row], dtype=source.dtype))
        self._rows[row].copy_(as_float(crop))
        return crop

    def _allocate(self, dtype: torch.dtype) -> None:
        """Allocate the batch. It is allocated again, as floats, when the first float image follows 8-bit ones."""
        pixels = _empty(self._shape, dtype).permute(0, 3, 1, 2)
        if self._rows:
            pixels.copy_(as_float(self.pixels))
        self.pixels = pixels
        self._rows = pixels.split(1)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if get_worker_info() is None:
        return torch.empty(shape, dtype=dtype)
    # A worker's queue would otherwise copy the batch into shared memory.
    storage = shared_storage(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)
