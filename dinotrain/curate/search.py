"""Nearest neighbours between two sets on the disk: an inverted file, whose cells faiss searches one at a time."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.curation import SearchConfig
from dinotrain.curate.recall import needed_probes
from dinotrain.curate.vectors import Cells, Vectors, partition
from dinotrain.curate.work import Work

_MOST_CELLS_COMPARED = 4096  # beyond, a graph finds a query's cells
_CANDIDATES_AT_ONCE = 1 << 23


class Neighbours(NamedTuple):
    queries: np.ndarray  # [Q] ids
    ids: np.ndarray  # [Q, k], nearest first; -1 where there are fewer
    distances: np.ndarray  # squared; between vectors of length 1 that is 2 - 2 · cosine


def search(
    work: Work,
    queries: Vectors | Cells,
    pool: Cells,
    k: int,
    settings: SearchConfig,
    keep: Callable[[Neighbours], np.ndarray],
    within: float = np.inf,
) -> list[Path]:
    """What `keep` makes of each cell of the queries, which are put in cells so that each needs few of the pool's.

    Only neighbours `within` that distance count for the recall.
    """
    import faiss

    own = queries if isinstance(queries, Cells) else partition(work.within("queries"), queries, settings.cell_size)
    probes = min(max(settings.probes, needed_probes(work, own, pool, k, settings, within)), len(pool))

    @functools.cache
    def directory() -> Any:
        centroids = np.ascontiguousarray(pool.table["centroid"])
        if len(pool) <= _MOST_CELLS_COMPARED:
            (index := faiss.IndexFlatL2(centroids.shape[1])).add(centroids)
            return index
        graph, threads = faiss.IndexHNSWFlat(centroids.shape[1], 32), faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # or the graph would depend on the threads' timing
        graph.add(centroids)
        faiss.omp_set_num_threads(threads)
        graph.hnsw.efSearch = 8 * probes
        return graph

    def answer(cell: int) -> np.ndarray:
        rows, each = own.read(cell), max(_CANDIDATES_AT_ONCE // (probes * k), 1)
        parts = [nearest(rows[first : first + each]) for first in range(0, len(rows), each)]
        return keep(Neighbours(rows["id"], *map(np.concatenate, zip(*parts, strict=True))))

    def nearest(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        vectors = np.ascontiguousarray(rows["vector"])
        _, probed = directory().search(vectors, probes)
        distances: np.ndarray = np.full((*probed.shape, k), np.inf, np.float32)
        ids: np.ndarray = np.full(distances.shape, -1)
        for other in np.unique(probed[probed >= 0]):
            places, candidates = np.nonzero(probed == other), pool.read(other)
            near, found = faiss.knn(vectors[places[0]], np.ascontiguousarray(candidates["vector"]), k)
            distances[places], ids[places] = (
                np.where(found < 0, np.inf, near),
                np.where(found < 0, -1, candidates["id"][found]),
            )
        distances, ids = distances.reshape(len(rows), -1), ids.reshape(len(rows), -1)
        order = distances.argsort(1, kind="stable")[:, :k]
        return np.take_along_axis(ids, order, 1), np.take_along_axis(distances, order, 1)

    return work.units("search", len(own), answer)
