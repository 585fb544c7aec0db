"""The LayerNorm that begins a residual branch, with a Triton kernel for its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels.rows import add_update
from dinotrain.models.drop_path import DropPath, KeptRows


def select_and_norm(
    x: Tensor, norm: nn.LayerNorm, kept: KeptRows | None, saves_stream: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the residual stream `x` unchanged, and the norm of its kept rows.

    The stream passes through so that one kernel can take LayerNorm's gradient and add the stream's gradient to it.
    With `saves_stream`, the backward pass reads `x` itself. That spares a copy of the kept rows if `x` is in memory.
    """
    return _SelectAndNorm.apply(x, norm.weight, norm.bias, norm.eps, kept, saves_stream)


def add_and_norm(
    x: Tensor, update: Tensor, norm: nn.LayerNorm, biases: tuple[Tensor, Tensor], drop_paths: tuple[DropPath, DropPath]
) -> tuple[Tensor, Tensor]:
    """End the first branch and begin the second: `select_and_norm(first.add(x, update + bias), norm, second.kept)`.

    `biases` are those of the two branches' outputs, and both drop paths must have a scale. The kernel that writes the
    stream's gradient also takes the gradients of `update` and of both biases. So the caller must add the second
    branch's output straight to the returned stream, with its bias detached.
    """
    return _AddAndNorm.apply(x, update, *biases, norm.weight, norm.bias, norm.eps, *drop_paths)


class _SelectAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, kept: KeptRows | None, saves_stream: bool
    ) -> tuple[Tensor, Tensor]:
        selected = DropPath(kept).select(x)
        ctx.save_for_backward(x if saves_stream else selected, weight, *_locate(kept))
        ctx.eps = eps
        return x.view_as(x), F.layer_norm(selected, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, sums = _backward(*grads, *ctx.saved_tensors, None, None, None, update_rows=0, eps=ctx.eps)
        return x_grad, sums[0], sums[1], None, None, None


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        first_bias: Tensor,
        second_bias: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        first: DropPath,
        second: DropPath,
    ) -> tuple[Tensor, Tensor]:
        x = add_update(x, update + first_bias, first)
        selected = second.select(x)
        update_positions, _ = _locate(first.kept)
        ctx.save_for_backward(selected, weight, *_locate(second.kept), update_positions, first.scale, second.scale)
        ctx.update_rows = len(update)
        ctx.eps = eps
        return x, F.layer_norm(selected, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, sums, update_grad = _backward(*grads, *ctx.saved_tensors, ctx.update_rows, ctx.eps)
        weight_grad, bias_grad, first_bias_grad, second_bias_grad = sums.unbind()
        return x_grad, update_grad, first_bias_grad, second_bias_grad, weight_grad, bias_grad, None, None, None


def _locate(kept: KeptRows | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if kept is None else (kept.positions, kept.is_kept)


@torch.library.custom_op("dinotrain::norm_backward", mutates_args=())
def _backward(
    stream_grad: Tensor,
    grad: Tensor,
    x: Tensor,  # the norm's input, or the whole stream
    weight: Tensor,
    positions: Tensor | None,
    is_kept: Tensor | None,
    update_positions: Tensor | None,
    first_scale: Tensor | None,
    second_scale: Tensor | None,
    update_rows: int,  # 0 if no update was added
    eps: float,
) -> list[Tensor]:
    from dinotrain.kernels import norm_triton

    inputs = [stream_grad, grad, x, weight, positions, is_kept, update_positions, first_scale, second_scale]
    outputs = _allocate(stream_grad, update_rows)
    norm_triton.backward(inputs, eps, *outputs, reads_stream=len(x) == len(stream_grad))
    return outputs


@_backward.register_fake
def _(stream_grad: Tensor, *others: Any) -> list[Tensor]:
    *_, update_rows, _ = others
    return _allocate(stream_grad, update_rows)


def _allocate(stream_grad: Tensor, update_rows: int) -> list[Tensor]:
    """The gradients of the stream, of the weight and the biases, and of any update."""
    tokens, width = stream_grad.shape
    if not update_rows:
        return [stream_grad.new_empty(tokens, width), stream_grad.new_empty(2, width)]
    return [stream_grad.new_empty(rows, width) for rows in (tokens, 4, update_rows)]
