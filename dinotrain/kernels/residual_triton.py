"""The Triton kernel that casts the gradient of a branch's output, which it gathers from the stream's gradient."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels import tiles_triton as tiles
from dinotrain.kernels.tiles_triton import emit, emit_sums, tile_indices

_COLUMNS = 64  # of a tile


def backward_in_float8(
    stream_grad: Tensor,
    rows: Tensor | None,
    scale: Tensor | None,
    gamma: Tensor | None,
    update: Tensor | None,
    out: list[Tensor],
) -> list[Tensor]:
    """With LayerScale, `update` is the branch's output before it, and the gradient of `gamma` is appended."""
    return tiles.write_float8(partial(_launch, stream_grad, rows, scale, gamma, update), out)


def _launch(
    stream_grad: Tensor,
    rows: Tensor | None,
    scale: Tensor | None,
    gamma: Tensor | None,
    update: Tensor | None,
    target: tiles.Target,
) -> None:
    if target.partials is None:  # Only the launch that sums reads the update.
        update = None
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (stream_grad, rows, scale, gamma, update)]
    grid = tiles.grid(target.height, target.width, _COLUMNS)
    _residual_backward[grid](*inputs, target, _COLUMNS, num_warps=tiles.WARPS)


@triton.jit
def _residual_backward(
    stream_grad: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    gamma: tl.tensor,
    update: tl.tensor,
    target: tl.tuple,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tile_indices(COLUMNS)
    has_row = row < target.height
    has_column = column < target.width
    exists = has_row[:, None] & has_column[None, :]
    token = row
    if rows is not None:
        token = tl.load(rows + row, has_row, 0).to(tl.int64)
    grad = tl.load(stream_grad + token[:, None] * target.width + column[None, :], exists, 0.0).to(tl.float32)
    if scale is not None:
        grad *= tl.load(scale + token, has_row, 0.0)[:, None]
    if update is not None:
        output = tl.load(update + row[:, None] * target.width + column[None, :], exists, 0.0).to(tl.float32)
        emit_sums(target, grad * output, target.width + column, has_column)
    if gamma is not None:
        grad *= tl.load(gamma + column, has_column, 0.0).to(tl.float32)[None, :]
    emit(target, grad, row, column, has_column)
