"""Draws the block masks that hide patches of the student's global crops, for the iBOT loss."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.views import MasksConfig

_MAX_BLOCK_ASPECT = 1 / 0.3
_ATTEMPTS = 10


class Masks(NamedTuple):
    """The masks of a micro-batch. The list of masked patches is padded to a fixed length, which avoids recompiling."""

    mask: Tensor  # bool [crops, P]
    patch_indices: Tensor  # [capacity]: the masked patches, as indices into `mask.flatten()`
    weights: Tensor  # [capacity]: their weights in the iBOT term; 0 for padding


def index_masks(mask: np.ndarray, capacity: int) -> Masks:
    """List the masked patches of `mask` [crops, P]. The weights give each masked crop the same share of the loss."""
    crops, patches = mask.shape
    masked = np.flatnonzero(mask)
    patch_indices = np.zeros(capacity, dtype=np.int64)
    patch_indices[: len(masked)] = masked
    weights = np.zeros(capacity, dtype=np.float32)
    weights[: len(masked)] = 1 / (crops * mask.sum(1)[masked // patches])
    return Masks(torch.from_numpy(mask), torch.from_numpy(patch_indices), torch.from_numpy(weights))


def draw_masks(config: MasksConfig, crops: int, side: int, rng: np.random.Generator) -> Masks:
    """Draw the masks of `crops` global crops, each of `side` by `side` patches."""
    patches = side * side
    mask = np.zeros((crops, side, side), dtype=bool)
    if config.kind == "exact" and config.share == config.ratio[0] == 1:
        mask[:] = True
    elif config.kind == "independent":
        _mask_independently(mask, config, rng)
    else:
        _mask_stratified(mask, config, rng)
    capacity = mask_capacity(config, crops, patches)
    if mask.sum() > capacity:
        capacity = mask.size
    return index_masks(mask.reshape(crops, patches), capacity)


def _mask_independently(mask: np.ndarray, config: MasksConfig, rng: np.random.Generator) -> None:
    """Each crop draws for itself whether it is masked, and by what ratio."""
    crops, side, _ = mask.shape
    patches = side * side
    for crop in np.flatnonzero(rng.random(crops) < config.share):
        wanted = patches * rng.uniform(config.ratio[0], config.ratio[1])
        _add_blocks(mask[crop], wanted, min_area=(side // 3) ** 2, max_area=patches, rng=rng)


def _mask_stratified(mask: np.ndarray, config: MasksConfig, rng: np.random.Generator) -> None:
    """A fixed number of crops is masked, and each takes its ratio from another interval of `config.ratio`."""
    crops, side, _ = mask.shape
    patches = side * side
    is_exact = config.kind == "exact"
    edges = _ratio_edges(config, crops)
    for crop, low, high in zip(rng.permutation(crops), edges[:-1], edges[1:], strict=False):
        ratio = high if is_exact else rng.uniform(low, high)
        wanted = int(patches * ratio)
        _add_blocks(mask[crop], wanted, min_area=4, max_area=patches // 2, rng=rng)
        if is_exact:  # single patches make up for what the blocks have left
            unmasked = np.flatnonzero(~mask[crop])
            shortfall = wanted - (patches - len(unmasked))
            mask[crop].flat[rng.permutation(unmasked)[:shortfall]] = True


def expected_masked(config: MasksConfig, crops: int, patches: int) -> float:
    """Return the number of patches that a micro-batch's masks aim to hide, on average."""
    if config.kind == "exact":
        return _max_masked(config, crops, patches)
    return crops * patches * config.share * sum(config.ratio) / 2


def mask_capacity(config: MasksConfig, crops: int, patches: int) -> int:
    """Return the length to which a micro-batch's list of masked patches is padded. It is a multiple of 8."""
    low, high = config.ratio
    if config.kind == "independent":
        # Allow six standard deviations above the mean. The rare draw that exceeds this gets a longer list.
        mean = config.share * (low + high) / 2
        variance = config.share * (low * low + low * high + high * high) / 3 - mean**2
        needed = patches * min(crops * high, crops * mean + 6 * math.sqrt(crops * max(variance, 0)))
    else:
        needed = _max_masked(config, crops, patches)
    return max(math.ceil(needed / 8), 1) * 8


def _max_masked(config: MasksConfig, crops: int, patches: int) -> int:
    """Return the number of masked patches if each crop takes the upper end of its interval."""
    return sum(int(patches * edge) for edge in _ratio_edges(config, crops)[1:])


def _ratio_edges(config: MasksConfig, crops: int) -> np.ndarray:
    """Divide `config.ratio` into one interval for each masked crop, and return the intervals' edges."""
    return np.linspace(config.ratio[0], config.ratio[1], int(config.share * crops) + 1)


def _add_blocks(mask: np.ndarray, wanted: float, min_area: int, max_area: int, rng: np.random.Generator) -> None:
    """Mask random rectangles until `wanted` patches are hidden, or until ten attempts in a row have failed."""
    side = len(mask)
    masked = 0
    failures = 0
    while masked < wanted and failures < _ATTEMPTS:
        failures += 1
        room = min(wanted - masked, max_area)
        area = min_area + (room - min_area) * rng.random()
        aspect = _MAX_BLOCK_ASPECT ** (2 * rng.random() - 1)
        rows = round(math.sqrt(area * aspect))
        columns = round(math.sqrt(area / aspect))
        if rows >= side or columns >= side:
            continue
        top = int(rng.random() * (side - rows + 1))
        left = int(rng.random() * (side - columns + 1))
        block = mask[top : top + rows, left : left + columns]
        newly_masked = block.size - int(np.count_nonzero(block))
        if 0 < newly_masked <= room:
            block[:] = True
            masked += newly_masked
            failures = 0
