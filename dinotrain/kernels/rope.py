"""Rotating the queries and keys of a packed [tokens, (q, k, v), heads, width] tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.attention import Layout


def split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """q, k and v, with channel m of q and k turned with channel m + width/2. `cos` and `sin` are [tokens, width/2]."""
    if torch.compiler.is_compiling() or qkv.dtype != cos.dtype:
        return plain_split_and_rotate(qkv, cos, sin)
    return _SplitAndRotate.apply(qkv, cos, sin)


def plain_split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The reference, and what the compiler fuses best. It computes in the tables' float32."""
    q, k, v = qkv.unbind(1)
    cos, sin = cos[:, None], sin[:, None]

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

    return rotate(q), rotate(k), v


def fused_split_and_rotate(
    qkv: Tensor, bias: Tensor | None, layout: Layout, tables: Sequence[Tensor]
) -> list[tuple[Tensor, ...]]:
    """q, k and v for each of `layout.calls`. `tables` are [tokens in a crop, (cos, sin), width/2] for each crop size.

    The backward pass turns attention's gradients back, packs them and sums them for `bias`, all in one kernel. So
    `qkv` must hold the bias already, but detached.
    """
    parts = _FusedSplitAndRotate.apply(qkv, bias, layout.groups, layout.is_one_call, *tables)
    return [parts[first : first + 3] for first in range(0, len(parts), 3)]


class _FusedSplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor | None, groups: Any, packed: bool, *tables: Tensor) -> Any:
        ctx.save_for_backward(*tables)
        ctx.groups, ctx.packed, ctx.has_bias = groups, packed, bias is not None
        rotated = _forward(qkv, list(tables), [crops for crops, _ in groups])
        whole = rotated[:, 0], rotated[:, 1], qkv[:, 2]
        return whole if packed else _by_group(whole, groups)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tables = list(ctx.saved_tensors)
        grad, total = _backward(list(_by_group(grads, ctx.groups) if ctx.packed else grads), tables)
        return grad, total.flatten() if ctx.has_bias else None, None, None, *[None] * len(tables)


def _by_group(qkv: Sequence[Tensor], groups: Any) -> tuple[Tensor, ...]:
    q, k, v = (Layout(groups).split(one) for one in qkv)
    return tuple(part for group in zip(q, k, v, strict=True) for part in group)


@torch.library.custom_op("dinotrain::rope_forward", mutates_args=())
def _forward(qkv: Tensor, tables: list[Tensor], crops: list[int]) -> Tensor:
    from dinotrain.kernels import rope_triton

    return rope_triton.forward(qkv, tables, crops)


@_forward.register_fake
def _(qkv: Tensor, tables: list[Tensor], crops: list[int]) -> Tensor:
    return qkv.new_empty(len(qkv), 2, *qkv.shape[2:])


@torch.library.custom_op("dinotrain::rope_backward", mutates_args=())
def _backward(grads: list[Tensor], tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    from dinotrain.kernels import rope_triton

    return rope_triton.backward(grads, tables)


@_backward.register_fake
def _(grads: list[Tensor], tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    tokens, head = sum(grad.shape[0] * grad.shape[1] for grad in grads[::3]), grads[0].shape[2:]
    return grads[0].new_empty(tokens, 3, *head), grads[0].new_empty(3, *head)


class _SplitAndRotate(torch.autograd.Function):
    """For eager mode: no temporaries, and v is copied so that attention does not keep all of `qkv` alive."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        q, k, v = qkv.unbind(1)
        return *(_rotate_into(x.new_empty(x.shape), x, cos, sin) for x in (q, k)), v.contiguous()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        grad = grads[0].new_empty(len(cos), 3, *grads[0].shape[1:])
        for part in range(2):
            _rotate_into(grad[:, part], grads[part], cos, -sin)
        grad[:, 2] = grads[2]
        return grad, None, None


def _rotate_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), (out_first, out_second) = x.chunk(2, dim=-1), out.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-1)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin)
    return out
