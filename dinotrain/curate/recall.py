"""How many cells a search must probe, from the true neighbours of a sample of its queries."""

import math

import numpy as np

from dinotrain.config.schema.curation import RECALL, SearchConfig
from dinotrain.curate.vectors import Cells
from dinotrain.curate.work import Work, loaded

_QUERIES, _MOST_BLOCKS = 512, 64


def needed_probes(work: Work, queries: Cells, pool: Cells, k: int, settings: SearchConfig, within: float) -> int:
    """Every rank calls it. It costs one pass over the pool."""
    import faiss

    recall = RECALL if settings.recall is None else settings.recall
    if not recall or recall == 1 or len(pool) <= settings.probes:
        return len(pool) * bool(recall)
    sample = work.once("sample", lambda: _sample(queries, work.rng(5)))
    vectors, blocks = np.ascontiguousarray(sample["vector"]), np.array_split(range(len(pool)), _MOST_BLOCKS)

    def nearest_in(block: int) -> np.ndarray:
        best = np.full((2, len(vectors), k), np.inf)  # distances, and the cells that hold them
        for cell in blocks[block].tolist():
            rows = pool.read(cell)
            near, found = faiss.knn(vectors, np.ascontiguousarray(rows["vector"]), k)
            is_itself = (rows["id"][found] == sample["id"][:, None]) & (near < 1e-5)
            near = np.where((found < 0) | is_itself | (near > within), np.inf, near)
            best = _nearest([best, np.stack([near, np.full_like(near, cell, np.float64)])], k)
        return best

    parts = work.units("exact", _MOST_BLOCKS, nearest_in)

    def decide() -> np.ndarray:
        centroids, places = np.ascontiguousarray(pool.table["centroid"]), []
        for vector, distances, cells in zip(vectors, *_nearest(list(loaded(parts)), k), strict=True):
            gaps = faiss.pairwise_distances(vector[None], centroids)[0]
            places += [(gaps <= gaps[int(cell)]).sum() for cell in cells[np.isfinite(distances)]]
        # Two standard errors more, since it is only a sample.
        share = min(recall + 2 * math.sqrt(recall * (1 - recall) / max(min(len(vectors), len(places)), 1)), 1)
        return np.array([np.quantile(places, share, method="higher") if places else 0])

    return int(work.once("probes", decide)[0])


def _sample(queries: Cells, rng: np.random.Generator) -> np.ndarray:
    counts = np.array(queries.table["count"])
    chosen = rng.choice(counts.sum(), min(_QUERIES, counts.sum()), replace=False)
    cells = counts.cumsum().searchsorted(chosen, "right")
    places = chosen - (counts.cumsum() - counts)[cells]
    return np.concatenate([queries.read(cell)[places[cells == cell]] for cell in np.unique(cells).tolist()])


def _nearest(parts: list[np.ndarray], k: int) -> np.ndarray:
    both = np.concatenate(parts, axis=2)
    return np.take_along_axis(both, both[:1].argsort(2, kind="stable")[..., :k], 2)
