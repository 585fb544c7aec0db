"""Block masks for the student's global crops."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.views import MasksConfig

MAX_ASPECT = 1 / 0.3
_ATTEMPTS = 10


class Masks(NamedTuple):
    """`patch_indices` is padded to a length that stays the same from step to step, so that nothing compiles again."""

    mask: Tensor  # bool [crops, P]
    patch_indices: Tensor  # [capacity]: the hidden patches, as positions in `hidden.flatten()`
    weights: Tensor  # [capacity]: their weights in the iBOT term; 0 for padding


def index_masks(mask: np.ndarray, capacity: int) -> Masks:
    crops, patches = mask.shape
    found = np.flatnonzero(mask)
    patch_indices, weights = np.zeros(capacity, dtype=np.int64), np.zeros(capacity, dtype=np.float32)
    patch_indices[: len(found)] = found
    weights[: len(found)] = 1 / (crops * mask.sum(1)[found // patches])
    return Masks(torch.from_numpy(mask), torch.from_numpy(patch_indices), torch.from_numpy(weights))


def draw_masks(config: MasksConfig, crops: int, side: int, rng: np.random.Generator) -> Masks:
    patches = side * side
    mask = np.zeros((crops, side, side), dtype=bool)
    if config.kind == "exact" and config.share == config.ratio[0] == 1:
        mask[:] = True
    elif config.kind == "independent":
        for crop in np.flatnonzero(rng.random(crops) < config.share):
            _add_blocks(
                mask[crop], patches * rng.uniform(config.ratio[0], config.ratio[1]), (side // 3) ** 2, patches, rng
            )
    else:
        edges = _slice_edges(config, crops)
        for crop, low, high in zip(rng.permutation(crops), edges[:-1], edges[1:], strict=False):
            wanted = int(patches * (high if config.kind == "exact" else rng.uniform(low, high)))
            _add_blocks(mask[crop], wanted, 4, patches // 2, rng)
            if config.kind == "exact":
                free = np.flatnonzero(~mask[crop])
                mask[crop].flat[rng.permutation(free)[: wanted - (patches - len(free))]] = True
    capacity = mask_capacity(config, crops, patches)
    return index_masks(mask.reshape(crops, patches), capacity if mask.sum() <= capacity else mask.size)


def expected_masked(config: MasksConfig, crops: int, patches: int) -> float:
    """The number of patches that a micro-batch's masks aim to hide, on average."""
    if config.kind == "exact":
        return _top_of_ladder(config, crops, patches)
    return crops * patches * config.share * sum(config.ratio) / 2


def mask_capacity(config: MasksConfig, crops: int, patches: int) -> int:
    """Room for a micro-batch's masked patches."""
    low, high = config.ratio
    if config.kind == "independent":
        # Six deviations above the mean. The rare draw that exceeds this gets a longer list, and nothing is lost.
        mean = config.share * (low + high) / 2
        variance = config.share * (low * low + low * high + high * high) / 3 - mean**2
        needed = patches * min(crops * high, crops * mean + 6 * math.sqrt(crops * max(variance, 0)))
    else:
        needed = _top_of_ladder(config, crops, patches)
    return max(math.ceil(needed / 8), 1) * 8


def _top_of_ladder(config: MasksConfig, crops: int, patches: int) -> int:
    return sum(int(patches * edge) for edge in _slice_edges(config, crops)[1:])


def _slice_edges(config: MasksConfig, crops: int) -> np.ndarray:
    return np.linspace(config.ratio[0], config.ratio[1], int(config.share * crops) + 1)


def _add_blocks(mask: np.ndarray, wanted: float, least_area: int, most_new: int, rng: np.random.Generator) -> None:
    """Mask rectangles until `wanted` cells are hidden, or until ten attempts in a row have failed."""
    side, count, failures = len(mask), 0, 0
    while count < wanted and failures < _ATTEMPTS:
        failures += 1
        room = min(wanted - count, most_new)
        area = least_area + (room - least_area) * rng.random()
        aspect = MAX_ASPECT ** (2 * rng.random() - 1)
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if rows >= side or columns >= side:
            continue
        top, left = int(rng.random() * (side - rows + 1)), int(rng.random() * (side - columns + 1))
        block = mask[top : top + rows, left : left + columns]
        new = block.size - int(np.count_nonzero(block))
        if 0 < new <= room:
            block[:] = True
            count, failures = count + new, 0
