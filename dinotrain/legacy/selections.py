"""Opens a selection from files that an earlier release misread, so that a run on it can resume."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.sources.base import Source
from dinotrain.data.sources.selection import Selection
from dinotrain.errors import UserError


class SelectionOfMisreadPool(Selection):
    """The pool's indices may have moved since, so this takes those of the selected `keys` that are still images."""

    def __init__(self, folder: Path, pool: Source, keys: Sequence[str], stored: dict[str, Any]) -> None:
        wanted = set(keys)
        self._chosen = np.flatnonzero([key in wanted for key in pool.keys()])  # noqa: SIM118
        if not len(self._chosen):
            raise UserError(f"{folder} was selected from {stored['pool']}, which has none of its images; select again")
        super().__init__(folder, pool, len(self._chosen), stored["fingerprint"])

    def chosen(self) -> np.ndarray:
        return self._chosen

    def _in_pool(self, index: int) -> int:
        return int(self._chosen[index])
