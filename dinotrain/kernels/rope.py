"""Splits a [tokens, (q, k, v), heads, width] tensor and applies RoPE to its queries and keys.

The reference is `models.positions.apply_rope`. `split_and_rotate` uses PyTorch's operators, and
`fused_split_and_rotate` uses Triton kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dinotrain.models.packing import Groups, Packing
from dinotrain.models.positions import apply_rope


def split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Return the rotated q, the rotated k, and v. `cos` and `sin` are [tokens, width / 2]."""
    if torch.compiler.is_compiling() or qkv.dtype != cos.dtype:
        return plain_split_and_rotate(qkv, cos, sin)
    return _SplitAndRotate.apply(qkv, cos, sin)


def plain_split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The form that the compiler fuses best. It computes in the tables' float32."""
    q, k, v = qkv.unbind(1)
    return apply_rope(q, cos, sin), apply_rope(k, cos, sin), v


def fused_split_and_rotate(
    qkv: Tensor, bias: Tensor | None, packing: Packing, tables: Sequence[Tensor]
) -> list[tuple[Tensor, ...]]:
    """Return q, k and v for each `packing.attend_call`. `tables` are the `RopeTables`.

    In the backward pass, one kernel rotates attention's gradients back, packs them and sums them for `bias`. So `qkv`
    must already include the bias, but detached.
    """
    return group_into_calls(
        _FusedSplitAndRotate.apply(qkv, bias, packing.groups, packing.attends_in_one_call, list(tables))
    )


class _FusedSplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor | None, groups: Groups, in_one_call: bool, tables: list[Tensor]
    ) -> Any:
        # The tables are one argument, because the compiler miscounts `*tables` when no input needs a gradient.
        ctx.save_for_backward(*tables)
        ctx.groups = groups
        ctx.in_one_call = in_one_call
        ctx.has_bias = bias is not None
        return rotate_for_calls(qkv, tables, groups, in_one_call)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tables = list(ctx.saved_tensors)
        qkv_grad, summed_grad = _backward(grads_by_crop_size(grads, ctx.groups, ctx.in_one_call), tables)
        bias_grad = summed_grad if ctx.has_bias else None
        return qkv_grad.unflatten(1, (3, *grads[0].shape[-2:])), bias_grad, None, None, None


def rotate_for_calls(qkv: Tensor, tables: Sequence[Tensor], groups: Groups, in_one_call: bool) -> tuple[Tensor, ...]:
    """The kernel's forward pass. It returns the q, k and v of all of attention's calls as one flat tuple."""
    rotated = _forward(qkv, list(tables), [crops for crops, _ in groups])
    packed = rotated[:, 0], rotated[:, 1], qkv[:, 2]
    return packed if in_one_call else _split_by_crop_size(packed, groups)


def group_into_calls(parts: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    return [parts[first : first + 3] for first in range(0, len(parts), 3)]


def grads_by_crop_size(grads: Sequence[Tensor], groups: Groups, in_one_call: bool) -> list[Tensor]:
    """Arrange the gradients of what `rotate_for_calls` has returned as the backward kernel takes them."""
    return list(_split_by_crop_size(grads, groups) if in_one_call else grads)


def packed_shape(grads: list[Tensor]) -> tuple[int, int]:
    """The [tokens, 3 · dim] of the matrix into which the backward kernel packs `grads`."""
    tokens = sum(grad.shape[0] * grad.shape[1] for grad in grads[::3])
    heads, width = grads[0].shape[2:]
    return tokens, 3 * heads * width


def _split_by_crop_size(qkv: Sequence[Tensor], groups: Groups) -> tuple[Tensor, ...]:
    """Return q, k and v of the first crop size, then those of the second, as one flat tuple."""
    parts: list[Tensor] = []
    for call in Packing(groups).split_into_calls(*qkv):
        parts.extend(call)
    return tuple(parts)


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
    tokens, width = packed_shape(grads)
    return grads[0].new_empty(tokens, width), grads[0].new_empty(width)


class _SplitAndRotate(torch.autograd.Function):
    """The form for eager mode. It makes no temporaries, and copies v so that attention does not keep `qkv` alive."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        q, k, v = qkv.unbind(1)
        rotated_q = _rotate_into(q.new_empty(q.shape), q, cos, sin)
        rotated_k = _rotate_into(k.new_empty(k.shape), k, cos, sin)
        return rotated_q, rotated_k, v.contiguous()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        grad = grads[0].new_empty(len(cos), 3, *grads[0].shape[1:])
        for part in range(2):  # The gradients of q and k are rotated back.
            _rotate_into(grad[:, part], grads[part], cos, -sin)
        grad[:, 2] = grads[2]
        return grad, None, None


def _rotate_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    out_first, out_second = out.chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-1)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin)
    return out
