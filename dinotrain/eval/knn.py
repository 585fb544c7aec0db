"""Nearest neighbours by cosine, and classification by their weighted vote."""

import torch
import torch.nn.functional as F
from torch import Tensor

VOTE_TEMPERATURE = 0.07
_QUERIES_AT_ONCE, _ROWS_AT_ONCE = 1024, 32768


def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Similarities and rows of `bank` [N, D], nearest first, each [Q, k]. The bank may stay on the CPU."""
    queries = F.normalize(queries.float(), dim=1)
    best = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0, dtype=torch.long)
    for first in range(0, len(bank), _ROWS_AT_ONCE):
        part = F.normalize(bank[first : first + _ROWS_AT_ONCE].to(queries.device).float(), dim=1)
        found = [(chunk @ part.T).topk(min(k, len(part))) for chunk in queries.split(_QUERIES_AT_ONCE)]
        similarities, rows = (torch.cat(parts) for parts in zip(*found, strict=True))
        best = keep_best(torch.cat([best[0], similarities], 1), torch.cat([best[1], first + rows], 1), k)
    return best


def keep_best(similarities: Tensor, items: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Among equals, the lower item comes first."""
    items, order = items.sort(dim=1)
    similarities, order = similarities.gather(1, order).sort(dim=1, descending=True, stable=True)
    return similarities[:, :k], items.gather(1, order[:, :k])


def vote(similarities: Tensor, labels: Tensor, top: int) -> Tensor:
    """[Q, top]: the classes with the most weight among each query's neighbours; -1 where fewer got any."""
    ranked, classes = [], max(int(labels.max()) + 1, top)
    for own, voters in zip(similarities.split(_QUERIES_AT_ONCE), labels.split(_QUERIES_AT_ONCE), strict=True):
        votes = own.new_zeros(len(own), classes).scatter_add_(1, voters, (own / VOTE_TEMPERATURE).exp())
        weights, winners = votes.topk(top)
        ranked.append(winners.where(weights > 0, -1))
    return torch.cat(ranked)


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int) -> Tensor:
    """The class of each of `queries` [Q, D], voted on by the rows of `bank` [N, D], which have `labels` [N]."""
    similarities, rows = nearest(bank, queries, k)
    return vote(similarities, labels[rows], 1)[:, 0]
