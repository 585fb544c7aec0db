"""Exact nearest-neighbour search by cosine similarity, on one device or over a bank that the ranks share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.distributed.collectives import all_gather_rows
from dinotrain.errors import UserError

_QUERIES_AT_ONCE = 1024
_ROWS_AT_ONCE = 32768


def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the similarities and the rows of `bank` [N, D], nearest first, each as [queries, k].

    The search runs on the device of `queries`. The bank may stay on the CPU.
    """
    queries = F.normalize(queries.float(), dim=1)
    best_similarities = queries.new_empty(len(queries), 0)
    best_rows = queries.new_empty(len(queries), 0, dtype=torch.long)
    for start in range(0, len(bank), _ROWS_AT_ONCE):
        chunk = F.normalize(bank[start : start + _ROWS_AT_ONCE].to(queries.device).float(), dim=1)
        tops = [(batch @ chunk.T).topk(min(k, len(chunk))) for batch in queries.split(_QUERIES_AT_ONCE)]
        similarities = torch.cat([top.values for top in tops])
        rows = start + torch.cat([top.indices for top in tops])
        best_similarities, best_rows = keep_best(
            torch.cat([best_similarities, similarities], 1), torch.cat([best_rows, rows], 1), k
        )
    return best_similarities, best_rows


def keep_best(similarities: Tensor, items: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Keeps the `k` most similar items of each row. Among equally similar items, the lower number comes first."""
    items, order = items.sort(dim=1)
    similarities, order = similarities.gather(1, order).sort(dim=1, descending=True, stable=True)
    return similarities[:, :k], items.gather(1, order[:, :k])


def nearest_across_ranks(bank: Tensor, bank_ids: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Like `nearest`, where every rank holds all `queries` and a part of the bank, whose rows have `bank_ids`.

    Every rank gets the same similarities and ids, on the CPU.
    """
    similarities, rows = nearest(bank, queries, k)
    return _merge_across_ranks(similarities.cpu(), bank_ids[rows.cpu()], k)


class NearestSoFar:
    """Each query's `k` nearest among the parts of a bank that were added. A missing neighbour has the id -1."""

    def __init__(self, queries: Tensor, k: int) -> None:
        self._queries = queries
        self._k = k
        self._similarities = torch.full((len(queries), k), -torch.inf, device=queries.device)
        self._ids = torch.full((len(queries), k), -1, device=queries.device)

    def add(self, bank: Tensor, bank_ids: Tensor, among: Tensor | slice = slice(None)) -> None:
        """Searches `bank` [N, D] for the queries at the positions `among`."""
        similarities, rows = nearest(bank, self._queries[among], self._k)
        similarities = torch.cat([self._similarities[among], similarities], 1)
        ids = torch.cat([self._ids[among], bank_ids.to(rows.device)[rows]], 1)
        self._similarities[among], self._ids[among] = keep_best(similarities, ids, self._k)

    def across_ranks(self) -> tuple[Tensor, Tensor]:
        """Gives every rank the best similarities and ids of all ranks, each as [queries, k] on the CPU."""
        return _merge_across_ranks(self._similarities.cpu(), self._ids.cpu(), self._k)


def _merge_across_ranks(similarities: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    merged_similarities = []
    merged_ids = []
    for start in range(0, len(ids), _QUERIES_AT_ONCE):
        batch = slice(start, start + _QUERIES_AT_ONCE)
        all_similarities = _all_gather_columns(similarities[batch])
        all_ids = _all_gather_columns(ids[batch])
        if not all_ids.numel():
            raise UserError("none of the images to search could be read")
        best_similarities, best_ids = keep_best(all_similarities, all_ids, k)
        # A view would keep the candidates of all ranks in memory.
        merged_similarities.append(best_similarities.clone())
        merged_ids.append(best_ids.clone())
    return torch.cat(merged_similarities), torch.cat(merged_ids)


def _all_gather_columns(columns: Tensor) -> Tensor:
    return all_gather_rows(columns.T.contiguous()).T
