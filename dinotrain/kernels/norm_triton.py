"""The Triton kernel for the backward pass of `norm.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels.sums_triton import plan_rows, sum_partials

_TILE = 2048  # the values that a program takes at once, unless one row is longer


def backward(
    stream_grad: Tensor,
    grad: Tensor,
    kept: Tensor,
    weight: Tensor,
    positions: Tensor | None,
    is_kept: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the whole residual stream, and those of the weight and the bias as [2, dim]."""
    tokens, width = stream_grad.shape
    padded = triton.next_power_of_2(width)
    rows = max(_TILE // padded, 1)
    programs, steps = plan_rows(tokens, rows)
    out = stream_grad.new_empty(tokens, width)
    partials = grad.new_empty(programs, 2, width, dtype=torch.float32)
    inputs = [stream_grad, grad, kept, weight, positions, is_kept]
    inputs = [None if tensor is None else tensor.contiguous() for tensor in inputs]
    warps = min(rows * padded // 256, 16)
    _norm_backward[(programs,)](*inputs, out, partials, tokens, eps, width, padded, rows, steps, num_warps=warps)
    return out, sum_partials(partials, weight.dtype)


@triton.jit
def _norm_backward(
    stream_grad: tl.tensor,
    grad: tl.tensor,
    kept: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    is_kept: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_grad = tl.zeros((ROWS, PADDED), tl.float32)
    bias_grad = tl.zeros((ROWS, PADDED), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        exists = (row < tokens) & (column < WIDTH)
        position = row
        runs = exists  # A row that drop path skipped only passes the stream's gradient on.
        if positions is not None:
            position = tl.load(positions + row, row < tokens, 0).to(tl.int64)
            runs = exists & (tl.load(is_kept + row, row < tokens, 0) != 0)
        x = tl.load(kept + position * WIDTH + column, runs, 0.0).to(tl.float32)
        dy = tl.load(grad + position * WIDTH + column, runs, 0.0).to(tl.float32)
        stream = tl.load(stream_grad + row * WIDTH + column, exists, 0.0).to(tl.float32)

        centred = tl.where(runs, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
        normed = centred * inverse_std
        scaled = dy * gain
        dx = scaled - (tl.sum(scaled, 1)[:, None] + normed * tl.sum(scaled * normed, 1)[:, None]) / WIDTH
        tl.store(out + row * WIDTH + column, stream + dx * inverse_std, exists)
        weight_grad += dy * normed
        bias_grad += dy
    partial_sums = partials + program * 2 * WIDTH + column
    tl.store(partial_sums, tl.sum(weight_grad, 0)[None, :], column < WIDTH)
    tl.store(partial_sums + WIDTH, tl.sum(bias_grad, 0)[None, :], column < WIDTH)
