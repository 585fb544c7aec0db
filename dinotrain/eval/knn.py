"""Classification by the weighted vote of the nearest neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

VOTE_TEMPERATURE = 0.07
_SIMILARITIES_AT_ONCE = 1 << 25


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int) -> Tensor:
    """The class of each of `queries` [Q, D], voted on by the rows of `bank` [N, D], which have `labels` [N]."""
    bank, classes = F.normalize(bank.float(), dim=1), int(labels.max()) + 1
    predictions = []
    for chunk in F.normalize(queries.float(), dim=1).split(max(_SIMILARITIES_AT_ONCE // len(bank), 1)):
        similarities, nearest = (chunk @ bank.T).topk(min(k, len(bank)))
        votes = chunk.new_zeros(len(chunk), classes)
        predictions.append(votes.scatter_add_(1, labels[nearest], (similarities / VOTE_TEMPERATURE).exp()).argmax(1))
    return torch.cat(predictions)
