"""Describes what a map shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class MapLayer:
    bands: list[str]  # a name for each band
    dtype: np.dtype
    nodata: float  # the value wherever no tile was predicted; may be NaN
    is_dense: bool  # whether a tile gives `TileSource.size` pixels a side, and not one pixel
    classes: Sequence[str] = ()  # if there are any, the first band holds positions in this list
