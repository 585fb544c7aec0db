"""The Triton kernels of `float8.py`. One pass finds the largest values along both axes, and a second one casts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels import float8
from dinotrain.kernels.sums_triton import sum_partials

_LARGEST = tl.constexpr(float8.LARGEST)
_TINY = tl.constexpr(float8.TINY)
_SEARCH_ROWS = 16  # of a tile of `_find_largest`
_SEARCH_COLUMNS = 256
_SEARCH_STEPS = 8  # the tiles that one program loops over
_CAST_ROWS = 64  # of a tile of `_cast`
_CAST_COLUMNS = 64


def scale(
    x: Tensor,
    columns: Tensor,
    column_scales: Tensor,
    rows: Tensor | None = None,
    row_scales: Tensor | None = None,
    total: Tensor | None = None,
) -> list[Tensor]:
    """Fill and return the outputs that `float8._allocate` has made for `x`."""
    x = x.contiguous()
    height, width = x.shape
    # The largest magnitude of each column, then of each row. Non-negative floats sort as their bits do, so an atomic
    # maximum of integers finds them.
    largest = torch.zeros(width + height, dtype=torch.int32, device=x.device)
    grid = triton.cdiv(height, _SEARCH_ROWS * _SEARCH_STEPS), triton.cdiv(width, _SEARCH_COLUMNS)
    partials = None if total is None else x.new_empty(grid[0], width, dtype=torch.float32)
    _find_largest[grid](x, largest, partials, height, width, _SEARCH_ROWS, _SEARCH_COLUMNS, _SEARCH_STEPS, num_warps=8)
    padded = columns.shape[1]
    _cast[triton.cdiv(padded, _CAST_ROWS), triton.cdiv(width, _CAST_COLUMNS)](
        x, largest, columns, column_scales, rows, row_scales, height, padded, width, _CAST_ROWS, _CAST_COLUMNS
    )
    if rows is None or row_scales is None or partials is None:
        return [columns, column_scales]
    return [columns, column_scales, rows, row_scales, sum_partials(partials, x.dtype)]


@triton.jit
def _find_largest(
    source: tl.tensor,
    largest: tl.tensor,
    partials: tl.tensor,
    height: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    top = tl.zeros((ROWS, COLUMNS), tl.int32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)
        exists = (row[:, None] < height) & (column[None, :] < WIDTH)
        x = tl.load(source + row[:, None] * WIDTH + column[None, :], exists, 0.0).to(tl.float32)
        magnitude = tl.abs(x).to(tl.int32, bitcast=True)
        top = tl.maximum(top, magnitude)
        if partials is not None:
            total += x
            tl.atomic_max(largest + WIDTH + row, tl.max(magnitude, 1), row < height, sem="relaxed")
    tl.atomic_max(largest + column, tl.max(top, 0), column < WIDTH, sem="relaxed")
    if partials is not None:
        tl.store(partials + program * WIDTH + column, tl.sum(total, 0), column < WIDTH)


@triton.jit
def _power_of_two(largest: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Return the largest power of two that keeps the values within float8's range."""
    top = tl.maximum(tl.load(largest, exists, 0).to(tl.float32, bitcast=True), _TINY)
    ratio = tl.div_rn(tl.full(top.shape, _LARGEST, tl.float32), top)
    return (ratio.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)  # keeps only the exponent


@triton.jit
def _cast(
    source: tl.tensor,
    largest: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    height: int,
    padded: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = row[:, None] * WIDTH + column[None, :]
    exists = (row[:, None] < height) & (column[None, :] < WIDTH)
    x = tl.load(source + offsets, exists, 0.0).to(tl.float32)
    column_scale = _power_of_two(largest + column, column < WIDTH)
    tl.store(
        columns + column[None, :] * padded + row[:, None],
        (x * column_scale[None, :]).to(tl.float8e4nv),
        (row[:, None] < padded) & (column[None, :] < WIDTH),
    )
    tl.store(column_scales + column, 1 / column_scale, (column < WIDTH) & (tl.program_id(0) == 0))
    if rows is not None:
        row_scale = _power_of_two(largest + WIDTH + row, row < height)
        tl.store(rows + offsets, (x * row_scale[:, None]).to(tl.float8e4nv), exists)
        tl.store(row_scales + row, 1 / row_scale, (row < height) & (tl.program_id(1) == 0))
