"""Hierarchical k-means with resampling, and balanced sampling from the top down."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from dinotrain.config.schema.curation import DINOV3_LEVELS, HIERARCHIES, BalanceConfig
from dinotrain.curate.clusters import Level, cluster, share_out
from dinotrain.curate.spread import spread
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Work, loaded
from dinotrain.errors import UserError

_CENTROIDS_PER_IMAGE = 8  # how much more an upper level takes in one piece; only so does it even out across all of it
_MOST_CENTROIDS_REPEATED = 1024  # chance matters where clusters are few, and there a level is cheap
_HIERARCHIES_PER_FIRST_LEVEL = 8  # it costs more than all the levels above it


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


def check_hierarchies(settings: BalanceConfig, images: int) -> None:
    sizes = level_sizes(settings, images)
    if (settings.hierarchies or 1) > 1 and _built_once(sizes) == len(sizes):
        raise UserError(
            f"balance.hierarchies={settings.hierarchies} repeats the levels above one of at most "
            f"{_MOST_CENTROIDS_REPEATED:,} clusters, and {sizes} has none. Add one to balance.levels, or leave it out"
        )


def check_sampling(settings: BalanceConfig, images: int) -> None:
    if settings.sampling == "spread" and images > settings.split_size:
        raise UserError(
            f"balance.sampling=spread holds the pool in one piece, and its {images:,} images are more than "
            f"balance.split_size={settings.split_size}. Use balance.sampling=random, or raise that limit; "
            "the time then grows with size times the pool"
        )


def _built_once(sizes: Sequence[int]) -> int:
    return 1 + sum(size > _MOST_CENTROIDS_REPEATED for size in sizes[:-1])


def balance(work: Work, images: Vectors, settings: BalanceConfig, size: int) -> Balanced:
    """Which clusters form is luck where they are few, and decides much. So several hierarchies vote."""
    check_sampling(settings, images.count)
    hierarchies, sizes = settings.hierarchies or HIERARCHIES, level_sizes(settings, images.count)
    is_whole = images.count <= settings.split_size
    is_small = is_whole and len(sizes) > 1 and sizes[0] <= _MOST_CENTROIDS_REPEATED
    firsts = math.ceil(hierarchies / _HIERARCHIES_PER_FIRST_LEVEL) if is_small else 1
    stages = [work, *_reseeded(work, "first", firsts - 1, work.rng(5))]
    built = [build_levels(stage, images, settings) for stage in stages]
    others = [
        _other_tops(stage, images, settings, levels, len(share) - 1)
        for stage, levels, share in zip(stages, built, np.array_split(range(hierarchies), firsts), strict=True)
    ]
    if is_whole and settings.sampling != "random":
        rest = [levels[: -len(upper)] + upper for levels, own in zip(built, others, strict=True) for upper in own]
        return _spread_out(work, images, built + rest, size)
    selections = [sample(stage, levels, size, own) for stage, levels, own in zip(stages, built, others, strict=True)]
    return _merged(work, built[0], selections) if firsts > 1 else selections[0]


def _reseeded(work: Work, name: str, count: int, rng: np.random.Generator) -> list[Work]:
    seeds = rng.integers(2**63, size=count)
    return [replace(work.within(f"{name}{number}"), seed=int(seed)) for number, seed in enumerate(seeds)]


def _other_tops(
    work: Work, images: Vectors, settings: BalanceConfig, levels: list[Level], count: int
) -> list[list[Level]]:
    shared = _built_once([level.size for level in levels])
    stages = _reseeded(work, "hierarchy", count if shared < len(levels) else 0, work.rng(4))
    return [build_levels(stage, images, settings, levels[:shared])[shared:] for stage in stages]


def _spread_out(work: Work, images: Vectors, hierarchies: Sequence[list[Level]], size: int) -> Balanced:
    """The first hierarchy's clusters are the ones reported."""

    def tops_by_id(levels: list[Level]) -> np.ndarray:
        ids, clusters = levels[0].all_members()
        return _tops(levels)[clusters[ids.argsort()]]

    def draw() -> np.ndarray:
        rows, tops = np.concatenate(list(images)), np.stack([tops_by_id(levels) for levels in hierarchies])
        order = rows["id"].argsort()
        points = torch.from_numpy(rows["vector"][order]).to(work.device)
        taken = spread(points, torch.from_numpy(tops).to(work.device), size, work.rng(7))
        return np.stack([rows["id"][order[taken]], tops[0, taken]])

    return _described(work, hierarchies[0], work.once(f"spread{size}", draw))


def _merged(work: Work, levels: list[Level], selections: Sequence[Balanced]) -> Balanced:
    """An image is taken with the share of the selections that hold it, evenly along the clusters of `levels`."""

    def draw() -> np.ndarray:
        rng, (ids, clusters) = work.rng(6), levels[0].all_members()
        tops = _tops(levels)[clusters]
        order = np.lexsort((rng.random(len(ids)), clusters, tops))
        is_taken = _rounded_mean([np.isin(ids[order], one.ids) for one in selections], rng) > 0
        return np.stack([ids, tops])[:, np.sort(order[is_taken])]

    ids, tops = work.once(f"merged{len(selections[0].ids)}", draw)
    return selections[0]._replace(ids=ids, tops=tops)


def build_levels(work: Work, images: Vectors, settings: BalanceConfig, lowest: Sequence[Level] = ()) -> list[Level]:
    levels = list(lowest)
    for number, size in list(enumerate(level_sizes(settings, images.count)))[len(lowest) :]:
        split_size = settings.split_size * (_CENTROIDS_PER_IMAGE if levels else 1)
        resamplings = settings.resamplings if levels or images.count <= split_size else 0  # as published
        points = levels[-1].centroids if levels else images
        levels.append(cluster(work.within(f"level{number + 1}"), points, size, split_size, resamplings))
    return levels


def sample(work: Work, levels: list[Level], size: int, other_tops: Sequence[Sequence[Level]] = ()) -> Balanced:
    """`other_tops` are other versions of the last levels."""

    def draw() -> np.ndarray:
        rng, counts = work.rng(2), _counts(levels[1:], levels[0].counts())
        shared = len(levels) - (len(other_tops[0]) if other_tops else 0)
        votes = []
        for upper in (levels[shared:], *other_tops):
            own = _counts(upper, counts[shared - 1])
            votes.append(_handed_down(share_out(size, own[-1], rng), upper, own, rng))
        quotas = _rounded_mean(votes, rng) if other_tops else votes[0]
        ids, clusters = levels[0].draw(_handed_down(quotas, levels[1:shared], counts[:shared], rng), rng)
        return np.stack([ids, _tops(levels)[clusters]])

    return _described(work, levels, work.once(f"sample{size}", draw))


def _described(work: Work, levels: list[Level], drawn: np.ndarray) -> Balanced:
    ids, tops = drawn
    before = work.once("before", lambda: _counts(levels[1:], levels[0].counts())[-1])
    return Balanced(ids, tops, before, [level.size for level in levels])


def _tops(levels: Sequence[Level]) -> np.ndarray:
    """For each cluster of the first level, the one on the last that holds it."""
    tops = np.arange(levels[-1].size)
    for level, below in zip(levels[:0:-1], levels[-2::-1], strict=True):
        tops, above = np.zeros(below.size, np.int64), tops
        for children, parents in loaded(level.members):
            tops[children] = above[parents]
    return tops


def _counts(levels: Sequence[Level], below: np.ndarray) -> list[np.ndarray]:
    """The images in each cluster of the level below these, and of each of them."""
    return list(accumulate(levels, lambda counts, level: level.counts(counts), initial=below))


def _handed_down(
    quotas: np.ndarray, levels: Sequence[Level], counts: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """From the quotas of the last of `levels` to those of the level below the first."""
    for level, sizes in zip(levels[::-1], counts[-2::-1], strict=True):
        quotas, above = np.zeros_like(sizes), quotas
        for parent, children in level.families():
            quotas[children] = share_out(above[parent], sizes[children], rng)
    return quotas


def _rounded_mean(votes: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Each is rounded up with the probability of its fraction, and the sum stays exact."""
    return np.diff((np.sum(votes, axis=0).cumsum() + rng.integers(len(votes))) // len(votes), prepend=0)
