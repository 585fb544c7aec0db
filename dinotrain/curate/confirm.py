"""Checks the pairs that the search takes for copies against their pixels. Only those images are read again."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.curate.detail import SIDE, Match, match
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.inference.views import Viewing

_LEAST_OVERALL, _LEAST_DETAIL, _CERTAIN_DETAIL = 0.96, 0.75, 0.985
# A test image that stays spoils a score, so a caption on it, or detail lost to a small JPEG, must not save it.
_LEAST_OVERALL_EXCLUDED, _CERTAIN_COARSE_EXCLUDED = 0.8, 0.99
_CROWD_WEIGHT = 0.5
_PAIRS_AT_ONCE, _IMAGES_AT_ONCE = 512, 64


@dataclass(frozen=True)
class PixelCheck:
    sets: list[Source]  # the pool, and then the excluded sets
    viewing: Viewing
    turns: bool

    def confirmed(self, number: int, candidates: np.ndarray) -> np.ndarray:
        """Each row has an image of that set, its supposed copy in the pool, and its 32nd neighbour there or -1."""
        parts = [candidates[:0]]
        for first in range(0, len(candidates), _PAIRS_AT_ONCE):
            rows = candidates[first : first + _PAIRS_AT_ONCE]
            parts.append(rows[self._are_copies(number, rows).numpy()])
        return np.concatenate(parts)

    def _are_copies(self, number: int, rows: np.ndarray) -> Tensor:
        is_excluded = number > 0
        queries = self._thumbnails(self.sets[number], rows[:, 0])
        found = self._match(queries, rows[:, 1])
        least_overall = _LEAST_OVERALL_EXCLUDED if is_excluded else _LEAST_OVERALL
        are_copies = (found.overall >= least_overall) & (found.detail >= _LEAST_DETAIL)
        # Where unrelated images share much detail, as all trousers do, a copy must share more.
        doubtful = are_copies & (found.detail < _CERTAIN_DETAIL) & torch.from_numpy(rows[:, 2] >= 0)
        if doubtful.any():
            crowd = self._match(queries[doubtful], rows[doubtful.numpy(), 2])
            are_copies[doubtful] = found.detail[doubtful] >= _LEAST_DETAIL + _CROWD_WEIGHT * crowd.detail
        if is_excluded:
            are_copies |= found.coarse >= _CERTAIN_COARSE_EXCLUDED
        return are_copies

    def _match(self, queries: Tensor, in_pool: np.ndarray) -> Match:
        return match(queries, self._thumbnails(self.sets[0], in_pool), self.turns)

    def _thumbnails(self, source: Source, ids: np.ndarray) -> Tensor:
        """Many bands are averaged into three."""
        viewing = replace(self.viewing, size=SIDE, share=1.0, stretches=True)
        distinct, places = np.unique(ids, return_inverse=True)
        parts = []
        for first in range(0, len(distinct), _IMAGES_AT_ONCE):
            views = viewing.read(source, distinct[first : first + _IMAGES_AT_ONCE].tolist())
            if views.problems:
                raise UserError(f"an image that was embedded cannot be read now: {views.problems[0]}")
            channels = min(views.pixels.shape[1], 3)
            parts.append(F.adaptive_avg_pool3d(views.pixels.float(), (channels, SIDE, SIDE)))
        return torch.cat(parts)[places]
