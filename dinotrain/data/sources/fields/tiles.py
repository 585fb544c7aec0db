"""Whole slides and satellite scenes as grids of tiles. Only a window is ever read."""

import functools
import hashlib
import io
import math
import os
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dinotrain.config.data import SourceConfig, TilesConfig
from dinotrain.data.decode.plain_tiff import as_file
from dinotrain.data.sources.base import part_of
from dinotrain.data.sources.fields.containers import Containers, library
from dinotrain.data.sources.fields.disk_cache import Block, DiskCache, version_of
from dinotrain.errors import UserError
from dinotrain.utils.files import replacing
from dinotrain.utils.storage import cache_folder

USUAL_SIZE = 256
_FORMAT = 1  # of the cached choices of tiles
_CELLS, _WINDOW, _CACHE_BYTES = 8, 2048, 32 << 20  # a tile is judged by 8 × 8 cells
_MOST_CACHE_BYTES = 256 << 20
_WIDE_STRIP_TILES = 4
_TIFF_HEADER_BYTES = 512
_GLASS, _BLACK = 215, 30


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


class Slides(Tiles):
    is_serial = False

    def open(self, path: Path) -> Any:
        slide = library("openslide", "slides").OpenSlide(path)
        slide.set_cache(_shared_cache(os.getpid()))
        return slide

    def measure(self, number: int) -> tuple[int, int, int]:
        slide = self.handle(number)
        width, height = slide.dimensions
        return width, height, max(round(self.size * _zoom(slide, self.settings.tiles, self.path(number))), 1)

    def read(self, number: int, item: int) -> np.ndarray:
        left, top, span = self.corner(number, item)
        return self._window(number, (left, top), (span, span), (self.size, self.size), Image.Resampling.LANCZOS)

    def foreground(self, number: int, span: int, rows: int, columns: int) -> np.ndarray:
        slide, shares = self.handle(number), np.empty((rows, columns))
        coarseness = slide.level_downsamples[slide.get_best_level_for_downsample(1.01 * span / _CELLS)]
        step = max(int(_WINDOW * coarseness / span), 1)
        for top, left in ((top, left) for top in range(0, rows, step) for left in range(0, columns, step)):
            high, wide = shares[top : top + step, left : left + step].shape
            extent, size = (wide * span, high * span), (wide * _CELLS, high * _CELLS)
            cells = self._window(number, (left * span, top * span), extent, size, Image.Resampling.BOX)
            is_tissue = (cells.min(2) <= _GLASS) & (cells.max(2) >= _BLACK)
            shares[top : top + step, left : left + step] = is_tissue.reshape(high, _CELLS, wide, _CELLS).mean((1, 3))
        return shares

    def _window(
        self,
        number: int,
        corner: tuple[int, int],
        extent: tuple[int, int],
        size: tuple[int, int],
        how: Image.Resampling,
    ) -> np.ndarray:
        slide = self.handle(number)
        level = slide.get_best_level_for_downsample(1.01 * extent[0] / size[0])  # a level's factor is rarely whole
        wide, high = (max(round(side / slide.level_downsamples[level]), 1) for side in extent)
        region = slide.read_region(corner, level, (wide, high))
        (white := Image.new("RGB", region.size, "white")).paste(region, mask=region)  # where nothing was scanned
        return np.asarray(white.resize(size, how))


class _Reading(NamedTuple):
    """Of a scene."""

    bands: list[int]
    has_mask: bool
    pixel_bytes: int
    cache_bytes: int


class Scenes(Tiles):
    """In a file of strips, one tile costs as much as its whole row, so such rows are kept on the disk once read."""

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._readings: list[_Reading] = []
        self._row_starts: list[np.ndarray] = []  # for each file, the first item of each row of tiles
        self._cache = DiskCache("scenes", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()

    def survey(self, number: int) -> int:
        count = super().survey(number)
        scene, reading = self.handle(number), self._readings[number]
        span, columns, kept = self._grids[number]
        starts = kept.searchsorted(np.arange(scene.height // span + 1) * columns)
        self._row_starts.append(starts)
        has_wide_strips = scene.block_shapes[0][1] == scene.width >= _WIDE_STRIP_TILES * span
        tile_bytes = _TIFF_HEADER_BYTES + span**2 * reading.pixel_bytes
        blocks = [Block(tiles, tiles * tile_bytes) for tiles in np.diff(starts).tolist()] if has_wide_strips else []
        how = f"{span} {hashlib.sha256(kept.tobytes()).hexdigest()}"
        self._cache.add_file(self.names[number], self.files(number), how, blocks)
        return count

    def files(self, number: int) -> list[Path]:
        return [Path(name) for name in self.handle(number).files]  # a mask may lie beside the scene

    def open(self, path: Path) -> Any:
        with warnings.catch_warnings(action="ignore"):  # that it has no coordinates
            return library("rasterio", "geo").open(path)

    def measure(self, number: int) -> tuple[int, int, int]:
        if self.settings.tiles.microns or self.settings.tiles.magnification:
            raise UserError(f"{self.path(number)} is no slide; set data.tiles.microns and .magnification to null")
        if (scene := self.handle(number)).subdatasets:
            raise UserError(f"{self.path(number)} has several pages, which cannot be tiled; store them as bands")
        if not number and any(kind.name == "alpha" for kind in scene.colorinterp):
            self.notices.append(f"{self.path(0)} calls a band alpha, so that one only marks no-data, and is no channel")
        self._readings.append(_reading_of(scene, self.size))
        _limit_block_cache(self._readings[-1].cache_bytes)
        return scene.width, scene.height, self.size

    def read(self, number: int, item: int) -> np.ndarray | bytes:
        starts = self._row_starts[number]
        row, place = part_of(starts, item)
        items = range(starts[row], starts[row + 1])

        def files() -> Iterator[bytes]:
            return (as_file(self._tile(number, one)) for one in items)

        return self._cache.item(number, row, place, files) or self._tile(number, item)

    def _tile(self, number: int, item: int) -> np.ndarray:
        left, top, span = self.corner(number, item)
        scene, reading = self.handle(number), self._readings[number]
        _limit_block_cache(reading.cache_bytes)
        window = (top, top + span), (left, left + span)
        values = scene.read(reading.bands, window=window)
        if reading.has_mask and not (known := scene.read_masks(reading.bands, window=window)).all():
            # No-data values such as -9999 would swamp the rest.
            is_missing = known == 0
            means = np.ma.array(values, mask=is_missing).mean((1, 2), keepdims=True).filled(0).astype(values.dtype)
            values = np.where(is_missing, means, values)
        return values.transpose(1, 2, 0)

    def foreground(self, number: int, span: int, rows: int, columns: int) -> np.ndarray:
        scene, shares, step = self.handle(number), np.ones((rows, columns)), max(_WINDOW // span, 1)
        if not self._readings[number].has_mask:
            return shares
        for top, left in ((top, left) for top in range(0, rows, step) for left in range(0, columns, step)):
            high, wide = shares[top : top + step, left : left + step].shape
            window = (top * span, (top + high) * span), (left * span, (left + wide) * span)
            is_known = scene.dataset_mask(window=window) > 0
            shares[top : top + step, left : left + step] = is_known.reshape(high, span, wide, span).mean((1, 3))
        return shares


def _reading_of(scene: Any, span: int) -> _Reading:
    """GDAL's cache holds the blocks of a row of tiles. With less, each tile would decode a striped file's width."""
    bands = [band for band, kind in enumerate(scene.colorinterp, 1) if kind.name != "alpha"]
    has_mask = any(flag.name != "all_valid" for flags in scene.mask_flag_enums for flag in flags)
    block_height = max(height for height, _ in scene.block_shapes)
    pixel_bytes = scene.count * np.dtype(scene.dtypes[0].replace("complex_int16", "complex64")).itemsize
    row_bytes = (span + block_height) * scene.width * (pixel_bytes + scene.count * has_mask)
    cache_bytes = min(max(row_bytes * 5 // 4, _CACHE_BYTES), _MOST_CACHE_BYTES)
    return _Reading(bands, has_mask, pixel_bytes, cache_bytes)


def _limit_block_cache(size: int) -> None:
    """By default it takes 5% of the machine's memory, in each worker."""
    library("rasterio.env", "geo").set_gdal_config("GDAL_CACHEMAX", size)


def _zoom(slide: Any, settings: TilesConfig, path: Path) -> float:
    """The slide's own pixels along one of a tile's."""
    if settings.microns and settings.magnification:
        raise UserError("give data.tiles.microns or data.tiles.magnification, and set the other to null")
    microns, power = (float(slide.properties.get(f"openslide.{name}") or 0) for name in ("mpp-x", "objective-power"))
    if not (settings.microns or settings.magnification):
        return 1
    if settings.magnification and power:
        return power / settings.magnification
    if not 0 < microns < 50:  # a plain TIFF says 72 dpi, which is 353
        raise UserError(f"{path} does not state its scale; set data.tiles.microns and .magnification to null")
    zoom = (settings.microns or 10 / (settings.magnification or math.nan)) / microns  # 20× is 0.5 µm
    return round(zoom) if abs(zoom - round(zoom)) < 0.03 * zoom else zoom  # 0.2527 µm passes for 0.25


@functools.cache
def _shared_cache(process: int) -> Any:
    """Each open slide would have one of its own."""
    return library("openslide", "slides").OpenSlideCache(_CACHE_BYTES)
