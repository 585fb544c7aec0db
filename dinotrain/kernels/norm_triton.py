"""The Triton kernel for the backward pass of `norm.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels.sums_triton import plan_rows, sum_partials

_TILE = 2048  # the values that a program takes at once, unless one row is longer


def backward(
    inputs: list[Tensor | None],
    eps: float,
    out: Tensor,
    sums: Tensor,
    update_grad: Tensor | None = None,
    *,
    reads_stream: bool,
) -> None:
    """Fill the outputs of the operator in `norm.py`. `inputs` are its tensors."""
    tokens, width = out.shape
    padded = triton.next_power_of_2(width)
    rows = max(_TILE // padded, 1)
    programs, steps = plan_rows(tokens, rows)
    partials = out.new_empty(programs, *sums.shape, dtype=torch.float32)
    inputs = [None if tensor is None else tensor.contiguous() for tensor in inputs]
    shape = width, padded, rows, steps, reads_stream, len(sums)
    warps = min(rows * padded // 256, 16)
    _norm_backward[(programs,)](*inputs, out, update_grad, partials, tokens, eps, *shape, num_warps=warps)
    sum_partials(partials, sums)


@triton.jit
def _norm_backward(
    stream_grad: tl.tensor,
    grad: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    is_kept: tl.tensor,
    update_positions: tl.tensor,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    out: tl.tensor,
    update_grad: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    READS_STREAM: tl.constexpr,  # whether `inputs` has all tokens, and not only the kept ones
    SUMS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_grad = tl.zeros((ROWS, PADDED), tl.float32)
    bias_grad = tl.zeros((ROWS, PADDED), tl.float32)
    first_bias_grad = tl.zeros((ROWS, PADDED), tl.float32)
    second_bias_grad = tl.zeros((ROWS, PADDED), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        exists = (row < tokens) & (column < WIDTH)
        position = row
        runs = exists  # A row that drop path skipped only passes the stream's gradient on.
        if positions is not None:
            position = tl.load(positions + row, row < tokens, 0).to(tl.int64)
            runs = exists & (tl.load(is_kept + row, row < tokens, 0) != 0)
        input_row = row if READS_STREAM else position
        x = tl.load(inputs + input_row * WIDTH + column, runs, 0.0).to(tl.float32)
        dy = tl.load(grad + position * WIDTH + column, runs, 0.0).to(tl.float32)
        stream = tl.load(stream_grad + row * WIDTH + column, exists, 0.0).to(tl.float32)
        if update_grad is not None:
            second_bias_grad += stream * tl.load(second_scale + row, row < tokens, 0.0)

        centred = tl.where(runs, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
        normed = centred * inverse_std
        scaled = dy * gain
        dx = scaled - (tl.sum(scaled, 1)[:, None] + normed * tl.sum(scaled * normed, 1)[:, None]) / WIDTH
        stream += dx * inverse_std
        tl.store(out + row * WIDTH + column, stream, exists)
        weight_grad += dy * normed
        bias_grad += dy

        if update_grad is not None:
            scale = tl.load(first_scale + row, row < tokens, 0.0)
            update_row = row
            has_update = exists
            if update_positions is not None:
                update_row = tl.load(update_positions + row, row < tokens, 0).to(tl.int64)
                has_update = exists & (scale != 0)
            tl.store(update_grad + update_row * WIDTH + column, stream * scale, has_update)
            first_bias_grad += stream * scale
    partial_sums = partials + program * SUMS * WIDTH + column
    tl.store(partial_sums, tl.sum(weight_grad, 0)[None, :], column < WIDTH)
    tl.store(partial_sums + WIDTH, tl.sum(bias_grad, 0)[None, :], column < WIDTH)
    if update_grad is not None:
        tl.store(partial_sums + 2 * WIDTH, tl.sum(first_bias_grad, 0)[None, :], column < WIDTH)
        tl.store(partial_sums + 3 * WIDTH, tl.sum(second_bias_grad, 0)[None, :], column < WIDTH)
