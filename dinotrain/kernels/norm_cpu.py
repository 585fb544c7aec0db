"""LayerNorm with accurate gradients for its weight and bias, in bf16 on a CPU.

PyTorch's CPU kernel adds these gradients up row by row in the input's dtype. In bf16, a sum stops growing after a few
hundred rows, so most of a micro-batch's tokens are lost.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_CHUNK_VALUES = 1 << 18  # converted to float32 at a time, so that the copies stay in the cache


def fix_norm_gradients(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """If `model` trains in bf16 on a CPU, swap the class of each of its LayerNorms for a `CpuLayerNorm`."""
    if device.type != "cpu" or dtype != torch.bfloat16:
        return
    for module in model.modules():
        if isinstance(module, nn.LayerNorm) and not isinstance(module, CpuLayerNorm):
            current: type = type(module)
            module.__class__ = _cpu_class(current)


class CpuLayerNorm(nn.LayerNorm):
    """Its output and the gradient of its input are exactly those of `nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:  # Callers may use PyTorch's name for the argument.
        # The compiler generates a backward pass of its own, which sums in float32.
        if torch.compiler.is_compiling() or input.dtype != torch.bfloat16 or self.weight is None:
            return super().forward(input)
        return _LayerNorm.apply(input, self.normalized_shape, self.weight, self.bias, self.eps)


@functools.cache
def _cpu_class(current: type) -> type:
    """A subclass, such as `ChannelNorm`, keeps its methods. Its `super().forward` then reaches `CpuLayerNorm`."""
    if current is nn.LayerNorm:
        return CpuLayerNorm
    return type(f"Cpu{current.__name__}", (current, CpuLayerNorm), {})


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        output, mean, inverse_std = torch.native_layer_norm(x, shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, inverse_std, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, weight, bias = ctx.saved_tensors
        wants_x, _, wants_weight, wants_bias, _ = ctx.needs_input_grad
        grad = grads[0].contiguous()
        x = x.contiguous()

        x_grad = None
        if wants_x:
            x_grad, _, _ = torch.ops.aten.native_layer_norm_backward(
                grad, x, weight.shape, mean, inverse_std, weight, bias, [True, False, False]
            )
        if not (wants_weight or wants_bias):
            return x_grad, None, None, None, None
        weight_grad, bias_grad = _affine_grads(grad, x, mean, inverse_std, weight.shape)
        return x_grad, None, weight_grad, bias_grad if wants_bias else None, None


def _affine_grads(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the float32 gradients of the weight and the bias, from PyTorch's kernel on float32 chunks of rows."""
    width = math.prod(shape)
    chunk_rows = max(_CHUNK_VALUES // width, 1)
    grad = grad.view(-1, width)
    x = x.view(-1, width)
    mean = mean.view(-1, 1).float()
    inverse_std = inverse_std.view(-1, 1).float()

    weight_grad = mean.new_zeros(width)
    bias_grad = mean.new_zeros(width)
    ones = mean.new_ones(width)  # The kernel requires a weight and a bias, but these gradients do not depend on them.
    for start in range(0, len(x), chunk_rows):
        rows = slice(start, start + chunk_rows)
        _, weight_part, bias_part = torch.ops.aten.native_layer_norm_backward(
            grad[rows].float(), x[rows].float(), [width], mean[rows], inverse_std[rows], ones, ones, [False, True, True]
        )
        weight_grad += weight_part
        bias_grad += bias_part
    return weight_grad.view(shape), bias_grad.view(shape)
