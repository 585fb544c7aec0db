"""The Triton kernels of `float8.py`, which cast matrices that are already in memory."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels import tiles_triton as tiles
from dinotrain.kernels.scaled import Scaled, empty_scaled, empty_transposed
from dinotrain.kernels.tiles_triton import emit, magnitude_bits, scale_for, tile_indices

_COLUMNS = 64  # of a tile


def cast_gradient(grad: Tensor, out: list[Tensor]) -> list[Tensor]:
    return tiles.write_float8(partial(_launch, grad, None), out)


def transpose(all_values: list[Tensor], all_scales: list[Tensor]) -> list[Tensor]:
    """Return the values and then the scales of each matrix's transpose."""
    widths = [values.shape[1] for values in all_values]
    all_largest = torch.zeros(sum(widths), dtype=torch.int32, device=all_values[0].device).split(widths)
    outputs: list[Tensor] = []
    for values, scales, largest in zip(all_values, all_scales, all_largest, strict=True):
        out = empty_transposed(values, *values.shape)
        tiles.write_transposed(partial(_launch, values, scales.contiguous()), len(values), out, largest)
        outputs += out
    return outputs


def cast_weight(weight: Tensor) -> Scaled:
    """Compute `scale_rows(weight.bfloat16())` in one launch."""
    rows, width = weight.shape
    values, scales = empty_scaled(weight, rows, width)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 512, 1), 16)
    _cast_weight[(rows,)](weight.contiguous(), values, scales, width, padded, num_warps=warps)
    return values, scales


def _launch(source: Tensor, row_scales: Tensor | None, target: tiles.Target) -> None:
    grid = tiles.grid(target.height, target.width, _COLUMNS)
    _cast[grid](source.contiguous(), row_scales, target, _COLUMNS, num_warps=tiles.WARPS)


@triton.jit
def _cast(source: tl.tensor, row_scales: tl.tensor, target: tl.tuple, COLUMNS: tl.constexpr) -> None:
    row, column = tile_indices(COLUMNS)
    has_row = row < target.height
    has_column = column < target.width
    offsets = row[:, None] * target.width + column[None, :]
    tile = tl.load(source + offsets, has_row[:, None] & has_column[None, :], 0.0).to(tl.float32)
    if row_scales is not None:
        tile *= tl.load(row_scales + row, has_row, 0.0)[:, None]
    emit(target, tile, row, column, has_column)


@triton.jit
def _cast_weight(
    weight: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)
    x = tl.load(weight + row * WIDTH + column, column < WIDTH, 0.0).to(tl.bfloat16).to(tl.float32)
    scale = scale_for(tl.max(magnitude_bits(x), 0))
    tl.store(values + row * WIDTH + column, (x * scale).to(tl.float8e4nv), column < WIDTH)
    tl.store(scales + row, 1 / scale)
