"""GELU after a linear layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels.fusing import is_plain


def linear_gelu(linear: nn.Module, x: Tensor) -> Tensor:
    """The pass that takes GELU's gradient also sums it for the bias."""
    if torch.is_grad_enabled() and is_plain(linear, nn.Linear) and linear.bias is not None:
        return _Gelu.apply(F.linear(x, linear.weight, linear.bias.detach()), linear.bias)
    return F.gelu(linear(x))


class _Gelu(torch.autograd.Function):
    """`x` holds the bias already, which is here only to be given its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        x_grad, bias_grad = _backward(grads[0], *ctx.saved_tensors)
        return x_grad, bias_grad


@torch.library.custom_op("dinotrain::gelu_backward", mutates_args=())
def _backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    from dinotrain.kernels import gelu_triton

    return gelu_triton.backward(grad, x)


@_backward.register_fake
def _(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[1])
