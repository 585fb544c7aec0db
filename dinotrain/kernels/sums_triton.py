"""Sums over tokens. Each program of a kernel writes one row of partial sums, because atomic adds round unrepeatably."""

import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512  # enough to fill a GPU, and few enough that their partial sums cost little


def plan_rows(rows: int, tile_rows: int) -> tuple[int, int]:
    """Return how many programs share the rows, and how many tiles each one loops over."""
    tiles = triton.cdiv(rows, tile_rows)
    steps = max(tiles // _PROGRAMS, 1)
    return triton.cdiv(tiles, steps), steps


def sum_partials(partials: Tensor, total: Tensor) -> Tensor:
    """Sum float32 [programs, ...] over the programs into `total`, which may have another type, and return it."""
    _sum_partials[(triton.cdiv(total.numel(), 32),)](partials, total, len(partials), total.numel(), 128, 32)
    return total


@triton.jit
def _sum_partials(
    partials: tl.tensor, out: tl.tensor, ROWS: tl.constexpr, width: int, TILE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    for first in range(0, ROWS, TILE):
        row = first + tl.arange(0, TILE)[:, None]
        total += tl.load(partials + row * width + column[None, :], (row < ROWS) & (column[None, :] < width), 0.0)
    tl.store(out + column, tl.sum(total, 0), column < width)
