"""The base class of sources that cut whole slides or satellite scenes into grids of tiles."""

import io
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.disk_cache import files_version
from dinotrain.errors import UserError
from dinotrain.utils.cache import cache_folder
from dinotrain.utils.files import replacing

USUAL_SIZE = 256
_CACHE_FORMAT = 2  # the version of the cached shares of foreground


class TileGrid(NamedTuple):
    span: int  # a tile's side, in pixels of the file
    columns: int
    kept: np.ndarray  # the row-major positions of the tiles that have enough foreground


class TileSource(Containers):
    """Each tile with enough foreground is an image. No file is ever loaded whole."""

    SECTION = "tiles"
    group_column = "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self.size = settings.tiles.size or USUAL_SIZE
        self._grids: list[TileGrid] = []
        self._extents: list[tuple[int, int, int]] = []
        super().__init__(root, names, settings)
        empty = [name for name, grid in zip(names, self._grids, strict=True) if not len(grid.kept)]
        if empty:
            self.notices.append(f"{len(empty)} files of {root} have no tile with enough foreground, such as {empty[0]}")

    @abstractmethod
    def measure(self, file_index: int) -> tuple[int, int, int]:
        """Return the width, the height and a tile's side, in pixels of the file."""

    @abstractmethod
    def foreground(self, file_index: int, span: int, rows: int, columns: int) -> np.ndarray:
        """Return each tile's share of foreground, as [rows, columns]."""

    def inspect_file(self, file_index: int) -> int:
        width, height, span = self.measure(file_index)
        self._extents.append((width, height, span))
        rows = height // span
        columns = width // span
        min_foreground = self.settings.tiles.min_foreground
        if min_foreground and rows and columns:
            kept = np.flatnonzero(self._cached_foreground(file_index, span, rows, columns) >= min_foreground)
        else:
            kept = np.arange(rows * columns)
        self._grids.append(TileGrid(span, columns, kept.astype(np.int32)))
        is_last = file_index == len(self.names) - 1
        if is_last and not any(len(grid.kept) for grid in self._grids):
            raise UserError(
                f"no tile of data.tiles.size={self.size} in {self.root} has "
                f"data.tiles.min_foreground={min_foreground:g}"
            )
        return len(kept)

    def extent(self, file_index: int) -> tuple[int, int, int]:
        """Return what `measure` found: the width, the height and a tile's side, in pixels of the file."""
        return self._extents[file_index]

    def tile_box(self, file_index: int, item: int) -> tuple[int, int, int]:
        """Return a tile's left edge, top edge and side, in pixels of the file."""
        grid = self._grids[file_index]
        row, column = divmod(int(grid.kept[item]), grid.columns)
        return column * grid.span, row * grid.span, grid.span

    def item_name(self, file_index: int, item: int) -> str:
        left, top, _ = self.tile_box(file_index, item)
        return f"x{left}_y{top}"

    def files(self, file_index: int) -> list[Path]:
        """Return the files on which the pixels and the foreground depend."""
        return [self.path(file_index)]

    def _cached_foreground(self, file_index: int, span: int, rows: int, columns: int) -> np.ndarray:
        version = files_version(self.files(file_index))
        path = cache_folder("tiles", str(self.path(file_index))) / f"{_CACHE_FORMAT}-{version}-{span}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)
        shares = self.foreground(file_index, span, rows, columns).astype(np.float32)
        content = io.BytesIO()
        np.save(content, shares)
        with suppress(OSError):  # the cache only saves time
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content.getvalue())
        return shares
