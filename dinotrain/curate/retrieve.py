"""The pool's images that are like those of a seed set."""

import functools
from collections.abc import Sequence

import numpy as np

from dinotrain.config.schema.curation import RetrievalConfig, SearchConfig
from dinotrain.curate.clusters import Level, cluster, share_out
from dinotrain.curate.search import Neighbours, search
from dinotrain.curate.vectors import Cells, Vectors, partition
from dinotrain.curate.work import Work, loaded


def retrieve(
    work: Work,
    pool: Vectors,
    seed_sets: Sequence[Vectors],
    settings: RetrievalConfig,
    index: SearchConfig,
    split_size: int,
) -> list[tuple[str, np.ndarray]]:
    """For each seed set, the way in which it retrieved, and the ids."""
    limit = settings.limit or min(max(pool.count // 20, 1), 1_000_000)

    @functools.cache
    def images() -> Cells:
        return partition(work.within("index"), pool, index.cell_size)

    @functools.cache
    def clusters() -> tuple[Level, Cells]:
        size = min(settings.clusters or min(max(pool.count // 50, 1), 100_000), pool.count)
        level = cluster(work.within("clusters"), pool, size, split_size, resamplings=0)
        return level, partition(work.within("centroids"), level.centroids, index.cell_size)

    def distinct(found: Neighbours) -> np.ndarray:
        return np.unique(found.ids[found.ids >= 0])

    def by_neighbours(own: Work, seeds: Vectors) -> np.ndarray:
        parts = search(own, seeds, images(), settings.neighbours, index, distinct)
        return own.once("found", lambda: np.unique(np.concatenate(list(loaded(parts)))))

    def by_clusters(own: Work, seeds: Vectors) -> np.ndarray:
        level, centroids = clusters()
        parts = search(own, seeds, centroids, 1, index, distinct)

        def draw() -> np.ndarray:
            hit, rng, sizes = np.concatenate(list(loaded(parts))), own.rng(3), np.zeros(level.size, np.int64)
            sizes[hit] = np.minimum(level.counts()[hit], settings.per_cluster)
            return np.sort(level.draw(share_out(limit, sizes, rng), rng)[0])

        return own.once("found", draw)

    found = []
    for number, seeds in enumerate(seed_sets):
        is_large = settings.by == "neighbours" or (settings.by == "auto" and seeds.count * settings.neighbours >= limit)
        way = "neighbours" if is_large else "clusters"
        found.append((way, (by_neighbours if is_large else by_clusters)(work.within(f"set{number}"), seeds)))
    return found
