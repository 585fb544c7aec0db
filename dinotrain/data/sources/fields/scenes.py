"""Satellite scenes and other large TIFFs, as tiles."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.decode.plain_tiff import as_file
from dinotrain.data.sources.base import part_of
from dinotrain.data.sources.fields.containers import library
from dinotrain.data.sources.fields.disk_cache import Block, DiskCache
from dinotrain.data.sources.fields.tiles import Tiles
from dinotrain.errors import UserError

_WINDOW = 2048
_CACHE_BYTES = 32 << 20
_MOST_CACHE_BYTES = 256 << 20
_WIDE_STRIP_TILES = 4
_TIFF_HEADER_BYTES = 512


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
