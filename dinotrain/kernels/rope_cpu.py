"""RoPE as one complex product, for a CPU without the compiler.

RoPE rotates channel m of a head with channel m + width/2. A score is the same for any order of the channels that
queries and keys share, so reordering the rows of their weights makes each such pair one complex number.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.cpu_cache import tiles
from dinotrain.models.packing import Groups, Packing


def pair_channels(parameter: Tensor, heads: int) -> Tensor:
    """Reorder the qkv layer's weight or bias, so that the two channels of each pair lie side by side in q and k."""
    by_half = parameter.unflatten(0, (3 * heads, 2, -1))
    queries_and_keys, values = by_half.split([2 * heads, heads])
    return torch.cat([queries_and_keys.transpose(1, 2).flatten(0, 2), values.flatten(0, 2)])


def split_and_rotate_pairs(qkv: Tensor, packing: Packing, tables: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """Return q, k and v for each crop size, from a `qkv` with paired channels. In memory they lie head by head.

    `tables` are [tokens in a crop, (cos, sin), width/2] for each crop size.
    """
    rotations = [torch.complex(*table.unbind(1)) for table in tables]
    parts = _SplitAndRotatePairs.apply(qkv, packing.groups, *rotations)
    return [parts[first : first + 3] for first in range(0, len(parts), 3)]


class _SplitAndRotatePairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, groups: Groups, *rotations: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*rotations)
        ctx.groups = groups
        ctx.shape = qkv.shape
        parts = []
        for group, rotation in zip(Packing(groups).split(qkv), rotations, strict=True):
            crops, tokens, _, heads, width = group.shape
            rotated = [qkv.new_empty(crops, heads, tokens, width).transpose(1, 2) for _ in range(3)]
            _rotate_into(rotated, group.unbind(2), rotation)
            parts += rotated
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotations = ctx.saved_tensors
        qkv_grad = grads[0].new_empty(ctx.shape)
        for size, group in enumerate(Packing(ctx.groups).split(qkv_grad)):
            _rotate_into(group.unbind(2), grads[3 * size : 3 * size + 3], rotations[size].conj_physical())
        rotation_grads = [None] * len(rotations)
        return qkv_grad, None, *rotation_grads


def _rotate_into(outputs: Sequence[Tensor], qkv: Sequence[Tensor], rotation: Tensor) -> None:
    """Write the rotated q and k, and v, to `outputs`. Each is [crops, tokens, heads, width]. Computes in float32."""
    for out, x in zip(outputs[:2], qkv[:2], strict=True):
        for crops in tiles(len(x), 4 * x.shape[1:].numel()):
            in_float32 = x[crops].transpose(1, 2).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            torch.view_as_complex(in_float32.unflatten(-1, (-1, 2))).mul_(rotation)
            out[crops] = in_float32.transpose(1, 2)
    outputs[2].copy_(qkv[2])
