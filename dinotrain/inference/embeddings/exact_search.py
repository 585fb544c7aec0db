"""Searches a folder of features exactly, with only one part of it in memory at a time."""

import numpy as np
import torch
from torch import Tensor

from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.ranks import group_rank, group_world_size, is_main
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.inference.search import NearestSoFar
from dinotrain.utils.terminal import progress

ROWS_PER_PART = 8192


def read_part(pool: FinishedFeatures, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows from `start` on and their CLS features. A feature that is not finite becomes zero."""
    stop = min(start + ROWS_PER_PART, len(pool))
    vectors = torch.from_numpy(pool.read("cls", start, stop)).float()
    is_finite = vectors.sum(1).isfinite()
    if not is_finite.all():
        vectors[~is_finite] = 0
    return np.arange(start, stop), vectors.numpy()


def search_exactly(pool: FinishedFeatures, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the similarities and the rows of the pool, nearest first, each as [queries, k] on the CPU.

    Every rank must call this with the same queries. The ranks take the parts of the pool in turn.
    """
    found = NearestSoFar(queries, min(k, len(pool)))
    starts = range(0, len(pool), ROWS_PER_PART)[group_rank() :: group_world_size()]

    def search_share() -> None:
        for start in progress(starts, "searching", " parts", show=is_main()):
            rows, vectors = read_part(pool, start)
            found.add(torch.from_numpy(vectors), torch.from_numpy(rows))

    on_all_ranks(search_share)
    return found.across_ranks()
