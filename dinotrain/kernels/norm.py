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
    x: Tensor, update: Tensor, bias: Tensor, drop_path: DropPath, norm: nn.LayerNorm, kept: KeptRows | None
) -> tuple[Tensor, Tensor]:
    """End one branch and begin the next: `select_and_norm(drop_path.add(x, update + bias), norm, kept)`.

    The kernel that writes the stream's gradient also takes those of `update` and `bias`.
    """
    return _AddAndNorm.apply(x, update, bias, drop_path, norm.weight, norm.bias, norm.eps, kept)


class _SelectAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, kept: KeptRows | None, saves_stream: bool
    ) -> tuple[Tensor, Tensor]:
        selected = _select(x, kept)
        ctx.save_for_backward(x if saves_stream else selected, weight, *_locate(kept))
        ctx.eps = eps
        return x.view_as(x), F.layer_norm(selected, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, sums = _backward(*grads, *ctx.saved_tensors, None, None, 0, ctx.eps)
        return x_grad, sums[0], sums[1], None, None, None


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        update_bias: Tensor,
        drop_path: DropPath,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        kept: KeptRows | None,
    ) -> tuple[Tensor, Tensor]:
        x = add_update(x, update + update_bias, drop_path)
        selected = _select(x, kept)
        update_positions, _ = _locate(drop_path.kept)
        ctx.save_for_backward(selected, weight, *_locate(kept), update_positions, drop_path.scale)
        ctx.update_rows = len(update)
        ctx.eps = eps
        return x, F.layer_norm(selected, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, sums, update_grad = _backward(*grads, *ctx.saved_tensors, ctx.update_rows, ctx.eps)
        return x_grad, update_grad, sums[2], None, sums[0], sums[1], None, None


def _select(x: Tensor, kept: KeptRows | None) -> Tensor:
    return x if kept is None else x.index_select(0, kept.rows)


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
    update_scale: Tensor | None,
    update_rows: int,  # 0 if no update was added
    eps: float,
) -> list[Tensor]:
    from dinotrain.kernels import norm_triton

    inputs = [stream_grad, grad, x, weight, positions, is_kept, update_positions, update_scale]
    outputs = _allocate(stream_grad, update_rows)
    norm_triton.backward(inputs, eps, *outputs)
    return outputs


@_backward.register_fake
def _(stream_grad: Tensor, *others: Any) -> list[Tensor]:
    *_, update_rows, _ = others
    return _allocate(stream_grad, update_rows)


def _allocate(stream_grad: Tensor, update_rows: int) -> list[Tensor]:
    """The gradients of the stream, of the norm's weight and bias and any update's bias, and of any update."""
    tokens, width = stream_grad.shape
    if not update_rows:
        return [stream_grad.new_empty(tokens, width), stream_grad.new_empty(2, width)]
    return [stream_grad.new_empty(rows, width) for rows in (tokens, 3, update_rows)]
