"""Float8 layers joined to the operation that follows them, so that the gradient between the two is never in bf16.

Each backward pass starts with a kernel that computes that gradient and writes it as a `CastGradient`. The forward
passes need no kernels, because the compiler fuses `scale_rows` with the operations before it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.kernels import rope
from dinotrain.kernels.float8 import linear_backward, scale_weight, transposed
from dinotrain.kernels.fused_block import AttentionCalls, swiglu
from dinotrain.kernels.rows import add_update
from dinotrain.kernels.scaled import CastGradient, backward_product, forward_product, scale_rows
from dinotrain.models.block import apply_layer_scale
from dinotrain.models.drop_path import DropPath
from dinotrain.models.packing import Groups, Packing

Layer = Any  # a `RowwiseLinear`


def qkv_and_rope(
    x: Tensor, qkv: Layer, bias: Tensor | None, heads: int, packing: Packing, tables: Sequence[Tensor]
) -> AttentionCalls:
    """Apply `qkv` with the given bias, and then RoPE. Return q, k and v for each `packing.attend_call`."""
    options = heads, packing.groups, packing.attends_in_one_call, qkv.scales_afterwards
    return rope.group_into_calls(_QkvAndRope.apply(x, qkv.weight, bias, *options, list(tables)))


def add_projection(x: Tensor, attended: Tensor, proj: Layer, gamma: Tensor | None, drop_path: DropPath) -> Tensor:
    """Compute `drop_path.add(x, proj(attended) * gamma)`."""
    return _AddProjection.apply(x, attended, proj.weight, proj.bias, gamma, drop_path, proj.scales_afterwards)


def add_feed_forward(
    x: Tensor, normed: Tensor, up: Layer, down: Layer, gamma: Tensor | None, drop_path: DropPath
) -> Tensor:
    """Compute `drop_path.add(x, down(activation(up(normed))) * gamma)`, with SwiGLU if `up` is twice as wide."""
    weights = up.weight, up.bias, down.weight, down.bias
    return _AddFeedForward.apply(x, normed, *weights, gamma, drop_path, up.scales_afterwards)


class _QkvAndRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        heads: int,
        groups: Groups,
        in_one_call: bool,
        scales_afterwards: bool,
        tables: list[Tensor],
    ) -> tuple[Tensor, ...]:
        scaled_x = scale_rows(x)
        scaled_weight = scale_weight(weight)
        ctx.save_for_backward(*scaled_x, *scaled_weight, *tables)
        ctx.groups = groups
        ctx.in_one_call = in_one_call
        ctx.has_bias = bias is not None
        ctx.scales_afterwards = scales_afterwards
        qkv = forward_product(scaled_x, scaled_weight, bias, x.dtype)
        return rope.rotate_for_calls(qkv.unflatten(1, (3, heads, -1)), tables, groups, in_one_call)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scales, weight, weight_scales, *tables = ctx.saved_tensors
        grad = CastGradient(*_rope_backward(rope.grads_by_crop_size(grads, ctx.groups, ctx.in_one_call), tables))
        x_grad, weight_grad = linear_backward(grad, (x, x_scales), (weight, weight_scales), ctx.scales_afterwards)
        bias_grad = grad.sums if ctx.has_bias else None
        return x_grad, weight_grad, bias_grad, None, None, None, None, None


class _AddProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        attended: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor | None,
        drop_path: DropPath,
        scales_afterwards: bool,
    ) -> Tensor:
        scaled_input = scale_rows(attended)
        scaled_weight = scale_weight(weight)
        update = forward_product(scaled_input, scaled_weight, bias, x.dtype)
        ctx.save_for_backward(*scaled_input, *scaled_weight, *_saved_for_addition(update, gamma, drop_path))
        ctx.has_bias = bias is not None
        ctx.scales_afterwards = scales_afterwards
        return add_update(x, apply_layer_scale(update, gamma), drop_path)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        attended, attended_scales, weight, weight_scales, *addition = ctx.saved_tensors
        grad, bias_grad, gamma_grad = _addition_backward(grads[0], *addition)
        factors = (attended, attended_scales), (weight, weight_scales)
        attended_grad, weight_grad = linear_backward(grad, *factors, ctx.scales_afterwards)
        return grads[0], attended_grad, weight_grad, bias_grad if ctx.has_bias else None, gamma_grad, None, None


class _AddFeedForward(torch.autograd.Function):
    """The hidden layer is not saved. The kernel for the activation's gradient computes it again from its input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        normed: Tensor,
        up_weight: Tensor,
        up_bias: Tensor | None,
        down_weight: Tensor,
        down_bias: Tensor | None,
        gamma: Tensor | None,
        drop_path: DropPath,
        scales_afterwards: bool,
    ) -> Tensor:
        scaled_input = scale_rows(normed)
        up = scale_weight(up_weight)
        down = scale_weight(down_weight)
        widened = forward_product(scaled_input, up, up_bias, x.dtype)
        is_gated = up_weight.shape[0] == 2 * down_weight.shape[1]
        hidden = swiglu(widened) if is_gated else F.gelu(widened)
        update = forward_product(scale_rows(hidden), down, down_bias, x.dtype)
        ctx.save_for_backward(*scaled_input, *up, *down, widened, *_saved_for_addition(update, gamma, drop_path))
        ctx.has_up_bias = up_bias is not None
        ctx.has_down_bias = down_bias is not None
        ctx.scales_afterwards = scales_afterwards
        return add_update(x, apply_layer_scale(update, gamma), drop_path)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        normed, normed_scales, up, up_scales, down, down_scales, widened, *addition = ctx.saved_tensors
        options = widened.dtype, ctx.scales_afterwards
        update_grad, down_bias_grad, gamma_grad = _addition_backward(grads[0], *addition)
        (down_columns,) = transposed([(down, down_scales)], after=update_grad.row_scales)
        hidden_grad = backward_product(update_grad.rows, down_columns, *options)

        widened_grad = CastGradient(*_activation_backward(hidden_grad, widened))
        down_grad = backward_product(update_grad.columns, widened_grad.appended_columns, *options)
        factors = (normed, normed_scales), (up, up_scales)
        normed_grad, up_grad = linear_backward(widened_grad, *factors, ctx.scales_afterwards)

        up_grads = up_grad, widened_grad.sums if ctx.has_up_bias else None
        down_grads = down_grad, down_bias_grad if ctx.has_down_bias else None
        return grads[0], normed_grad, *up_grads, *down_grads, gamma_grad, None, None


def _saved_for_addition(update: Tensor, gamma: Tensor | None, drop_path: DropPath) -> tuple[Tensor | None, ...]:
    """The arguments of `_addition_backward` after the first. Only the gradient of `gamma` needs the update."""
    rows = None if drop_path.kept is None else drop_path.kept.rows
    return rows, drop_path.scale, gamma, None if gamma is None else update


def _addition_backward(
    stream_grad: Tensor, rows: Tensor | None, scale: Tensor | None, gamma: Tensor | None, update: Tensor | None
) -> tuple[CastGradient, Tensor, Tensor | None]:
    """Return the gradients of the output of a branch's last layer, of that layer's bias, and of `gamma`."""
    grad = CastGradient(*_residual_backward(stream_grad, rows, scale, gamma, update))
    if gamma is None:
        return grad, grad.sums, None
    bias_grad, gamma_grad = grad.sums.chunk(2)
    return grad, bias_grad, gamma_grad


@torch.library.custom_op("dinotrain::float8_rope_backward", mutates_args=())
def _rope_backward(grads: list[Tensor], tables: list[Tensor]) -> list[Tensor]:
    from dinotrain.kernels import rope_triton

    return rope_triton.backward_in_float8(grads, tables, _empty_rope_grad(grads, tables))


@_rope_backward.register_fake
def _empty_rope_grad(grads: list[Tensor], tables: list[Tensor]) -> list[Tensor]:
    return list(CastGradient.empty(grads[0], *rope.packed_shape(grads)))


@torch.library.custom_op("dinotrain::float8_activation_backward", mutates_args=())
def _activation_backward(grad: Tensor, x: Tensor) -> list[Tensor]:
    from dinotrain.kernels import activation_triton

    return activation_triton.backward_in_float8(grad, x, _empty_activation_grad(grad, x))


@_activation_backward.register_fake
def _empty_activation_grad(grad: Tensor, x: Tensor) -> list[Tensor]:
    tokens, width = x.shape
    return list(CastGradient.empty(x, tokens, width, more_columns=grad.shape[1]))


@torch.library.custom_op("dinotrain::float8_residual_backward", mutates_args=())
def _residual_backward(
    stream_grad: Tensor, rows: Tensor | None, scale: Tensor | None, gamma: Tensor | None, update: Tensor | None
) -> list[Tensor]:
    from dinotrain.kernels import residual_triton

    inputs = stream_grad, rows, scale, gamma, update
    return residual_triton.backward_in_float8(*inputs, _empty_residual_grad(*inputs))


@_residual_backward.register_fake
def _empty_residual_grad(
    stream_grad: Tensor, rows: Tensor | None, scale: Tensor | None, gamma: Tensor | None, update: Tensor | None
) -> list[Tensor]:
    tokens = len(stream_grad if rows is None else rows)
    width = stream_grad.shape[1]
    return list(CastGradient.empty(stream_grad, tokens, width, more_sums=0 if gamma is None else width))
