"""Checks by their pixels whether the pairs that the search has found are really copies.

No model takes part, so a weak backbone cannot turn unrelated images into copies. Only the images of these pairs are
read again.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.inference.views import Viewing

# Thresholds on the correlations in `Match`.
_MIN_OVERALL = 0.96
_MIN_DETAIL = 0.75
_CERTAIN_DETAIL = 0.985
_BASELINE_WEIGHT = 0.5  # `_MIN_DETAIL` rises by this share of the detail that an unrelated neighbour has in common
# A test image that stays in the pool spoils a score. These looser thresholds still catch one that has gained a
# caption, or lost its detail to a small JPEG.
_MIN_OVERALL_EXCLUDED = 0.8
_CERTAIN_COARSE_EXCLUDED = 0.99

SIDE = 48  # of the thumbnails that are compared
_COARSE_SIDE = 12
_INNER = 0.8  # the share of each side that is compared, which leaves out borders and a tilted copy's corners
_ALIGNMENTS = ((12, 4), (24, 4), (SIDE, 2))  # a thumbnail's side, and the Gauss-Newton steps at that side
_MAX_DISTORTION = 0.35  # of each entry of the affine map, in units of half the image's side
_DETAIL_WINDOW = 9  # in pixels; whatever varies more slowly than this does not count as detail
_TINY = 1e-12
_PAIRS_AT_ONCE = 512
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class PixelCheck:
    sets: list[Source]  # the pool, and then the excluded sets
    viewing: Viewing
    turns: bool  # whether mirrored and rotated images count as copies

    def keep_copies(self, set_index: int, candidates: np.ndarray) -> np.ndarray:
        """Return the rows of `candidates` [pairs, 3] that are copies.

        A row holds an image of `sets[set_index]`, its supposed copy in the pool, and an unrelated neighbour in the
        pool that serves as a baseline, or -1.
        """
        parts = [candidates[:0]]
        for first in range(0, len(candidates), _PAIRS_AT_ONCE):
            rows = candidates[first : first + _PAIRS_AT_ONCE]
            parts.append(rows[self._are_copies(set_index, rows).numpy()])
        return np.concatenate(parts)

    def _are_copies(self, set_index: int, rows: np.ndarray) -> Tensor:
        query_ids, copy_ids, baseline_ids = rows.T
        is_excluded_set = set_index > 0
        queries = self._thumbnails(self.sets[set_index], query_ids)
        found = self._match_with_pool(queries, copy_ids)
        min_overall = _MIN_OVERALL_EXCLUDED if is_excluded_set else _MIN_OVERALL
        are_copies = (found.overall >= min_overall) & (found.detail >= _MIN_DETAIL)
        # Where unrelated images share much detail, as all photographs of trousers do, a copy must share more.
        doubtful = are_copies & (found.detail < _CERTAIN_DETAIL) & torch.from_numpy(baseline_ids >= 0)
        if doubtful.any():
            baseline = self._match_with_pool(queries[doubtful], baseline_ids[doubtful.numpy()])
            are_copies[doubtful] = found.detail[doubtful] >= _MIN_DETAIL + _BASELINE_WEIGHT * baseline.detail
        if is_excluded_set:
            are_copies |= found.coarse >= _CERTAIN_COARSE_EXCLUDED
        return are_copies

    def _match_with_pool(self, queries: Tensor, pool_ids: np.ndarray) -> "Match":
        return match(queries, self._thumbnails(self.sets[0], pool_ids), self.turns)

    def _thumbnails(self, source: Source, ids: np.ndarray) -> Tensor:
        """Read images as [ids, C, SIDE, SIDE]. More than three bands are averaged into three."""
        viewing = replace(self.viewing, size=SIDE, share=1.0, stretches=True)
        distinct, positions = np.unique(ids, return_inverse=True)
        parts = []
        for first in range(0, len(distinct), _IMAGES_AT_ONCE):
            views = viewing.read(source, distinct[first : first + _IMAGES_AT_ONCE].tolist())
            if views.problems:
                raise UserError(f"an image that was embedded cannot be read now: {views.problems[0]}")
            channels = min(views.pixels.shape[1], 3)
            parts.append(F.adaptive_avg_pool3d(views.pixels.float(), (channels, SIDE, SIDE)))
        return torch.cat(parts)[positions]


class Match(NamedTuple):
    """Three correlations for each pair of images."""

    overall: Tensor  # of the brightness
    detail: Tensor  # of the high frequencies
    coarse: Tensor  # of the unaligned brightness, at a size that survives resizing and compression


def match(first: Tensor, second: Tensor, turns: bool) -> Match:
    """Compare pairs of thumbnails [pairs, C, SIDE, SIDE], after aligning `second` with `first`."""
    are_equal = (first == second).flatten(1).all(1)  # blank images have no correlation, but may be equal
    first = _standardise(first)
    second = _standardise(second)
    if turns:
        second = _best_orientation(first, second)
    coarse = _cosine(_coarse(first), _coarse(second))
    second = _warp(second, _estimate_affine(_brightness(first), _brightness(second)))
    first = _warp(first, _identity_affine(first))
    overall = _cosine(_brightness(first), _brightness(second))
    detail = _cosine(_detail(first), _detail(second))
    return Match(overall.masked_fill(are_equal, 1), detail.masked_fill(are_equal, 1), coarse)


def _best_orientation(first: Tensor, second: Tensor) -> Tensor:
    """Mirror or rotate each image of `second` so that it is most like its partner in `first`."""
    rotations = [second.rot90(turns, (2, 3)) for turns in (1, 2, 3)]
    options = torch.stack([second, second.flip(3), *rotations])
    target = F.adaptive_avg_pool2d(first, 8)
    similarities = torch.stack([_cosine(target, F.adaptive_avg_pool2d(option, 8)) for option in options])
    return options[similarities.argmax(0), torch.arange(len(first))]


def _estimate_affine(fixed: Tensor, moving: Tensor) -> Tensor:
    """Find the affine maps [pairs, 2, 3] that align `moving` with `fixed`, by Lucas-Kanade from coarse to fine."""
    identity = affine = _identity_affine(fixed)
    for side, steps in _ALIGNMENTS:
        target = _standardise(_warp(F.adaptive_avg_pool2d(fixed, side), identity))
        image = F.adaptive_avg_pool2d(moving, side)
        along = torch.linspace(-_INNER, _INNER, side)
        y, x = torch.meshgrid(along, along, indexing="ij")
        dy, dx = torch.gradient(target[:, 0], spacing=2 * _INNER / (side - 1), dim=(1, 2))
        jacobian = torch.stack([dx * x, dx * y, dx, dy * x, dy * y, dy], 1).flatten(2)
        hessian = jacobian @ jacobian.mT + torch.eye(6)  # stripes alone would leave it singular
        solver = torch.linalg.solve(hessian, jacobian)
        for _ in range(steps):
            error = (target - _standardise(_warp(image, affine))).flatten(1)
            affine = affine + (solver @ error[:, :, None]).view(-1, 2, 3)
            affine = identity + (affine - identity).clamp(-_MAX_DISTORTION, _MAX_DISTORTION)
    return affine


def _identity_affine(images: Tensor) -> Tensor:
    return torch.eye(2, 3).expand(len(images), 2, 3)


def _warp(images: Tensor, affine: Tensor) -> Tensor:
    """Sample the inner part of each image through its affine map."""
    inner = affine * torch.tensor([_INNER, _INNER, 1])
    grid = F.affine_grid(inner, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode="bilinear", padding_mode="border", align_corners=False)


def _standardise(images: Tensor) -> Tensor:
    centred = images - images.mean((2, 3), keepdim=True)
    return centred / (centred.square().mean((1, 2, 3), keepdim=True).sqrt() + _TINY)


def _brightness(images: Tensor) -> Tensor:
    return _standardise(images.mean(1, keepdim=True))


def _coarse(images: Tensor) -> Tensor:
    return _brightness(F.adaptive_avg_pool2d(images, _COARSE_SIDE))


def _detail(images: Tensor) -> Tensor:
    """Return the high frequencies at an even local contrast, so that a strong outline cannot dominate."""
    detail = images - _box_filter(images)
    energy = _box_filter(detail.square().mean(1, keepdim=True))
    return detail / (energy + 0.1 * energy.mean((2, 3), keepdim=True) + _TINY).sqrt()


def _box_filter(images: Tensor) -> Tensor:
    """Blur with a box of `_DETAIL_WINDOW` pixels, as two matrix products."""
    offsets = torch.arange(SIDE)
    box = ((offsets[:, None] - offsets).abs() <= _DETAIL_WINDOW // 2).float()
    box /= box.sum(1, keepdim=True)
    return box @ images @ box.T


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return F.cosine_similarity(first.flatten(1), second.flatten(1))
