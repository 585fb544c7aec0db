"""Remembers each file's digest under its stamp, so that a file is read again only when it has changed."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from dinotrain.utils.cache import cache_folder

# A file that is written twice within one tick of its file system's clock keeps its stamp, so new files are not cached.
LEAST_AGE_NS = 2 * 10**9
_MAX_ROWS = 500_000
_FORMAT = 1


class DigestCache:
    """A table for each folder of data. It only saves time, so a lost, damaged or read-only table is no error."""

    def __init__(self, first_file: str, last_file: str, kind: str) -> None:
        root = os.path.commonpath([Path(first_file).absolute().parent, Path(last_file).absolute().parent])
        self._path = cache_folder("digests", root) / f"{_FORMAT}-{kind}.npy"
        self._rows = np.zeros((0, 2), np.int64)  # a stamp and a digest each, oldest first
        with suppress(OSError, ValueError, EOFError):
            self._rows = np.load(self._path)

    def look_up(self, stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a digest for each stamp, and whether that digest is known."""
        if not len(self._rows):
            return np.zeros(len(stamps), np.int64), np.zeros(len(stamps), bool)
        rows = self._rows[self._rows[:, 0].argsort()]
        nearest = rows[rows[:, 0].searchsorted(stamps).clip(max=len(rows) - 1)]
        return nearest[:, 1], nearest[:, 0] == stamps

    def remember(self, stamps: np.ndarray, digests: np.ndarray, ages_ns: np.ndarray) -> None:
        """Leaves out files that are too new, and digests of 0, which stand for files that this user may not read."""
        new = np.stack([stamps, digests], axis=1)[(ages_ns >= LEAST_AGE_NS) & (digests != 0)]
        if not len(new):
            return
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:  # other jobs may be writing it too
                np.save(Path(scratch, "new.npy"), np.concatenate([self._rows, new])[-_MAX_ROWS:])
                Path(scratch, "new.npy").replace(self._path)
