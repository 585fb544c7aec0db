"""Averages the features of the images that share a value of the column `pool`, such as the tiles of one slide."""

from collections.abc import Iterable

import numpy as np

from dinotrain.data.metadata.columns import UNLABELLED, Column
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError


def pool_column(source: Source, name: str, indices: np.ndarray) -> Column:
    """Returns the column `name` for the images at `indices`, each of which must have a value."""
    column = source.column(name)
    codes = column.codes[indices]
    missing = indices[codes == UNLABELLED]
    if missing.size:
        raise UserError(f"pool={name} has no value for {source.locate(int(missing[0]))}")
    return Column(column.values, codes)


def mean_by_pool(parts: Iterable[tuple[np.ndarray, np.ndarray]], pools: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of the pools that have images, in rising order, and their mean features in float64.

    Each of `parts` holds the pool numbers [images] and the features [images, dim] of some of the images.
    """
    sums = np.zeros((pools, dim))
    counts = np.zeros(pools)
    for codes, features in parts:
        np.add.at(sums, codes, features)
        np.add.at(counts, codes, 1)
    filled = np.flatnonzero(counts)
    return filled, sums[filled] / counts[filled, None]
