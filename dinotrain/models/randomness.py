"""The random draws of the student's forward pass: drop path and the augmentation of RoPE's coordinates.

They are drawn on the CPU and passed in as tensors, so activation checkpointing and a resumed run repeat them exactly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.block_cost import kept_count
from dinotrain.config.network import BackboneSpec


class ForwardRandomness(NamedTuple):
    """Each list has one tensor for each crop size. An axis of length 2 stands for a block's two residual branches."""

    kept: list[Tensor] | None = None  # [blocks, 2, kept crops]: the crops that run each branch, in ascending order
    scales: list[Tensor] | None = None  # [blocks, 2, crops]: the factor on each branch's output; 0 if it is dropped
    rope_scales: Tensor | None = None  # [blocks, crop sizes]
    rope_moves: Tensor | None = None  # [blocks, crop sizes, (shift, factor), (y, x)]

    def for_crop_size(self, index: int) -> "ForwardRandomness":
        size = slice(index, index + 1)
        return ForwardRandomness(
            kept=None if self.kept is None else self.kept[size],
            scales=None if self.scales is None else self.scales[size],
            rope_scales=None if self.rope_scales is None else self.rope_scales[:, size],
            rope_moves=None if self.rope_moves is None else self.rope_moves[:, size],
        )


def draw_randomness(spec: BackboneSpec, crop_counts: Sequence[int], rng: np.random.Generator) -> ForwardRandomness:
    """`crop_counts` has the number of crops of each size in one micro-batch."""
    kept = scales = rope_scales = rope_moves = None
    if spec.drop_path and spec.drop_path_kind == "subset":
        kept, scales = _draw_subsets(spec, crop_counts, rng)
    elif spec.drop_path:
        scales = _draw_independent_drops(spec, crop_counts, rng)

    sizes = len(crop_counts)
    if spec.rope_rescale != 1:
        log_limit = math.log(spec.rope_rescale)
        rope_scales = torch.from_numpy(np.exp(rng.uniform(-log_limit, log_limit, (spec.blocks, sizes)))).float()
    if spec.rope_shift or spec.rope_jitter != 1:
        shifts, powers = rng.uniform(-1, 1, (2, spec.blocks, sizes, 2))
        rope_moves = torch.from_numpy(np.stack([spec.rope_shift * shifts, spec.rope_jitter**powers], 2)).float()
    return ForwardRandomness(kept, scales, rope_scales, rope_moves)


def _draw_subsets(
    spec: BackboneSpec, crop_counts: Sequence[int], rng: np.random.Generator
) -> tuple[list[Tensor], list[Tensor]]:
    """Keep a fixed number of crops in every branch, so that the others' work can be skipped at a constant shape."""
    all_kept = []
    all_scales = []
    for crops in crop_counts:
        count = kept_count(crops, spec.drop_path)
        chosen = rng.random((spec.blocks, 2, crops)).argsort(-1)[..., :count]
        kept = torch.from_numpy(np.sort(chosen, -1))
        all_kept.append(kept)
        all_scales.append(torch.zeros(spec.blocks, 2, crops).scatter_(2, kept, crops / count))
    return all_kept, all_scales


def _draw_independent_drops(spec: BackboneSpec, crop_counts: Sequence[int], rng: np.random.Generator) -> list[Tensor]:
    """Drop each crop independently, at a rate that rises from 0 in the first block to `drop_path` in the last."""
    survival = 1 - np.linspace(0, spec.drop_path, spec.blocks)[:, None, None]
    all_scales = []
    for crops in crop_counts:
        survives = rng.random((spec.blocks, 2, crops)) < survival
        all_scales.append(torch.from_numpy(survives / survival).float())
    return all_scales
