"""The student's own randomness. It is drawn on the CPU and handed in, so a recomputed block or a resume repeats it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.kernels.attention import Groups
from dinotrain.kernels.rows import Subset


class Noise(NamedTuple):
    """Each list has one tensor per crop size. The axis of length 2 is a block's two branches."""

    kept: list[Tensor] | None = None  # [depth, 2, crops kept]: the crops that run each branch, in rising order
    scales: list[Tensor] | None = None  # [depth, 2, crops]: factor on each branch's output; 0 if dropped
    rope_scales: Tensor | None = None  # [depth, crop sizes]
    rope_moves: Tensor | None = None  # [depth, crop sizes, (shift, factor), (y, x)]

    def of_size(self, index: int) -> "Noise":
        own = slice(index, index + 1)
        ropes = (None if one is None else one[:, own] for one in (self.rope_scales, self.rope_moves))
        return Noise(self.kept and self.kept[own], self.scales and self.scales[own], *ropes)


class Branch(NamedTuple):
    """Stochastic depth for one residual branch, in tokens."""

    subset: Subset | None = None  # the tokens that run it; None for all
    scale: Tensor | None = None  # [tokens, 1]


def kept_count(crops: int, rate: float) -> int:
    return max(int(crops * (1 - rate)), 1)


def draw_noise(spec: BackboneSpec, crop_counts: Sequence[int], rng: np.random.Generator) -> Noise:
    kept = scales = rope_scales = rope_moves = None
    if spec.drop_path and spec.drop_path_kind == "subset":
        kept, scales = [], []
        for crops in crop_counts:
            count = kept_count(crops, spec.drop_path)
            chosen = rng.random((spec.blocks, 2, crops)).argsort(-1)[..., :count]
            kept.append(torch.from_numpy(np.sort(chosen, -1)))
            scales.append(torch.zeros(spec.blocks, 2, crops).scatter_(2, kept[-1], crops / count))
    elif spec.drop_path:
        survival = 1 - np.linspace(0, spec.drop_path, spec.blocks)[:, None, None]
        draws = (rng.random((spec.blocks, 2, crops)) for crops in crop_counts)
        scales = [torch.from_numpy((draw < survival) / survival).float() for draw in draws]
    if spec.rope_rescale != 1:
        reach = math.log(spec.rope_rescale)
        rope_scales = torch.from_numpy(np.exp(rng.uniform(-reach, reach, (spec.blocks, len(crop_counts))))).float()
    if spec.rope_shift or spec.rope_jitter != 1:
        shifts, powers = rng.uniform(-1, 1, (2, spec.blocks, len(crop_counts), 2))
        rope_moves = torch.from_numpy(np.stack([spec.rope_shift * shifts, spec.rope_jitter**powers], 2)).float()
    return Noise(kept, scales, rope_scales, rope_moves)


def running_groups(noise: Noise, groups: Groups) -> Groups:
    """The crops that run a branch; their number is the same in every branch."""
    if noise.kept is None:
        return groups
    return tuple((kept.shape[-1], tokens) for kept, (_, tokens) in zip(noise.kept, groups, strict=True))


def plan_branches(noise: Noise, groups: Groups, depth: int) -> list[tuple[Branch, Branch]]:
    """Spread the draws from crops to tokens, for all blocks at once."""
    if noise.scales is None:
        return [(Branch(), Branch())] * depth
    per_token = [
        scale[..., None].expand(-1, -1, -1, tokens).flatten(2)
        for scale, (_, tokens) in zip(noise.scales, groups, strict=True)
    ]
    scales = torch.cat(per_token, dim=2)[..., None]
    subsets = None
    if noise.kept is not None:
        inside = scales != 0
        places = (inside[..., 0].cumsum(2, dtype=torch.int32) - 1).clamp_min_(0)  # kept crops are in rising order
        subsets = Subset(_token_rows(noise.kept, groups), places, inside)

    def branch(block: int, side: int) -> Branch:
        return Branch(subsets and Subset(*(part[block, side] for part in subsets)), scales[block, side])

    return [(branch(block, 0), branch(block, 1)) for block in range(depth)]


def _token_rows(kept: list[Tensor], groups: Groups) -> Tensor:
    parts, first = [], 0
    for chosen, (crops, tokens) in zip(kept, groups, strict=True):
        parts.append(
            (chosen[..., None] * tokens + torch.arange(first, first + tokens, device=chosen.device)).flatten(2)
        )
        first += crops * tokens
    return torch.cat(parts, dim=2)
