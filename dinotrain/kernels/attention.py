"""Block-diagonal attention over one packed token buffer, through four back ends and their reference."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.kernels.bmm_attention import MOST_TOKENS, bmm_attention

Groups = tuple[tuple[int, int], ...]  # (crops, tokens in each) for every crop size, in the buffer's order


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the crops lie in a [tokens, ...] buffer."""

    groups: Groups
    backend: str = "sdpa"
    boundaries: Any = None  # the same, in the form that the back end wants

    def split(self, packed: Tensor) -> list[Tensor]:
        """[tokens, ...] as one [crops, tokens in each, ...] view per group."""
        if len(self.groups) == 1:
            return [packed.unflatten(0, self.groups[0])]
        parts = packed.split([crops * tokens for crops, tokens in self.groups])
        return [part.unflatten(0, group) for part, group in zip(parts, self.groups, strict=True)]

    @property
    def is_one_call(self) -> bool:
        return self.backend in ("varlen", "xformers")

    def calls(self, packed: Tensor) -> list[Tensor]:
        """The part of it that each call of the back end takes."""
        return [packed] if self.is_one_call else self.split(packed)

    def per_token(self, tables: Sequence[Tensor]) -> Tensor:
        """One [tokens in each, ...] table per group, repeated for all its crops."""
        return pack([table.expand(crops, *table.shape) for table, (crops, _) in zip(tables, self.groups, strict=True)])


def pack(parts: Sequence[Tensor]) -> Tensor:
    """The inverse of `Layout.split`."""
    return join([part.flatten(0, 1) for part in parts])


def join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def build_layout(groups: Groups, backend: str, device: torch.device) -> Layout:
    boundaries = None
    if backend == "varlen":
        import_module("torch.nn.attention.varlen")  # it registers operators, so not while a block is traced
        boundaries = torch.tensor([0, *itertools.accumulate(_lengths(groups))], dtype=torch.int32, device=device)
    elif backend == "xformers":
        boundaries = import_xformers().fmha.attn_bias.BlockDiagonalMask.from_seqlens(_lengths(groups), device=device)
    return Layout(groups, backend, boundaries)


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """Each token attends to those of its own crop. All four tensors are [tokens, heads, head width]."""
    calls = zip(layout.calls(q), layout.calls(k), layout.calls(v), strict=True)
    return join([attend_part(queries, keys, values, layout) for queries, keys, values in calls])


def attend_part(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """[tokens, heads, head width] for one of `layout.calls`."""
    if layout.backend == "varlen":
        from torch.nn.attention.varlen import varlen_attn  # late, because it imports the whole compiler

        longest = max(tokens for _, tokens in layout.groups)
        attended = varlen_attn(q, k, v, layout.boundaries, layout.boundaries, longest, longest)
        assert isinstance(attended, Tensor)
        return attended
    if layout.backend == "xformers":
        from xformers.ops import memory_efficient_attention

        return memory_efficient_attention(q[None], k[None], v[None], attn_bias=layout.boundaries)[0]
    if layout.backend == "bmm" and q.shape[1] <= MOST_TOKENS:
        return bmm_attention(q, k, v).flatten(0, 1)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if layout.backend == "math":  # crop by crop, so unlike `attend_dense` it fits at a recipe's size
        attended = ((q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.float()).to(v.dtype)
    else:
        attended = F.scaled_dot_product_attention(q, k, v)
    return attended.transpose(1, 2).flatten(0, 1)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """The reference for `attend`: all scores, under a materialised block-diagonal mask."""
    same_crop = torch.block_diag(*(q.new_ones(length, length) for length in _lengths(layout.groups))).bool()
    scores = torch.einsum("qhw,khw->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(~same_crop, -torch.inf).softmax(-1), v)


@functools.cache
def import_xformers() -> Any:
    """`xformers.ops`, or ImportError. Its kernels need the CUDA 12 runtime, which a CUDA 13 torch does not load."""
    runtime = metadata.distribution("nvidia-cuda-runtime-cu12")
    ctypes.CDLL(str(runtime.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))
    from xformers import ops

    if not hasattr(ops, "memory_efficient_attention"):
        raise ImportError("this release of xformers has no attention kernels")
    return ops


def _lengths(groups: Groups) -> list[int]:
    return [tokens for crops, tokens in groups for _ in range(crops)]
