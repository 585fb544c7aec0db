"""Chooses between an exact search and the index, for each group of queries."""

from functools import cached_property

import torch
from torch import Tensor

from dinotrain.curate.cells import Cells
from dinotrain.distributed.calls import on_main_rank
from dinotrain.inference.embeddings.exact_search import search_exactly
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.similarity_search.index import open_index
from dinotrain.similarity_search.probing import SAMPLE_SIZE, measure_probes, search_cells, share_probed

MIN_INDEXED_IMAGES = 100_000
# Measuring recall is itself an exact search of a sample, so the index saves nothing on a few queries.
MIN_INDEXED_QUERIES = 2 * SAMPLE_SIZE
_MAX_SHARE_PROBED = 0.7  # of the pool; beyond that an exact search is about as quick


class Searcher:
    """Finds the `k` nearest images of a pool. It opens or builds the index when some queries first gain from it."""

    def __init__(self, pool: FinishedFeatures, k: int, recall: float, device: torch.device) -> None:
        self.pool = pool
        self.k = min(k, len(pool))
        self.is_exact = True  # whether all searches so far were
        self._recall = recall
        self._device = device

    def search(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the similarities and the pool's rows, each [queries, k]. Every rank must give the same queries."""
        queries = queries.to(self._device)
        may_gain = len(self.pool) >= MIN_INDEXED_IMAGES and len(queries) >= MIN_INDEXED_QUERIES and self._recall < 1
        cells = self._index if may_gain else None
        if cells is None:
            return search_exactly(self.pool, queries, self.k)

        probes = measure_probes(cells, queries, self.k, self._recall)
        if on_main_rank(lambda: share_probed(cells, queries, probes)) > _MAX_SHARE_PROBED:
            return search_exactly(self.pool, queries, self.k)

        self.is_exact = False
        similarities, rows = search_cells(cells, queries, self.k, probes)
        is_short = rows[:, -1] < 0
        if is_short.any():
            similarities[is_short], rows[is_short] = search_exactly(self.pool, queries[is_short], self.k)
        return similarities, rows

    @cached_property
    def _index(self) -> Cells | None:
        return open_index(self.pool, self._device)
