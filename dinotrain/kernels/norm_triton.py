"""The kernel behind `norm.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels.sums_triton import plan_rows, sum_partials

_TILE = 2048  # values, where whole rows fit in it


def backward(
    stream_grad: Tensor,
    grad: Tensor,
    kept: Tensor,
    weight: Tensor,
    places: Tensor | None,
    inside: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The gradient of the whole stream, and [2, D] those of the weight and the bias."""
    tokens, width = stream_grad.shape
    padded = triton.next_power_of_2(width)
    rows = max(_TILE // padded, 1)
    programs, steps = plan_rows(tokens, rows)
    out, partials = stream_grad.new_empty(tokens, width), grad.new_empty(programs, 2, width, dtype=torch.float32)
    inputs = (None if one is None else one.contiguous() for one in (stream_grad, grad, kept, weight, places, inside))
    warps = min(rows * padded // 256, 16)
    _norm_backward[(programs,)](*inputs, out, partials, tokens, eps, width, padded, rows, steps, num_warps=warps)
    return out, sum_partials(partials, weight.dtype)


@triton.jit
def _norm_backward(
    stream_grad: tl.tensor,
    grad: tl.tensor,
    kept: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    inside: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_grad, bias_grad = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        exists = (row < tokens) & (column < WIDTH)
        place, runs = row, exists
        if places is not None:
            place = tl.load(places + row, row < tokens, 0).to(tl.int64)
            runs = exists & (tl.load(inside + row, row < tokens, 0) != 0)
        x = tl.load(kept + place * WIDTH + column, runs, 0.0).to(tl.float32)
        dy = tl.load(grad + place * WIDTH + column, runs, 0.0).to(tl.float32)
        stream = tl.load(stream_grad + row * WIDTH + column, exists, 0.0).to(tl.float32)

        centred = tl.where(runs, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
        normed, scaled = centred * inverse_std, dy * gain
        dx = scaled - (tl.sum(scaled, 1)[:, None] + normed * tl.sum(scaled * normed, 1)[:, None]) / WIDTH
        tl.store(out + row * WIDTH + column, stream + dx * inverse_std, exists)
        weight_grad += dy * normed
        bias_grad += dy
    own = partials + program * 2 * WIDTH + column
    tl.store(own, tl.sum(weight_grad, 0)[None, :], column < WIDTH)
    tl.store(own + WIDTH, tl.sum(bias_grad, 0)[None, :], column < WIDTH)
