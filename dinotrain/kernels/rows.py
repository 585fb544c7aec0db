"""`DropPath.select` and `DropPath.add`, computed by gathers alone.

The plain forms are `index_select` and `index_add`. The gradient of the first, and the second itself, scatter with
atomic adds. A gather is deterministic, and the compiler fuses it with its neighbours.
"""

from typing import Any

import torch
from torch import Tensor

from dinotrain.models.drop_path import DropPath


def select_rows(x: Tensor, drop_path: DropPath) -> Tensor:
    """Compute `drop_path.select(x)`."""
    if drop_path.kept is None:
        return x
    return _SelectRows.apply(x, *drop_path.kept)


def add_update(x: Tensor, update: Tensor, drop_path: DropPath) -> Tensor:
    """Compute `drop_path.add(x, update)`, rounding only once."""
    if drop_path.scale is None:
        return x + update
    if drop_path.kept is not None:
        update = _ExpandRows.apply(update, drop_path.kept.rows, drop_path.kept.positions)
    return _AddScaled.apply(x, update, drop_path.scale)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, positions: Tensor, is_kept: Tensor) -> Tensor:
        ctx.save_for_backward(positions, is_kept)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        positions, is_kept = ctx.saved_tensors
        return grad.index_select(0, positions).mul_(is_kept), None, None, None


class _ExpandRows(torch.autograd.Function):
    """Gives every token a row of `update`. A dropped token gets another token's row, which its scale of 0 removes."""

    @staticmethod
    def forward(ctx: Any, update: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return update.index_select(0, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows = ctx.saved_tensors[0]
        return grad.index_select(0, rows), None, None


class _AddScaled(torch.autograd.Function):
    """Computes `x + scale * update`.

    `scale` is float32, so autograd would cast the gradient of `x` to float32 and back. Before a Triton kernel of ours,
    which the compiler cannot fuse with, that costs a pass over the tokens.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        total = torch.addcmul(x, update, scale)
        # In torch 2.11, a compiled `forward` gets a gradient of zero if its last operation returns its own input, as a
        # cast to the same dtype or an in-place operation does.
        if total.dtype == x.dtype:
            return total
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        scale = ctx.saved_tensors[0]
        return grad, (grad * scale).to(grad.dtype), None
