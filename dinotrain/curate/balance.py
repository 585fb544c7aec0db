"""Hierarchical k-means with resampling, and balanced sampling from the top down."""

from typing import NamedTuple

import numpy as np

from dinotrain.config.curation import DINOV3_LEVELS, BalanceConfig
from dinotrain.curate.clusters import Level, cluster, share_out
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Work, loaded
from dinotrain.errors import UserError

_CENTROIDS_PER_IMAGE = 8  # how much more an upper level takes in one piece; only so does it even out across all of it


class Balanced(NamedTuple):
    ids: np.ndarray
    tops: np.ndarray  # each one's cluster on the top level
    before: np.ndarray  # images in each of those clusters
    levels: list[int]


def level_sizes(settings: BalanceConfig, images: int) -> list[int]:
    if settings.levels and settings.preset:
        raise UserError("give balance.levels or balance.preset, not both")
    if not (levels := DINOV3_LEVELS if settings.preset else settings.levels):
        # The paper has 85 images in a cluster. A small pool needs smaller ones to leave room for levels above.
        levels = [max(images // min(max(images // 2000, 10), 85), 1)]
        while len(levels) < 5 and levels[-1] >= 40 and (len(levels) < 3 or levels[-1] > 25_000):
            # Resampling evens out little at five to a cluster, so that is only for the last few.
            levels.append(levels[-1] // (10 if levels[-1] >= 400 else 5))
    if levels[0] > images or any(np.diff(levels) >= 0):
        raise UserError(
            f"the levels {levels} must fall from one to the next, and start at no more than the {images:,} images"
        )
    return levels


def build_levels(work: Work, images: Vectors, settings: BalanceConfig) -> list[Level]:
    levels: list[Level] = []
    for number, size in enumerate(level_sizes(settings, images.count)):
        split_size = settings.split_size * (_CENTROIDS_PER_IMAGE if levels else 1)
        resamplings = settings.resamplings if levels or images.count <= split_size else 0  # as published
        points = levels[-1].centroids if levels else images
        levels.append(cluster(work.within(f"level{number + 1}"), points, size, split_size, resamplings))
    return levels


def sample(work: Work, levels: list[Level], size: int) -> Balanced:
    def count_images() -> list[np.ndarray]:
        counts = [levels[0].counts()]
        for level in levels[1:]:
            counts.append(level.counts(counts[-1]))
        return counts

    def draw() -> np.ndarray:
        rng, counts = work.rng(2), count_images()
        quotas, tops = share_out(size, counts[-1], rng), np.arange(levels[-1].size)
        for level, sizes in zip(levels[:0:-1], counts[-2::-1], strict=True):
            lower_quotas, lower_tops = np.zeros_like(sizes), np.zeros_like(sizes)
            for parent, children in level.families():
                lower_quotas[children] = share_out(quotas[parent], sizes[children], rng)
            for children, parents in loaded(level.members):
                lower_tops[children] = tops[parents]
            quotas, tops = lower_quotas, lower_tops
        ids, clusters = levels[0].draw(quotas, rng)
        return np.stack([ids, tops[clusters]])

    ids, tops = work.once(f"sample{size}", draw)
    return Balanced(ids, tops, work.once("before", lambda: count_images()[-1]), [level.size for level in levels])
