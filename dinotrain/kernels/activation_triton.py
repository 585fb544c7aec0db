"""The Triton kernels for the backward passes of GELU and SwiGLU.

`x` is the activation's input, and `grad` is the gradient of its output. In float8, the kernels also compute the output
again and append its transpose, which the gradient of the next layer's weight needs.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels import tiles_triton as tiles
from dinotrain.kernels.tiles_triton import emit, emit_columns, tile_indices

_COLUMNS = 32  # of a tile; with more, the registers leave room for only one program on a multiprocessor


def gelu_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `x`, and its sum over the tokens."""
    return tiles.write_plain(partial(_launch, grad, x), x, *x.shape)


def backward_in_float8(grad: Tensor, x: Tensor, out: list[Tensor]) -> list[Tensor]:
    return tiles.write_float8(partial(_launch, grad, x), out)


def _launch(grad: Tensor, x: Tensor, target: tiles.Target) -> None:
    tokens, hidden = grad.shape
    is_gated = x.shape[1] == 2 * hidden
    kernel = _swiglu_backward if is_gated else _gelu_backward
    grid = tiles.grid(tokens, hidden, _COLUMNS)
    kernel[grid](grad.contiguous(), x.contiguous(), target, hidden, _COLUMNS, num_warps=tiles.WARPS)


@triton.jit
def _gelu_backward(
    grad: tl.tensor, inputs: tl.tensor, target: tl.tuple, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column = tile_indices(COLUMNS)
    has_column = column < HIDDEN
    exists = (row < target.height)[:, None] & has_column[None, :]
    offsets = row[:, None] * HIDDEN + column[None, :]
    x = tl.load(inputs + offsets, exists, 0.0).to(tl.float32)
    dy = tl.load(grad + offsets, exists, 0.0).to(tl.float32)
    cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # The constant is 1 / √2.
    density = 0.3989422804014327 * tl.exp(-0.5 * x * x)  # The constant is 1 / √(2π).
    emit(target, dy * (cdf + x * density), row, column, has_column)
    emit_columns(target, x * cdf, row, HIDDEN + column, has_column)


@triton.jit
def _swiglu_backward(
    grad: tl.tensor, inputs: tl.tensor, target: tl.tuple, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column = tile_indices(COLUMNS)
    has_column = column < HIDDEN
    exists = (row < target.height)[:, None] & has_column[None, :]
    gates = inputs + row[:, None] * (2 * HIDDEN) + column[None, :]
    gate = tl.load(gates, exists, 0.0).to(tl.float32)
    value = tl.load(gates + HIDDEN, exists, 0.0).to(tl.float32)
    dy = tl.load(grad + row[:, None] * HIDDEN + column[None, :], exists, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    emit(target, dy * value * (sigmoid + silu * (1 - sigmoid)), row, column, has_column)
    emit(target, dy * silu, row, HIDDEN + column, has_column)
    emit_columns(target, silu * value, row, 2 * HIDDEN + column, has_column)
