"""The two ways in which a patch learns its place: a resized table, or axial RoPE."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.models.resize import resize

Grid = tuple[int, int]


def resize_table(table: Tensor, grid: Grid, spec: BackboneSpec) -> Tensor:
    """The [1 + side², D] position table, resized bicubically to [1 + rows · columns, D]."""
    side = math.isqrt(len(table) - 1)
    if grid == (side, side):
        return table
    patches = resize(table[1:].unflatten(0, (side, side)), grid, "bicubic", spec.table_antialias, spec.table_offset)
    return torch.cat([table[:1], patches.flatten(0, 1).to(table.dtype)])


def rope_angles(grid: Grid, spec: BackboneSpec, device: torch.device, moves: Tensor | None = None) -> Tensor:
    """[tokens, head width / 2] in float32. CLS and registers get the angle 0, so they need no special case.

    With `moves` [blocks, (shift, factor), (y, x)], there is such a table for each block.
    """
    quarter = spec.dim // spec.heads // 4
    periods = spec.rope_base ** (torch.arange(quarter, device=device) / quarter)
    axes = [2 * (torch.arange(cells, device=device) + 0.5) / cells - 1 for cells in grid]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, 1)  # [patches, (y, x)]
    if moves is not None:
        coordinates = (coordinates + moves[:, :1]) * moves[:, 1:]
    angles = (2 * math.pi * coordinates[..., None] / periods).flatten(-2)
    return F.pad(angles, (0, 0, spec.prefix_tokens, 0))
