"""Searches an index: each query probes its nearest cells, and a sample of the queries shows how many it needs."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.curate.cells import Cells
from dinotrain.curate.search import enough_probes, probes_needed
from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.ranks import group_rank, group_world_size, is_main
from dinotrain.inference.search import NearestSoFar
from dinotrain.utils.terminal import progress

SAMPLE_SIZE = 256  # the queries on which recall is measured
_DISTANCES_AT_ONCE = 1 << 22
_ROUNDING = 1e-5  # A distance that is computed twice may differ by this much.


def measure_probes(cells: Cells, queries: Tensor, k: int, recall: float) -> int:
    """Returns how many cells these queries must probe to find the share `recall` of their true neighbours.

    This searches a sample of them exactly. Every rank must call it with the same queries.
    """
    chosen = np.random.default_rng(0).permutation(len(queries))[:SAMPLE_SIZE]
    sample = F.normalize(queries[torch.from_numpy(chosen)], dim=1)
    found = NearestSoFar(sample, k)

    def search_share() -> None:
        share = range(group_rank(), len(cells), group_world_size())
        for cell in progress(share, "measuring recall", " cells", show=is_main()):
            ids, vectors = _read_cell(cells, cell)
            found.add(vectors, torch.full_like(ids, cell))  # Only the cell of each neighbour matters here.

    on_all_ranks(search_share)
    _, true_cells = found.across_ranks()

    def choose_probes() -> int:
        needed = probes_needed(sample.cpu().numpy(), cells, list(true_cells.numpy()))
        return enough_probes(needed, recall, len(sample))

    return on_main_rank(choose_probes)


def share_probed(cells: Cells, queries: Tensor, probes: int) -> float:
    """Estimates the share of the pool that a query is compared with. Queries tend to probe the fuller cells."""
    sample = queries[:: max(len(queries) // SAMPLE_SIZE, 1)]
    counts = cells.table["count"]
    compared = sum(len(probing) * int(counts[cell]) for cell, probing in _queries_by_cell(cells, sample, probes))
    return compared / (len(sample) * int(counts.sum()))


def search_cells(cells: Cells, queries: Tensor, k: int, probes: int) -> tuple[Tensor, Tensor]:
    """Returns similarities and ids like `search_exactly`. An id is -1 where the probed cells hold too few images.

    Every rank must call this with the same queries. The ranks take the cells in turn, and read each only once.
    """
    found = NearestSoFar(queries, k)

    def search_share() -> None:
        by_cell = _queries_by_cell(cells, queries, probes)
        for cell, probing in progress(by_cell, "searching", " cells", len(cells), show=is_main()):
            if len(probing) and cell % group_world_size() == group_rank():
                ids, vectors = _read_cell(cells, cell)
                found.add(vectors, ids, probing)

    on_all_ranks(search_share)
    return found.across_ranks()


def _queries_by_cell(cells: Cells, queries: Tensor, probes: int) -> Iterator[tuple[int, Tensor]]:
    """Yields each cell with the positions of the queries that have it among their `probes` nearest."""
    queries = F.normalize(queries, dim=1)
    centroids = torch.from_numpy(cells.table["centroid"].copy()).to(queries.device)
    # A table of all queries' cells would grow with the pool, so each query keeps only its distance to the last one.
    reaches = []
    for part in queries.split(max(_DISTANCES_AT_ONCE // len(cells), 1)):
        nearest_cells = _distances(part, centroids).topk(probes, largest=False)
        reaches.append(nearest_cells.values[:, -1] + _ROUNDING)
    reach = torch.cat(reaches)

    cells_at_once = max(_DISTANCES_AT_ONCE // len(queries), 1)
    for first in range(0, len(cells), cells_at_once):
        is_probed = _distances(queries, centroids[first : first + cells_at_once]) <= reach[:, None]
        for cell, column in enumerate(is_probed.T, first):
            yield cell, column.nonzero()[:, 0]


def _distances(queries: Tensor, centroids: Tensor) -> Tensor:
    """Returns the squared distances [queries, centroids], less the queries' squared length."""
    return torch.addmm(centroids.square().sum(1), queries, centroids.T, alpha=-2)


def _read_cell(cells: Cells, cell: int) -> tuple[Tensor, Tensor]:
    rows = cells.read(cell)
    return torch.from_numpy(rows["id"].copy()), torch.from_numpy(rows["vector"])
