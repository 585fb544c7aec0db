"""Linear maps through oneDNN, on an x86 CPU.

PyTorch gives float32 products to MKL, which leaves half of an AMD processor's vector units idle. In bf16 it uses
oneDNN, but first fills the result with the bias, in a pass of its own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.utils.torch_internals import onednn_linear

_LEAST_PRODUCTS = 1 << 24  # With fewer multiplications than this, setting oneDNN up costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for an `x` of shape [rows, width]."""
    if _is_small(x, weight):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `gelu(linear(x))`. Unless a backward pass needs GELU's input, oneDNN applies GELU within the product."""
    if torch.is_grad_enabled() or _is_small(x, weight):
        return F.gelu(linear(x, weight, bias))
    return onednn_linear(x, weight, bias, gelu=True)


def _is_small(x: Tensor, weight: Tensor) -> bool:
    return len(x) * weight.numel() < _LEAST_PRODUCTS


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0]
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        x_grad = _product(grad, weight) if wants_x else None
        weight_grad = _weight_grad(grad, x) if wants_weight else None
        bias_grad = grad.sum(0) if wants_bias else None
        return x_grad, weight_grad, bias_grad


def _weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    """In float32, transposing the left factor copies it. So the narrower of the two factors goes on the left."""
    if grad.dtype == torch.float32 and x.shape[1] < grad.shape[1]:
        return _product(x.T, grad).T.contiguous()
    return _product(grad.T, x)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left, right.T, None) if left.dtype == torch.float32 else left @ right
