"""Moving rows between the token buffer and a subset of it, by gathers alone.

The plain forms are `index_select` and `index_add`. One or the other's gradient is then a scatter with atomic adds
into a zeroed buffer, whereas a gather is deterministic and the compiler fuses it with its neighbours.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Subset(NamedTuple):
    rows: Tensor  # [rows in the subset]: where each lies in the buffer, none twice
    places: Tensor  # [tokens]: where each lies in the subset; any valid place for those outside it
    inside: Tensor  # bool [tokens, 1]


def take(buffer: Tensor, subset: Subset) -> Tensor:
    return _Take.apply(buffer, *subset)


def spread(values: Tensor, subset: Subset) -> Tensor:
    """`values` in the buffer's order. Rows outside the subset hold other rows' values: multiply them by 0."""
    return _Spread.apply(values, subset.rows, subset.places)


def add_scaled(buffer: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    """`buffer + scale * values`, rounded once. `scale` is float32 [tokens, 1]."""
    return _AddScaled.apply(buffer, values, scale)


class _AddScaled(torch.autograd.Function):
    """Autograd would take the buffer's gradient to float32 and back, which costs a pass before a kernel of ours."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, values: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return torch.addcmul(buffer, values, scale).to(buffer.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, (grad * ctx.saved_tensors[0]).to(grad.dtype), None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, rows: Tensor, places: Tensor, inside: Tensor) -> Tensor:
        ctx.save_for_backward(places, inside)
        return buffer.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        places, inside = ctx.saved_tensors
        return grad.index_select(0, places).mul_(inside), None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return values.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
