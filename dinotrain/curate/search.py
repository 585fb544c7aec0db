"""Finds nearest neighbours between two sets of vectors on the disk.

The pool's cells form an inverted file. Each query probes its nearest cells, which faiss searches one at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.curation import RECALL, SearchConfig
from dinotrain.curate.cells import Cells, partition
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Stream, Work, load_parts

_MAX_CELLS_COMPARED = 4096  # with more cells than this, an HNSW graph finds a query's nearest cells
_CANDIDATES_AT_ONCE = 1 << 23
_RECALL_QUERIES = 512  # the size of the sample on which recall is measured
_RECALL_BLOCKS = 64  # the ranks share out the exact search in this many blocks of cells


class Neighbours(NamedTuple):
    queries: np.ndarray  # [Q]: the queries' ids
    ids: np.ndarray  # [Q, k], nearest first; -1 where a query has fewer than k neighbours
    distances: np.ndarray  # [Q, k], squared; between unit vectors that is 2 - 2 · cosine


def search(
    work: Work,
    queries: Vectors | Cells,
    pool: Cells,
    k: int,
    settings: SearchConfig,
    summarise: Callable[[Neighbours], np.ndarray],
    within: float = np.inf,
) -> list[Path]:
    """Find each query's `k` nearest neighbours. Every rank must call this.

    The queries are put in cells too, because similar queries probe the same few cells of the pool. The result has a
    file for each cell of queries, which holds what `summarise` makes of their neighbours. Only neighbours `within`
    that squared distance count towards `search.recall`.
    """
    if isinstance(queries, Cells):
        query_cells = queries
    else:
        query_cells = partition(work.within("queries"), queries, settings.cell_size)
    probes = max(settings.probes, _probes_for_recall(work, query_cells, pool, k, settings, within))
    probes = min(probes, len(pool))
    queries_at_once = max(_CANDIDATES_AT_ONCE // (probes * k), 1)

    @functools.cache  # a rank that has nothing left to search does not build it
    def centroid_index() -> Any:
        return _index_centroids(pool, probes)

    def search_cell(cell: int) -> np.ndarray:
        rows = query_cells.read(cell)
        ids = []
        distances = []
        for first in range(0, len(rows), queries_at_once):
            vectors = np.ascontiguousarray(rows["vector"][first : first + queries_at_once])
            _, probed = centroid_index().search(vectors, probes)
            part_ids, part_distances = _search_probed_cells(vectors, pool, probed, k)
            ids.append(part_ids)
            distances.append(part_distances)
        return summarise(Neighbours(rows["id"], np.concatenate(ids), np.concatenate(distances)))

    return work.compute_parts("search", len(query_cells), search_cell)


def _index_centroids(pool: Cells, probes: int) -> Any:
    """Return a faiss index that finds the cells nearest to a query."""
    import faiss

    centroids = np.ascontiguousarray(pool.table["centroid"])
    if len(pool) <= _MAX_CELLS_COMPARED:
        index = faiss.IndexFlatL2(centroids.shape[1])
        index.add(centroids)
        return index
    graph = faiss.IndexHNSWFlat(centroids.shape[1], 32)
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)  # with more, the graph would depend on the threads' timing
    graph.add(centroids)
    faiss.omp_set_num_threads(threads)
    graph.hnsw.efSearch = 8 * probes
    return graph


def _search_probed_cells(vectors: np.ndarray, pool: Cells, probed: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and distances [Q, k] of each vector's neighbours within its cells `probed` [Q, probes]."""
    import faiss

    distances: np.ndarray = np.full((*probed.shape, k), np.inf, np.float32)
    ids: np.ndarray = np.full(distances.shape, -1)
    for cell in np.unique(probed[probed >= 0]):
        queries, slots = np.nonzero(probed == cell)
        candidates = pool.read(cell)
        cell_distances, found = faiss.knn(vectors[queries], np.ascontiguousarray(candidates["vector"]), k)
        distances[queries, slots] = np.where(found < 0, np.inf, cell_distances)
        ids[queries, slots] = np.where(found < 0, -1, candidates["id"][found])
    distances = distances.reshape(len(vectors), -1)
    ids = ids.reshape(len(vectors), -1)
    order = distances.argsort(1, kind="stable")[:, :k]
    return np.take_along_axis(ids, order, 1), np.take_along_axis(distances, order, 1)


def _probes_for_recall(work: Work, queries: Cells, pool: Cells, k: int, settings: SearchConfig, within: float) -> int:
    """Measure how many cells a query must probe to reach `search.recall`.

    This finds the true neighbours of a sample of the queries, which costs one pass over the pool.
    """
    recall = RECALL if settings.recall is None else settings.recall
    if not recall:
        return 0
    if recall == 1 or len(pool) <= settings.probes:
        return len(pool)
    sample = work.compute_once("sample", lambda: _sample_queries(queries, work.rng(Stream.RECALL_SAMPLE)))
    blocks = np.array_split(range(len(pool)), _RECALL_BLOCKS)

    def search_block(block: int) -> np.ndarray:
        return _search_exactly(sample, pool, blocks[block].tolist(), k, within)

    parts = work.compute_parts("exact", _RECALL_BLOCKS, search_block)

    def choose_probes() -> np.ndarray:
        distances, cells = _merge_nearest(list(load_parts(parts)), k)
        true_cells = [of_query[is_found] for of_query, is_found in zip(cells, np.isfinite(distances), strict=True)]
        needed = probes_needed(sample["vector"], pool, true_cells)
        return np.array([enough_probes(needed, recall, len(sample))])

    return int(work.compute_once("probes", choose_probes)[0])


def _sample_queries(queries: Cells, rng: np.random.Generator) -> np.ndarray:
    counts = np.array(queries.table["count"])
    ends = counts.cumsum()
    chosen = rng.choice(counts.sum(), min(_RECALL_QUERIES, counts.sum()), replace=False)
    cells = ends.searchsorted(chosen, "right")
    rows = chosen - (ends - counts)[cells]
    return np.concatenate([queries.read(cell)[rows[cells == cell]] for cell in np.unique(cells).tolist()])


def _search_exactly(sample: np.ndarray, pool: Cells, cells: list[int], k: int, within: float) -> np.ndarray:
    """Return [2, Q, k]: the distances of the sample's true neighbours in `cells`, and the cells that hold them."""
    import faiss

    vectors = np.ascontiguousarray(sample["vector"])
    nearest = np.full((2, len(vectors), k), np.inf)
    for cell in cells:
        rows = pool.read(cell)
        distances, found = faiss.knn(vectors, np.ascontiguousarray(rows["vector"]), k)
        is_itself = (rows["id"][found] == sample["id"][:, None]) & (distances < 1e-5)
        distances = np.where((found < 0) | is_itself | (distances > within), np.inf, distances)
        in_this_cell = np.stack([distances, np.full_like(distances, cell, np.float64)])
        nearest = _merge_nearest([nearest, in_this_cell], k)
    return nearest


def _merge_nearest(parts: list[np.ndarray], k: int) -> np.ndarray:
    """Keep the `k` nearest neighbours from several results of `_search_exactly`."""
    merged = np.concatenate(parts, axis=2)
    order = merged[:1].argsort(2, kind="stable")[..., :k]
    return np.take_along_axis(merged, order, 2)


def probes_needed(queries: np.ndarray, pool: Cells, true_cells: Sequence[np.ndarray]) -> list[int]:
    """Return, for each true neighbour, how many cells its query must probe to find it.

    `true_cells` has an array for each query, with the cell of each of its true neighbours.
    """
    import faiss

    vectors = np.ascontiguousarray(queries)
    centroids = np.ascontiguousarray(pool.table["centroid"])
    needed = []
    for vector, cells in zip(vectors, true_cells, strict=True):
        to_centroids = faiss.pairwise_distances(vector[None], centroids)[0]
        for cell in cells:
            needed.append((to_centroids <= to_centroids[int(cell)]).sum())
    return needed


def enough_probes(needed: Sequence[int], recall: float, sample_size: int) -> int:
    """Return the number of probes that reaches `recall`, from the `probes_needed` by `sample_size` queries."""
    if not needed:
        return 0
    # The target is raised by two standard errors, because it is measured only on a sample.
    standard_error = math.sqrt(recall * (1 - recall) / min(sample_size, len(needed)))
    target = min(recall + 2 * standard_error, 1)
    return int(np.quantile(needed, target, method="higher"))
