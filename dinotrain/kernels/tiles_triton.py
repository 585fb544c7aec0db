"""How the kernels of the backward pass write a gradient [tokens, width]: in bf16, or straight in float8.

A kernel computes one tile in float32 and hands it to `emit`, which writes whatever its `Target` asks for. Float8 needs
the largest value of each row and column in advance. So the kernel runs twice, first to find those and then to cast.
Computing a tile twice moves fewer bytes than storing it in bf16 and reading it twice.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels import scaled
from dinotrain.kernels.scaled import CastGradient, Scaled
from dinotrain.kernels.sums_triton import sum_partials

ROWS = tl.constexpr(128)  # of a tile; a multiple of `ALIGNMENT`, so that the tiles also cover a transpose's padding
WARPS = 8


def _bits(value: float) -> tl.constexpr:
    return tl.constexpr(int(np.float32(value).view(np.int32)))


_ONE_BITS = _bits(1)
_LARGEST_BITS = _bits(scaled.LARGEST)
_TINY_BITS = _bits(scaled.TINY)
_INFINITY_BITS = _bits(np.inf)


class Target(NamedTuple):
    """What one launch writes. The parts that are None are compiled away."""

    height: int
    width: int
    padded_height: int = 0  # the length of a row of `column_values`
    sums_width: int = 0  # the length of a row of `partials`
    plain: Tensor | None = None  # the tile as it is
    partials: Tensor | None = None  # the sums of the tile's columns, with a row for each row of tiles
    # The largest magnitudes. Non-negative floats sort as their bits do, so an atomic maximum of integers finds them.
    # A launch finds them if it has no `column_values`, and otherwise reads them.
    row_largest: Tensor | None = None
    column_largest: Tensor | None = None
    row_values: Tensor | None = None
    row_scales: Tensor | None = None
    column_values: Tensor | None = None
    column_scales: Tensor | None = None


Launch = Callable[[Target], None]


def grid(height: int, width: int, tile_columns: int) -> tuple[int, int]:
    """The columns come first, so that programs which run at the same time read neighbouring memory."""
    return triton.cdiv(width, tile_columns), triton.cdiv(height, ROWS.value)


def write_plain(launch: Launch, like: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the gradient in the type of `like`, and its sum over the tokens."""
    values = like.new_empty(height, width)
    partials = _empty_partials(like, height, width)
    launch(Target(height, width, sums_width=width, plain=values, partials=partials))
    return values, sum_partials(partials, like.new_empty(width))


def write_float8(launch: Launch, outputs: list[Tensor]) -> list[Tensor]:
    """Fill and return the tensors of a `CastGradient`."""
    out = CastGradient(*outputs)
    height, width = out.row_values.shape
    columns, padded_height = out.column_values.shape
    largest = torch.zeros(columns + height, dtype=torch.int32, device=out.sums.device)
    partials = _empty_partials(out.sums, height, len(out.sums))
    target = Target(
        height, width, padded_height, len(out.sums), column_largest=largest[:columns], row_largest=largest[columns:]
    )
    launch(target._replace(partials=partials))
    launch(
        target._replace(
            row_values=out.row_values,
            row_scales=out.row_scales,
            column_values=out.column_values,
            column_scales=out.column_scales,
        )
    )
    sum_partials(partials, out.sums)
    return outputs


def write_transposed(launch: Launch, height: int, out: Scaled, largest: Tensor) -> None:
    """Fill `out` with only the transpose. `largest` holds an int32 zero for each column."""
    values, scales = out
    width, padded_height = values.shape
    target = Target(height, width, padded_height, column_largest=largest)
    launch(target)
    launch(target._replace(column_values=values, column_scales=scales))


def _empty_partials(like: Tensor, height: int, width: int) -> Tensor:
    return like.new_empty(triton.cdiv(height, ROWS.value), width, dtype=torch.float32)


@triton.jit
def tile_indices(COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's rows and columns."""
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return row, column


@triton.jit
def emit(target: tl.tuple, tile: tl.tensor, row: tl.tensor, column: tl.tensor, has_column: tl.tensor) -> None:
    """`tile` must be zero in the rows and columns that do not exist."""
    has_row = row < target.height
    offsets = row[:, None] * target.width + column[None, :]
    exists = has_row[:, None] & has_column[None, :]
    if target.plain is not None:
        tl.store(target.plain + offsets, tile, exists)
    if target.row_values is not None:
        scale = scale_for(tl.load(target.row_largest + row, has_row, 0))
        tl.store(target.row_values + offsets, (tile * scale[:, None]).to(tl.float8e4nv), exists)
        tl.store(target.row_scales + row, 1 / scale, has_row & (tl.program_id(0) == 0))
    elif target.row_largest is not None:
        tl.atomic_max(target.row_largest + row, tl.max(magnitude_bits(tile), 1), has_row, sem="relaxed")
    emit_columns(target, tile, row, column, has_column)
    emit_sums(target, tile, column, has_column)


@triton.jit
def emit_columns(target: tl.tuple, tile: tl.tensor, row: tl.tensor, column: tl.tensor, has_column: tl.tensor) -> None:
    if target.column_values is not None:
        scale = scale_for(tl.load(target.column_largest + column, has_column, 0))
        offsets = column[None, :].to(tl.int64) * target.padded_height + row[:, None]
        exists = (row < target.padded_height)[:, None] & has_column[None, :]
        tl.store(target.column_values + offsets, (tile * scale[None, :]).to(tl.float8e4nv), exists)
        tl.store(target.column_scales + column, 1 / scale, has_column & (tl.program_id(1) == 0))
    elif target.column_largest is not None:
        tl.atomic_max(target.column_largest + column, tl.max(magnitude_bits(tile), 0), has_column, sem="relaxed")


@triton.jit
def emit_sums(target: tl.tuple, tile: tl.tensor, column: tl.tensor, has_column: tl.tensor) -> None:
    if target.partials is not None:
        tl.store(target.partials + tl.program_id(1) * target.sums_width + column, tl.sum(tile, 0), has_column)


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """Return the largest power of two that keeps a magnitude, given as its bits, within float8's range.

    Dividing two floats subtracts their bits, and the exponent of that difference is exact. The scale of an infinity is
    NaN, because the cast would otherwise turn it into a finite number.
    """
    ratio = _ONE_BITS + (_LARGEST_BITS - tl.maximum(largest, _TINY_BITS))
    scale = (ratio & _INFINITY_BITS).to(tl.float32, bitcast=True)  # keeps only the exponent
    return tl.where(largest < _INFINITY_BITS, scale, float("nan"))


@triton.jit
def magnitude_bits(tile: tl.tensor) -> tl.tensor:
    return tl.abs(tile).to(tl.int32, bitcast=True)
