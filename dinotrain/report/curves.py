"""Curves of any length in bounded memory."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path

import numpy as np

from dinotrain.runs.records import iter_records

MOST_POINTS = 400
_RECORDS_AT_ONCE = 2048
_NUMBER = (int, float)


class Thinned:
    """Keeps the first and last point, and the lowest and highest of each stretch, so that a spike stays in sight."""

    def __init__(self) -> None:
        self._kept = np.empty((0, 2))

    def points(self) -> np.ndarray:
        """[at most MOST_POINTS, 2], in the order in which they came, without those that are not finite."""
        return self._kept

    def extend(self, steps: np.ndarray, values: np.ndarray) -> None:
        new = np.stack([steps, values], axis=1)
        points = np.concatenate([self._kept, new[np.isfinite(new).all(1)]])
        if len(points) > MOST_POINTS:
            # Widths are powers of two, so a later stretch is made of whole earlier ones and has their extremes.
            width = 2 ** np.ceil(np.log2(max(np.ptp(points[:, 0]), 1) / (MOST_POINTS // 2 - 2)))
            stretches = points[:, 0] // width
            order = np.lexsort((points[:, 1], stretches))
            firsts = np.flatnonzero(np.diff(stretches[order], prepend=-np.inf))
            points = points[np.unique([0, *order[firsts], *order[firsts - 1], len(points) - 1])]
        self._kept = points


def read_curves(path: Path, is_wanted: Callable[[str], bool]) -> tuple[dict[str, np.ndarray], int]:
    """The points of each wanted name in a `.jsonl` file, and its last step."""
    records, curves, last_step = iter_records(path), defaultdict[str, Thinned](Thinned), 0
    while batch := list(islice(records, _RECORDS_AT_ONCE)):
        steps = np.array([record["step"] for record in batch], dtype=float)
        for name in filter(is_wanted, dict.fromkeys(chain.from_iterable(batch))):
            values = [record.get(name) for record in batch]
            numbers = [value if isinstance(value, _NUMBER) else np.nan for value in values]
            curves[name].extend(steps, np.array(numbers, dtype=float))
        last_step = batch[-1]["step"]
    return {name: curve.points() for name, curve in curves.items()}, last_step
