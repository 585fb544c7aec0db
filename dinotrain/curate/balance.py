"""Selects images evenly over concepts: hierarchical k-means with resampling, then sampling from the top level down.

Where clusters are few, chance decides which ones form, and that changes the selection much. So several hierarchies
are built, and they vote.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dinotrain.config.schema.curation import DINOV3_LEVELS, HIERARCHIES, BalanceConfig
from dinotrain.curate.clusters import Level, cluster, share_out
from dinotrain.curate.herding import kernel_herding
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Stream, Work, load_parts
from dinotrain.errors import UserError

# An upper level is clustered in pieces this many times as large as the first level's, so that it can even out the
# density across all of the level below.
_UPPER_SPLIT_FACTOR = 8
# Only levels built on at most this many centroids are repeated. Chance matters most there, and they are cheap.
_MAX_CENTROIDS_REPEATED = 1024
# This many hierarchies share a first level, which costs more than all the levels above it.
_HIERARCHIES_PER_FIRST_LEVEL = 8

Hierarchy = list[Level]  # the first level clusters the images, and each further level the centroids below it


class BalancedSelection(NamedTuple):
    ids: np.ndarray
    tops: np.ndarray  # each selected image's cluster on the top level
    before: np.ndarray  # the number of the pool's images in each top cluster
    levels: list[int]  # the number of clusters on each level


class _Family(NamedTuple):
    """Hierarchies that share their lowest levels."""

    work: Work
    levels: Hierarchy  # the family's first hierarchy
    other_uppers: list[list[Level]]  # for each further hierarchy, the levels that replace the last of `levels`


def balance(work: Work, images: Vectors, settings: BalanceConfig, size: int) -> BalancedSelection:
    """Select `size` images. The reported clusters are those of the first hierarchy. Every rank must call this."""
    check_sampling(settings, images.count)
    families = _build_families(work, images, settings)
    if images.count <= settings.split_size and settings.sampling != "random":
        return _sample_by_herding(work, images, families, size)
    selections = [sample(family.work, family.levels, size, family.other_uppers) for family in families]
    if len(selections) == 1:
        return selections[0]
    return _merge_selections(work, families[0].levels, selections)


def level_sizes(settings: BalanceConfig, images: int) -> list[int]:
    """Return the number of clusters on each level, from the first to the top."""
    if settings.levels and settings.preset:
        raise UserError("give balance.levels or balance.preset, not both")
    levels = DINOV3_LEVELS if settings.preset else settings.levels
    if not levels:
        levels = _default_level_sizes(images)
    if levels[0] > images or any(np.diff(levels) >= 0):
        raise UserError(
            f"the levels {levels} must fall from one to the next, and start at no more than the {images:,} images"
        )
    return levels


def _default_level_sizes(images: int) -> list[int]:
    # The paper has 85 images in a cluster. A small pool needs smaller clusters to leave room for the levels above.
    images_per_cluster = min(max(images // 2000, 10), 85)
    levels = [max(images // images_per_cluster, 1)]
    while len(levels) < 5 and levels[-1] >= 40 and (len(levels) < 3 or levels[-1] > 25_000):
        # Resampling evens out little with five members to a cluster, so only small levels use that.
        members_per_cluster = 10 if levels[-1] >= 400 else 5
        levels.append(levels[-1] // members_per_cluster)
    return levels


def check_hierarchies(settings: BalanceConfig, images: int) -> None:
    sizes = level_sizes(settings, images)
    if (settings.hierarchies or 1) > 1 and _count_shared_levels(sizes) == len(sizes):
        raise UserError(
            f"balance.hierarchies={settings.hierarchies} repeats the levels above one of at most "
            f"{_MAX_CENTROIDS_REPEATED:,} clusters, and {sizes} has none. Add one to balance.levels, or leave it out"
        )


def check_sampling(settings: BalanceConfig, images: int) -> None:
    if settings.sampling == "spread" and images > settings.split_size:
        raise UserError(
            f"balance.sampling=spread holds the pool in one piece, and its {images:,} images are more than "
            f"balance.split_size={settings.split_size}. Use balance.sampling=random, or raise that limit; "
            "the time then grows with size times the pool"
        )


def build_levels(work: Work, images: Vectors, settings: BalanceConfig, lowest: Sequence[Level] = ()) -> Hierarchy:
    """Build a hierarchy. `lowest` holds its first levels, if they exist already."""
    sizes = level_sizes(settings, images.count)
    levels = list(lowest)
    for depth in range(len(lowest), len(sizes)):
        level_work = work.within(f"level{depth + 1}")
        if depth == 0:
            # As published, a first level that is clustered in several pieces is not resampled.
            resamplings = settings.resamplings if images.count <= settings.split_size else 0
            level = cluster(level_work, images, sizes[depth], settings.split_size, resamplings)
        else:
            split_size = settings.split_size * _UPPER_SPLIT_FACTOR
            level = cluster(level_work, levels[-1].centroids, sizes[depth], split_size, settings.resamplings)
        levels.append(level)
    return levels


def _build_families(work: Work, images: Vectors, settings: BalanceConfig) -> list[_Family]:
    hierarchies = settings.hierarchies or HIERARCHIES
    sizes = level_sizes(settings, images.count)
    family_count = 1
    if images.count <= settings.split_size and len(sizes) > 1 and sizes[0] <= _MAX_CENTROIDS_REPEATED:
        family_count = math.ceil(hierarchies / _HIERARCHIES_PER_FIRST_LEVEL)
    family_works = [work, *_with_new_seeds(work, "first", family_count - 1, Stream.FIRST_LEVEL_SEEDS)]

    families = []
    for family_work, members in zip(family_works, np.array_split(range(hierarchies), family_count), strict=True):
        levels = build_levels(family_work, images, settings)
        shared = _count_shared_levels([level.size for level in levels])
        other_uppers = []
        if shared < len(levels):
            for other_work in _with_new_seeds(family_work, "hierarchy", len(members) - 1, Stream.UPPER_LEVEL_SEEDS):
                other_levels = build_levels(other_work, images, settings, lowest=levels[:shared])
                other_uppers.append(other_levels[shared:])
        families.append(_Family(family_work, levels, other_uppers))
    return families


def _count_shared_levels(sizes: Sequence[int]) -> int:
    """Count the lowest levels that are too costly to build again for each hierarchy of a family."""
    return 1 + sum(size > _MAX_CENTROIDS_REPEATED for size in sizes[:-1])


def _with_new_seeds(work: Work, name: str, count: int, stream: Stream) -> list[Work]:
    seeds = work.rng(stream).integers(2**63, size=count)
    return [replace(work.within(f"{name}{number}"), seed=int(seed)) for number, seed in enumerate(seeds)]


def sample(work: Work, levels: Hierarchy, size: int, other_uppers: Sequence[Sequence[Level]] = ()) -> BalancedSelection:
    """Share `size` equally among the top clusters, each share among that cluster's children, and so on down.

    `other_uppers` holds other versions of the last levels. Each version votes on the quotas of the level below it.
    """
    shared = len(levels)
    if other_uppers:
        shared -= len(other_uppers[0])

    def draw() -> np.ndarray:
        rng = work.rng(Stream.QUOTAS)
        counts = _images_per_cluster(levels[1:], levels[0].counts())
        votes = []
        for upper in (levels[shared:], *other_uppers):
            upper_counts = _images_per_cluster(upper, counts[shared - 1])
            top_quotas = share_out(size, upper_counts[-1], rng)
            votes.append(_divide_quotas(top_quotas, upper, upper_counts, rng))
        quotas = _randomly_rounded_mean(votes, rng) if other_uppers else votes[0]
        quotas = _divide_quotas(quotas, levels[1:shared], counts[:shared], rng)
        ids, clusters = levels[0].draw(quotas, rng)
        return np.stack([ids, _top_ancestors(levels)[clusters]])

    ids, tops = work.compute_once(f"sample{size}", draw)
    return _make_selection(work, levels, ids, tops)


def _sample_by_herding(work: Work, images: Vectors, families: Sequence[_Family], size: int) -> BalancedSelection:
    hierarchies = [family.levels for family in families]
    for family in families:
        for upper in family.other_uppers:
            hierarchies.append(family.levels[: -len(upper)] + upper)

    def tops_by_id(levels: Hierarchy) -> np.ndarray:
        ids, clusters = levels[0].all_members()
        return _top_ancestors(levels)[clusters[ids.argsort()]]

    def draw() -> np.ndarray:
        rows = np.concatenate(list(images))
        order = rows["id"].argsort()
        points = torch.from_numpy(rows["vector"][order]).to(work.device)
        tops = np.stack([tops_by_id(levels) for levels in hierarchies])
        taken = kernel_herding(points, torch.from_numpy(tops).to(work.device), size, work.rng(Stream.HERDING))
        return np.stack([rows["id"][order[taken]], tops[0, taken]])

    ids, tops = work.compute_once(f"spread{size}", draw)
    return _make_selection(work, hierarchies[0], ids, tops)


def _merge_selections(work: Work, levels: Hierarchy, selections: Sequence[BalancedSelection]) -> BalancedSelection:
    """Take each image with a probability equal to the share of the selections that hold it.

    The rounding runs along the clusters of `levels`, so that each cluster gets close to its expected count.
    """

    def draw() -> np.ndarray:
        rng = work.rng(Stream.MERGING)
        ids, clusters = levels[0].all_members()
        tops = _top_ancestors(levels)[clusters]
        order = np.lexsort((rng.random(len(ids)), clusters, tops))
        votes = [np.isin(ids[order], selection.ids) for selection in selections]
        is_taken = _randomly_rounded_mean(votes, rng) > 0
        return np.stack([ids, tops])[:, np.sort(order[is_taken])]

    ids, tops = work.compute_once(f"merged{len(selections[0].ids)}", draw)
    return selections[0]._replace(ids=ids, tops=tops)


def _make_selection(work: Work, levels: Hierarchy, ids: np.ndarray, tops: np.ndarray) -> BalancedSelection:
    before = work.compute_once("before", lambda: _images_per_cluster(levels[1:], levels[0].counts())[-1])
    return BalancedSelection(ids, tops, before, [level.size for level in levels])


def _top_ancestors(levels: Hierarchy) -> np.ndarray:
    """Return, for each cluster of the first level, the top cluster that holds it."""
    tops = np.arange(levels[-1].size)
    for depth in reversed(range(1, len(levels))):
        tops_below = np.zeros(levels[depth - 1].size, np.int64)
        for children, parents in load_parts(levels[depth].members):
            tops_below[children] = tops[parents]
        tops = tops_below
    return tops


def _images_per_cluster(levels: Sequence[Level], counts_below: np.ndarray) -> list[np.ndarray]:
    """Count the images in each cluster of each level. The list starts with `counts_below`, for the level below."""
    counts = [counts_below]
    for level in levels:
        counts.append(level.counts(counts[-1]))
    return counts


def _divide_quotas(
    quotas: np.ndarray, levels: Sequence[Level], counts: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Turn the quotas of the last of `levels` into those of the level below the first.

    `counts` is the result of `_images_per_cluster` for these levels.
    """
    for depth in reversed(range(len(levels))):
        child_counts = counts[depth]
        child_quotas = np.zeros_like(child_counts)
        for parent, children in levels[depth].members_by_cluster():
            child_quotas[children] = share_out(quotas[parent], child_counts[children], rng)
        quotas = child_quotas
    return quotas


def _randomly_rounded_mean(votes: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Average the votes. Each entry is rounded up with the probability of its fraction, and the sum stays exact."""
    running_total = np.sum(votes, axis=0).cumsum() + rng.integers(len(votes))
    return np.diff(running_total // len(votes), prepend=0)
