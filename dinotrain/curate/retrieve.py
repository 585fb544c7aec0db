"""Retrieves the pool's images that are similar to those of a seed set."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.curation import RetrievalConfig, SearchConfig
from dinotrain.curate.cells import Cells, partition
from dinotrain.curate.clusters import Level, cluster, share_out
from dinotrain.curate.search import Neighbours, search
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Stream, Work, load_parts


class Retrieved(NamedTuple):
    """What was retrieved for one seed set."""

    method: str  # "neighbours" or "clusters"
    ids: np.ndarray


def retrieve(
    work: Work,
    pool: Vectors,
    seed_sets: Sequence[Vectors],
    settings: RetrievalConfig,
    search_settings: SearchConfig,
    split_size: int,
) -> list[Retrieved]:
    """Retrieve images for each seed set. Every rank must call this.

    A large set takes each seed's nearest neighbours. A small set would get too few images that way, so it draws from
    the pool's clusters that its seeds fall in.
    """
    limit = settings.limit or min(max(pool.count // 20, 1), 1_000_000)

    # All seed sets share these two indexes, and each is built only if a set needs it.
    @functools.cache
    def image_index() -> Cells:
        return partition(work.within("index"), pool, search_settings.cell_size)

    @functools.cache
    def cluster_index() -> tuple[Level, Cells]:
        size = settings.clusters or min(max(pool.count // 50, 1), 100_000)
        level = cluster(work.within("clusters"), pool, min(size, pool.count), split_size, resamplings=0)
        return level, partition(work.within("centroids"), level.centroids, search_settings.cell_size)

    def by_neighbours(set_work: Work, seeds: Vectors) -> np.ndarray:
        parts = search(set_work, seeds, image_index(), settings.neighbours, search_settings, _distinct_ids)
        return set_work.compute_once("found", lambda: np.unique(np.concatenate(list(load_parts(parts)))))

    def by_clusters(set_work: Work, seeds: Vectors) -> np.ndarray:
        level, centroids = cluster_index()
        parts = search(set_work, seeds, centroids, 1, search_settings, _distinct_ids)

        def draw() -> np.ndarray:
            rng = set_work.rng(Stream.RETRIEVAL)
            hit_clusters = np.concatenate(list(load_parts(parts)))
            available = np.zeros(level.size, np.int64)
            available[hit_clusters] = np.minimum(level.counts()[hit_clusters], settings.per_cluster)
            ids, _ = level.draw(share_out(limit, available, rng), rng)
            return np.sort(ids)

        return set_work.compute_once("found", draw)

    results = []
    for number, seeds in enumerate(seed_sets):
        set_work = work.within(f"set{number}")
        is_large = seeds.count * settings.neighbours >= limit
        if settings.by == "neighbours" or (settings.by == "auto" and is_large):
            results.append(Retrieved("neighbours", by_neighbours(set_work, seeds)))
        else:
            results.append(Retrieved("clusters", by_clusters(set_work, seeds)))
    return results


def _distinct_ids(found: Neighbours) -> np.ndarray:
    return np.unique(found.ids[found.ids >= 0])
