"""The attention back ends for packed crops, and their reference.

sdpa      PyTorch's `scaled_dot_product_attention`, called once for each crop size
math      the formula in float32, called once for each crop size
bmm       batched matrix products, for bf16 on a CPU
varlen    PyTorch's variable-length FlashAttention, called once for all crops
xformers  xFormers with a block-diagonal mask, called once for all crops
"""

import ctypes
import functools
import itertools
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.bmm_attention import MAX_BMM_TOKENS, bmm_attention
from dinotrain.models.packing import Groups, Packing


@dataclass(frozen=True, eq=False)
class BackendPacking(Packing):
    """A packing that computes attention with the named back end."""

    backend: str = "sdpa"
    boundaries: Any = None  # where the crops begin, in the form that varlen or xFormers takes

    @property
    def attends_in_one_call(self) -> bool:
        return self.backend in ("varlen", "xformers")

    def attend_call(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.backend == "varlen":
            from torch.nn.attention.varlen import varlen_attn  # imported late, because it imports the whole compiler

            longest = max(tokens for _, tokens in self.groups)
            attended = varlen_attn(q, k, v, self.boundaries, self.boundaries, longest, longest)
            assert isinstance(attended, Tensor)
            return attended
        if self.backend == "xformers":
            from xformers.ops import memory_efficient_attention

            return memory_efficient_attention(q[None], k[None], v[None], attn_bias=self.boundaries)[0]
        if self.backend == "bmm" and q.shape[1] <= MAX_BMM_TOKENS:
            return bmm_attention(q, k, v).flatten(0, 1)
        if self.backend == "math":
            return _math_attention(q, k, v).flatten(0, 1)
        return super().attend_call(q, k, v)


Layout = BackendPacking  # Backbones that were pickled by earlier releases hold instances under this name.


def build_packing(groups: Groups, backend: str, device: torch.device) -> BackendPacking:
    boundaries = None
    if backend == "varlen":
        import_module("torch.nn.attention.varlen")  # This registers operators, which must not happen during tracing.
        boundaries = torch.tensor([0, *itertools.accumulate(_crop_lengths(groups))], dtype=torch.int32, device=device)
    elif backend == "xformers":
        mask_class = import_xformers().fmha.attn_bias.BlockDiagonalMask
        boundaries = mask_class.from_seqlens(_crop_lengths(groups), device=device)
    return BackendPacking(groups, backend, boundaries)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """The reference for `Packing.attend`. It computes the scores of all tokens, under a block-diagonal mask."""
    same_crop = torch.block_diag(*(q.new_ones(length, length) for length in _crop_lengths(packing.groups))).bool()
    scores = torch.einsum("qhw,khw->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(~same_crop, -torch.inf).softmax(-1), v)


@functools.cache
def import_xformers() -> Any:
    """Return `xformers.ops`, or raise ImportError.

    Its kernels need the CUDA 12 runtime, which a torch built for CUDA 13 does not load.
    """
    runtime = metadata.distribution("nvidia-cuda-runtime-cu12")
    ctypes.CDLL(str(runtime.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))
    from xformers import ops

    if not hasattr(ops, "memory_efficient_attention"):
        raise ImportError("this release of xformers has no attention kernels")
    return ops


def _math_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All four tensors are [crops, tokens, heads, head width]. Unlike `attend_dense`, this fits at a recipe's size."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ v.float()).to(v.dtype).transpose(1, 2)


def _crop_lengths(groups: Groups) -> list[int]:
    lengths = []
    for crops, tokens in groups:
        lengths += [tokens] * crops
    return lengths
