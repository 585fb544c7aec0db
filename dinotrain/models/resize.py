"""Resizes feature maps by two matrix products.

On a GPU, the backward pass of `F.interpolate` adds atomically and so is not deterministic. In torch 2.11 its bicubic
kernel also has only one thread for each output position, which loops over all maps and channels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resize(maps: Tensor, size: Sequence[int], mode: str, antialias: bool = False, offset: float = 0) -> Tensor:
    """`F.interpolate` for [..., rows, columns, D], in float32.

    An `offset` makes it sample as for the scale factor (size + offset) / side, as DINO does for its position table.
    """
    rows, columns, channels = maps.shape[-3:]
    down = _resampling_matrix(rows, size[0], mode, antialias, offset, maps.device)
    across = _resampling_matrix(columns, size[1], mode, antialias, offset, maps.device)
    resized_rows = down @ maps.float().flatten(-2)
    return across @ resized_rows.unflatten(-1, (columns, channels))


def _resampling_matrix(
    side: int, cells: int, mode: str, antialias: bool, offset: float, device: torch.device
) -> Tensor:
    """Return the [cells, side] matrix that resizes one axis. Resizing is linear, so this is the resized identity."""
    identity = torch.eye(side, device=device)[None, None]
    if offset:
        return F.interpolate(identity, None, ((cells + offset) / side, 1.0), mode=mode, antialias=antialias)[0, 0]
    return F.interpolate(identity, (cells, side), mode=mode, antialias=antialias)[0, 0]
