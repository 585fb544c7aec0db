"""Eager PyTorch on a CPU makes one pass over memory for each operator, unless its operands stay in the cache."""

import torch

_BYTES_PER_THREAD = 2 << 20  # about a core's share of the caches


def tiles(rows: int, row_bytes: int) -> list[slice]:
    """Runs of rows that fit the cache of the threads in use."""
    most = max(_BYTES_PER_THREAD * torch.get_num_threads() // max(row_bytes, 1), 1)
    return [slice(first, min(first + most, rows)) for first in range(0, rows, most)]
