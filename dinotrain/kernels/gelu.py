"""GELU after a linear layer, with a Triton kernel for its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def linear_gelu(linear: nn.Linear, x: Tensor) -> Tensor:
    """Compute `gelu(linear(x))`. The kernel that takes GELU's gradient also sums it for the layer's bias."""
    return _Gelu.apply(F.linear(x, linear.weight, linear.bias.detach()), linear.bias)


class _Gelu(torch.autograd.Function):
    """`x` already includes the bias. `bias` is an argument only so that it receives its gradient."""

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
    from dinotrain.kernels import activation_triton

    return activation_triton.gelu_backward(grad, x)


@_backward.register_fake
def _(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[1])
