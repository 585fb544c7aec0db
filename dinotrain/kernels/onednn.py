"""Linear maps through oneDNN, on an x86 CPU.

PyTorch gives float32 products to MKL, which leaves half of an AMD processor's vector units idle. In bf16 it uses
oneDNN, but first fills the result with the bias, in a pass of its own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.utils.torch_internals import onednn_linear

_LEAST_PRODUCTS = 1 << 24  # of multiplications; below that, setting oneDNN up costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of [rows, width]."""
    if _is_small(x, weight):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Unless a backward pass needs GELU's input, the product applies it while its result is in the registers."""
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
        (grad,), (x, weight) = grads, ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        x_grad = _product(grad, weight) if wants_x else None
        weight_grad = _weight_grad(grad, x) if wants_weight else None
        return x_grad, weight_grad, grad.sum(0) if wants_bias else None


def _weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    """In float32 the left factor must be copied to be transposed, so it is the narrower one."""
    if grad.dtype == torch.float32 and x.shape[1] < grad.shape[1]:
        return _product(x.T, grad).T.contiguous()
    return _product(grad.T, x)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left, right.T, None) if left.dtype == torch.float32 else left @ right
