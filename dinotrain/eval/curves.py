"""A curve of any length in bounded memory."""

import numpy as np

MOST_POINTS = 400
_BUFFERED = 8192


class Thinned:
    """Keeps the first and last point, and the lowest and highest of each stretch, so that a spike stays in sight."""

    def __init__(self) -> None:
        self._kept = np.empty((0, 2))
        self._new: list[tuple[float, float]] = []

    def add(self, step: float, value: float) -> None:
        self._new.append((step, value))
        if len(self._new) >= _BUFFERED:
            self.points()

    def points(self) -> np.ndarray:
        """[at most MOST_POINTS, 2], in the order in which they came, without those that are not finite."""
        new, self._new = np.array(self._new, dtype=float).reshape(-1, 2), []
        points = np.concatenate([self._kept, new[np.isfinite(new).all(1)]])
        if len(points) > MOST_POINTS:
            # Widths are powers of two, so a later stretch is made of whole earlier ones and has their extremes.
            width = 2 ** np.ceil(np.log2(max(np.ptp(points[:, 0]), 1) / (MOST_POINTS // 2 - 2)))
            stretches = points[:, 0] // width
            order = np.lexsort((points[:, 1], stretches))
            firsts = np.flatnonzero(np.diff(stretches[order], prepend=-np.inf))
            points = points[np.unique([0, *order[firsts], *order[firsts - 1], len(points) - 1])]
        self._kept = points
        return points
