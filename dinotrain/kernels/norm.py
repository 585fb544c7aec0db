"""The LayerNorm that begins a residual branch, with a Triton kernel for its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.models.drop_path import KeptRows


def select_and_norm(x: Tensor, norm: nn.LayerNorm, kept: KeptRows | None) -> tuple[Tensor, Tensor]:
    """Return the residual stream `x` unchanged, and the norm of its kept rows.

    The stream passes through so that one kernel can take LayerNorm's gradient and add the stream's gradient to it.
    """
    rows, positions, is_kept = kept or (None, None, None)
    return _SelectAndNorm.apply(x, norm.weight, norm.bias, norm.eps, rows, positions, is_kept)


class _SelectAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        rows: Tensor | None,
        positions: Tensor | None,
        is_kept: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        kept = x if rows is None else x.index_select(0, rows)
        ctx.save_for_backward(kept, weight, positions, is_kept)
        ctx.eps = eps
        return x.view_as(x), F.layer_norm(kept, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        stream_grad, normed_grad = grads
        kept, weight, positions, is_kept = ctx.saved_tensors
        x_grad, affine_grads = _backward(stream_grad, normed_grad, kept, weight, positions, is_kept, ctx.eps)
        return x_grad, affine_grads[0], affine_grads[1], None, None, None, None


@torch.library.custom_op("dinotrain::norm_backward", mutates_args=())
def _backward(
    stream_grad: Tensor,
    grad: Tensor,
    kept: Tensor,
    weight: Tensor,
    positions: Tensor | None,
    is_kept: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    from dinotrain.kernels import norm_triton

    return norm_triton.backward(stream_grad, grad, kept, weight, positions, is_kept, eps)


@_backward.register_fake
def _(stream_grad: Tensor, grad: Tensor, kept: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return stream_grad.new_empty(stream_grad.shape), weight.new_empty(2, len(weight))
