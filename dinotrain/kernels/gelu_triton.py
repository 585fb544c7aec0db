"""The Triton kernel for the backward pass of `gelu.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels.sums_triton import plan_rows, sum_partials

_ROWS = 16  # of a tile
_COLUMNS = 256


def backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `x`, and its sum over the tokens."""
    tokens, width = x.shape
    programs, steps = plan_rows(tokens, _ROWS, 2)
    out = x.new_empty(tokens, width)
    partials = x.new_empty(programs, width, dtype=torch.float32)
    _gelu_backward[programs, triton.cdiv(width, _COLUMNS)](
        grad.contiguous(), x.contiguous(), out, partials, tokens, width, _ROWS, _COLUMNS, steps, num_warps=8
    )
    return out, sum_partials(partials, x.dtype)


@triton.jit
def _gelu_backward(
    grad: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        offsets = row * WIDTH + column
        exists = (row < tokens) & (column < WIDTH)
        x = tl.load(inputs + offsets, exists, 0.0).to(tl.float32)
        dy = tl.load(grad + offsets, exists, 0.0).to(tl.float32)
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # The constant is 1 / √2.
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)  # The constant is 1 / √(2π).
        dx = dy * (cdf + x * density)
        tl.store(out + offsets, dx, exists)
        total += dx
    tl.store(partials + program * WIDTH + column, tl.sum(total, 0)[None, :], column < WIDTH)
