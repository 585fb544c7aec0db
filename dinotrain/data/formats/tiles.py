"""Whole slides and satellite scenes as grids of tiles. Only a window is ever read."""

import io
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.disk_cache import version_of
from dinotrain.errors import UserError
from dinotrain.utils.cache import cache_folder
from dinotrain.utils.files import replacing

USUAL_SIZE = 256
_FORMAT = 2  # of the cached choices of tiles


class Grid(NamedTuple):
    span: int  # a tile's side in the file's own pixels
    columns: int
    kept: np.ndarray  # positions in row-major order


class Tiles(Containers):
    SECTION, group_column = "tiles", "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self.size, self._grids = settings.tiles.size or USUAL_SIZE, list[Grid]()
        super().__init__(root, names, settings)
        if empty := [name for name, grid in zip(names, self._grids, strict=True) if not len(grid.kept)]:
            self.notices.append(f"{len(empty)} files of {root} have no tile with enough foreground, such as {empty[0]}")

    @abstractmethod
    def measure(self, number: int) -> tuple[int, int, int]:
        """Width, height, and a tile's span."""

    @abstractmethod
    def foreground(self, number: int, span: int, rows: int, columns: int) -> np.ndarray:
        """Each tile's share of it."""

    def survey(self, number: int) -> int:
        width, height, span = self.measure(number)
        rows, columns, least = height // span, width // span, self.settings.tiles.min_foreground
        shares = self._remembered(number, span, rows, columns) if least and rows * columns else np.ones(rows * columns)
        self._grids.append(Grid(span, columns, np.flatnonzero(shares >= least).astype(np.int32)))
        if number == len(self.names) - 1 and not any(len(grid.kept) for grid in self._grids):
            raise UserError(
                f"no tile of data.tiles.size={self.size} in {self.root} has data.tiles.min_foreground={least:g}"
            )
        return len(self._grids[-1].kept)

    def corner(self, number: int, item: int) -> tuple[int, int, int]:
        """Left, top and span."""
        span, columns, kept = self._grids[number]
        return int(kept[item]) % columns * span, int(kept[item]) // columns * span, span

    def place(self, number: int, item: int) -> str:
        return "x{}_y{}".format(*self.corner(number, item))

    def files(self, number: int) -> list[Path]:
        """Those on which its pixels and its foreground depend."""
        return [self.path(number)]

    def _remembered(self, number: int, span: int, rows: int, columns: int) -> np.ndarray:
        version = version_of(self.files(number))
        path = cache_folder("tiles", str(self.path(number))) / f"{_FORMAT}-{version}-{span}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)
        np.save(content := io.BytesIO(), shares := self.foreground(number, span, rows, columns).astype(np.float32))
        with suppress(OSError):  # it only saves time
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content.getvalue())
        return shares
