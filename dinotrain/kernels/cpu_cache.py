"""Splits work into tiles that fit a CPU's cache.

Eager PyTorch makes one pass over memory for each operator, unless the operands stay in the cache.
"""

import torch

_BYTES_PER_THREAD = 2 << 20  # about a core's share of the caches


def tiles(rows: int, row_bytes: int) -> list[slice]:
    """Split the rows into slices that fit the caches of the threads in use."""
    tile_rows = max(_BYTES_PER_THREAD * torch.get_num_threads() // max(row_bytes, 1), 1)
    return [slice(first, min(first + tile_rows, rows)) for first in range(0, rows, tile_rows)]
