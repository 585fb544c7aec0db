"""The student's own randomness. It is drawn on the CPU and handed in, so recomputation and resuming repeat it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.network import ViTSpec
from dinotrain.kernels.attention import Groups


class Noise(NamedTuple):
    """Each list has one tensor per crop size. The axis of length 2 is a block's two branches."""

    kept: list[Tensor] | None = None  # [depth, 2, crops kept]: the crops that run each branch
    scales: list[Tensor] | None = None  # [depth, 2, crops that run]: factor on each branch's output
    rope_scales: Tensor | None = None  # [depth, crop sizes]


class Branch(NamedTuple):
    """Stochastic depth for one residual branch, in tokens."""

    rows: Tensor | None = None  # the tokens that run it; None for all
    scale: Tensor | None = None  # [tokens that run, 1]


def kept_count(crops: int, rate: float) -> int:
    return max(int(crops * (1 - rate)), 1)


def draw_noise(spec: ViTSpec, crop_counts: Sequence[int], rng: np.random.Generator) -> Noise:
    kept = scales = rope_scales = None
    if spec.drop_path and spec.drop_path_kind == "subset":
        kept, scales = [], []
        for crops in crop_counts:
            count = kept_count(crops, spec.drop_path)
            chosen = rng.random((spec.depth, 2, crops)).argsort(-1)[..., :count]
            kept.append(torch.from_numpy(np.sort(chosen, -1)))
            scales.append(torch.full(chosen.shape, crops / count))
    elif spec.drop_path:
        survival = 1 - np.linspace(0, spec.drop_path, spec.depth)[:, None, None]
        draws = (rng.random((spec.depth, 2, crops)) for crops in crop_counts)
        scales = [torch.from_numpy((draw < survival) / survival).float() for draw in draws]
    if spec.rope_rescale != 1:
        reach = math.log(spec.rope_rescale)
        rope_scales = torch.from_numpy(np.exp(rng.uniform(-reach, reach, (spec.depth, len(crop_counts))))).float()
    return Noise(kept, scales, rope_scales)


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
    rows = None if noise.kept is None else _token_rows(noise.kept, groups)

    def branch(block: int, side: int) -> Branch:
        return Branch(None if rows is None else rows[block, side], scales[block, side])

    return [(branch(block, 0), branch(block, 1)) for block in range(depth)]


def _token_rows(kept: list[Tensor], groups: Groups) -> Tensor:
    parts, first = [], 0
    for chosen, (crops, tokens) in zip(kept, groups, strict=True):
        parts.append(
            (chosen[..., None] * tokens + torch.arange(first, first + tokens, device=chosen.device)).flatten(2)
        )
        first += crops * tokens
    return torch.cat(parts, dim=2)
