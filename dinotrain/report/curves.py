"""Reads a run's curves in bounded memory, however many steps the run has."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path

import numpy as np

from dinotrain.runs.records import iter_records

MAX_CURVE_POINTS = 400
_RECORDS_AT_ONCE = 2048
_NUMBER_TYPES = (int, float)


class ThinnedCurve:
    """Keeps a curve's first and last point, and the lowest and highest of each bucket, so that spikes stay visible."""

    def __init__(self) -> None:
        self._points = np.empty((0, 2))

    def points(self) -> np.ndarray:
        """Returns up to MAX_CURVE_POINTS finite points as [points, 2], in the order in which they were added."""
        return self._points

    def extend(self, steps: np.ndarray, values: np.ndarray) -> None:
        added = np.stack([steps, values], axis=1)
        points = np.concatenate([self._points, added[np.isfinite(added).all(1)]])
        self._points = _bucket_extremes(points) if len(points) > MAX_CURVE_POINTS else points


def _bucket_extremes(points: np.ndarray) -> np.ndarray:
    steps, values = points.T
    max_buckets = MAX_CURVE_POINTS // 2 - 2
    # The width is a power of two, so a later, wider bucket consists of whole earlier ones and keeps their extremes.
    width = 2 ** np.ceil(np.log2(max(np.ptp(steps), 1) / max_buckets))
    buckets = steps // width
    order = np.lexsort((values, buckets))  # by bucket, and within a bucket by value
    bucket_starts = np.flatnonzero(np.diff(buckets[order], prepend=-np.inf))
    lowest = order[bucket_starts]
    highest = order[bucket_starts - 1]  # The position -1 is the end of the last bucket.
    return points[np.unique([0, *lowest, *highest, len(points) - 1])]


def read_curves(path: Path, is_wanted: Callable[[str], bool]) -> tuple[dict[str, np.ndarray], int]:
    """Returns the points of each wanted metric in a `.jsonl` file, and the file's last step."""
    records = iter_records(path)
    curves: dict[str, ThinnedCurve] = defaultdict(ThinnedCurve)
    last_step = 0
    while batch := list(islice(records, _RECORDS_AT_ONCE)):
        steps = np.array([record["step"] for record in batch], dtype=float)
        names = dict.fromkeys(chain.from_iterable(batch))
        for name in filter(is_wanted, names):
            values = [record.get(name) for record in batch]
            numbers = [value if isinstance(value, _NUMBER_TYPES) else np.nan for value in values]
            curves[name].extend(steps, np.array(numbers, dtype=float))
        last_step = batch[-1]["step"]
    return {name: curve.points() for name, curve in curves.items()}, last_step
