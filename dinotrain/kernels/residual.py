"""The end of a residual branch, where its output is added to the stream."""

from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.rows import add_update
from dinotrain.models.drop_path import DropPath


def add_branch(x: Tensor, update: Tensor, bias: Tensor, drop_path: DropPath) -> Tensor:
    """Compute `drop_path.add(x, update + bias)`. One kernel takes the gradients of `update` and `bias`."""
    return _AddBranch.apply(x, update, bias, drop_path)


class _AddBranch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, bias: Tensor, drop_path: DropPath) -> Tensor:
        ctx.save_for_backward(kept_rows(drop_path), drop_path.scale)
        return add_update(x, update + bias, drop_path)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        update_grad, bias_grad = _backward(grads[0], *ctx.saved_tensors)
        return grads[0], update_grad, bias_grad, None


def kept_rows(drop_path: DropPath) -> Tensor | None:
    return None if drop_path.kept is None else drop_path.kept.rows


@torch.library.custom_op("dinotrain::residual_backward", mutates_args=())
def _backward(stream_grad: Tensor, rows: Tensor | None, scale: Tensor) -> tuple[Tensor, Tensor]:
    from dinotrain.kernels import residual_triton

    return residual_triton.backward(stream_grad, rows, scale)


@_backward.register_fake
def _(stream_grad: Tensor, rows: Tensor | None, scale: Tensor) -> tuple[Tensor, Tensor]:
    tokens = len(stream_grad if rows is None else rows)
    width = stream_grad.shape[1]
    return stream_grad.new_empty(tokens, width), stream_grad.new_empty(width)


@torch.library.custom_op("dinotrain::addmm_", mutates_args=("x",))
def add_product_(x: Tensor, hidden: Tensor, weight: Tensor) -> None:
    """Add `hidden @ weight.T` to `x` within the product's kernel. It has no gradient.

    This is an operator of its own because the compiler would turn `x.addmm_` into a copy and a product.
    """
    torch.addmm(x, hidden, weight.T, out=x)
