"""Position embeddings: a learned table that is resized to the grid of patches, or axial rotary ones (RoPE)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.models.resize import resize

Grid = tuple[int, int]  # the rows and columns of an image's patches
RopeTables = list[Tensor]  # for each crop size, float32 [tokens in a crop, (cos, sin), head width / 2]


def resize_table(table: Tensor, grid: Grid, spec: BackboneSpec) -> Tensor:
    """Resize the [1 + side², dim] position table bicubically to [1 + rows · columns, dim]. Row 0 is the CLS token's."""
    side = math.isqrt(len(table) - 1)
    if grid == (side, side):
        return table
    patches = resize(table[1:].unflatten(0, (side, side)), grid, "bicubic", spec.table_antialias, spec.table_offset)
    return torch.cat([table[:1], patches.flatten(0, 1).to(table.dtype)])


def rope_angles(grid: Grid, spec: BackboneSpec, device: torch.device, moves: Tensor | None = None) -> Tensor:
    """Return the rotation angles of one crop's tokens, as float32 [tokens, head width / 2].

    The CLS token and the registers get the angle 0, so they need no special case. `moves` [blocks, (shift, factor),
    (y, x)] augments the coordinates, and the result then has a leading axis of blocks.
    """
    quarter = spec.dim // spec.heads // 4
    periods = spec.rope_base ** (torch.arange(quarter, device=device) / quarter)
    axes = [2 * (torch.arange(cells, device=device) + 0.5) / cells - 1 for cells in grid]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, 1)  # [patches, (y, x)]
    if moves is not None:
        coordinates = (coordinates + moves[:, :1]) * moves[:, 1:]
    angles = (2 * math.pi * coordinates[..., None] / periods).flatten(-2)
    return F.pad(angles, (0, 0, spec.prefix_tokens, 0))


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate channel m of each head of `x` [tokens, heads, width] with channel m + width / 2.

    `cos` and `sin` are [tokens, width / 2]. The rotation is computed in their float32.
    """
    cos = cos[:, None]
    sin = sin[:, None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
