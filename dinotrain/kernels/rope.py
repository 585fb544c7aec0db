"""Rotating the queries and keys of a packed [tokens, (q, k, v), heads, width] tensor."""

from typing import Any

import torch
from torch import Tensor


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
