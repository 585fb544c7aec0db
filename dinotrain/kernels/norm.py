"""Where a residual branch begins: LayerNorm of the rows that stochastic depth keeps."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels.fusing import is_plain
from dinotrain.kernels.rows import Subset, take


def branch_off(x: Tensor, norm: nn.Module, subset: Subset | None, fused: bool = False) -> tuple[Tensor, Tensor]:
    """The residual stream, and the branch's input.

    The stream passes through so that one kernel can take LayerNorm's gradient and add the stream's to it.
    """
    if fused and torch.is_grad_enabled() and is_plain(norm, nn.LayerNorm) and norm.bias is not None:
        return _BranchOff.apply(x, norm.weight, norm.bias, norm.eps, *(subset or (None, None, None)))
    return x, norm(x if subset is None else take(x, subset))


class _BranchOff(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        rows: Tensor | None,
        places: Tensor | None,
        inside: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        kept = x if rows is None else x.index_select(0, rows)
        ctx.save_for_backward(kept, weight, places, inside)
        ctx.eps = eps
        return x.view_as(x), F.layer_norm(kept, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, places, inside = ctx.saved_tensors
        x_grad, affine_grads = _backward(grads[0], grads[1], kept, weight, places, inside, ctx.eps)
        return x_grad, affine_grads[0], affine_grads[1], None, None, None, None


@torch.library.custom_op("dinotrain::norm_backward", mutates_args=())
def _backward(
    stream_grad: Tensor,
    grad: Tensor,
    kept: Tensor,
    weight: Tensor,
    places: Tensor | None,
    inside: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    from dinotrain.kernels import norm_triton

    return norm_triton.backward(stream_grad, grad, kept, weight, places, inside, eps)


@_backward.register_fake
def _(stream_grad: Tensor, grad: Tensor, kept: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return stream_grad.new_empty(stream_grad.shape), weight.new_empty(2, len(weight))
