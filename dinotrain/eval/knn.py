"""k-NN classification: each neighbour votes for its class, with a weight that grows with its similarity."""

import torch
from torch import Tensor

from dinotrain.inference.heads.image_level import VOTE_TEMPERATURE
from dinotrain.inference.search import nearest

_QUERIES_AT_ONCE = 1024


def vote(similarities: Tensor, labels: Tensor, top: int) -> Tensor:
    """Returns the `top` classes of each query, given its neighbours' similarities and labels, both [queries, k].

    Where fewer than `top` classes got a vote, the remaining entries are -1.
    """
    classes = max(int(labels.max()) + 1, top)
    rankings = []
    for start in range(0, len(labels), _QUERIES_AT_ONCE):
        batch = slice(start, start + _QUERIES_AT_ONCE)
        weights = (similarities[batch] / VOTE_TEMPERATURE).exp()
        votes = weights.new_zeros(len(weights), classes).scatter_add_(1, labels[batch], weights)
        totals, winners = votes.topk(top)
        rankings.append(winners.where(totals > 0, -1))
    return torch.cat(rankings)


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int) -> Tensor:
    """Returns the class of each of `queries` [Q, D], as voted by the rows of `bank` [N, D] with their `labels` [N]."""
    similarities, rows = nearest(bank, queries, k)
    return vote(similarities, labels[rows], 1)[:, 0]
