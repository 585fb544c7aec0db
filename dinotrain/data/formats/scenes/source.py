"""Satellite scenes and other large TIFFs, as tiles. GDAL reads a window, and `decode.bands` says what it means."""

import hashlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.decode.bands import GDAL_METADATA, GDAL_NODATA, KEEP_EMPTY, Bands, interpret, is_nodata
from dinotrain.data.decode.plain_tiff import as_file
from dinotrain.data.formats.containers import library
from dinotrain.data.formats.disk_cache import Block, DiskCache
from dinotrain.data.formats.scenes.geotiffs import SCALE_IGNORED, Header, read_header, refuse_mixed_types
from dinotrain.data.formats.tiles import Tiles
from dinotrain.data.sources.indices import part_of
from dinotrain.errors import UserError

_FORMAT = 2  # of the cached tiles
_WINDOW_BYTES = 16 << 20
_CACHE_BYTES = 32 << 20
_MOST_CACHE_BYTES = 256 << 20
_WIDE_STRIP_TILES = 4
_TIFF_HEADER_BYTES = 512
_FILES_PROBED = 16

Window = tuple[tuple[int, int], tuple[int, int]]  # of rows, and of columns


class _Reading(NamedTuple):
    """Of a scene."""

    header: Header
    indexes: list[int]  # of the bands, from 1
    pixel_bytes: int  # in a tile's file
    cache_bytes: int

    @property
    def may_have_gaps(self) -> bool:
        bands = self.header.bands
        is_marked = self.header.has_mask or bands.alpha is not None or bands.nodata is not None
        return is_marked or self.header.dtype.kind == "f"


class Scenes(Tiles):
    """In a file of strips, one tile costs as much as its whole row, so such rows are kept on the disk once read."""

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._readings: list[_Reading] = []
        self._row_starts: list[np.ndarray] = []  # for each file, the first item of each row of tiles
        self._examples: dict[str, str] = {}  # a file for each type of value
        self._has_geotiffs = False
        self._cache = DiskCache("scenes", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()

    def survey(self, number: int) -> int:
        count = super().survey(number)
        scene = self.handle(number)
        reading = self._readings[number]
        span, columns, kept = self._grids[number]
        starts = kept.searchsorted(np.arange(scene.height // span + 1) * columns)
        self._row_starts.append(starts)
        has_wide_strips = scene.block_shapes[0][1] == scene.width >= _WIDE_STRIP_TILES * span
        tile_bytes = _TIFF_HEADER_BYTES + span**2 * reading.pixel_bytes
        blocks = [Block(tiles, tiles * tile_bytes) for tiles in np.diff(starts).tolist()] if has_wide_strips else []
        how = f"{_FORMAT} {span} {hashlib.sha256(kept.tobytes()).hexdigest()}"
        self._cache.add_file(self.names[number], self.files(number), how, blocks)
        self.corrections += [one for one in self._corrections(number) if one not in self.corrections]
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
        header = read_header(self.path(number))
        reading = _reading_of(scene, header, self.size)
        self._readings.append(reading)
        self._has_geotiffs |= header.bands.is_geotiff
        self._examples.setdefault(reading.header.unit, str(self.path(number)))
        if self._has_geotiffs or set(self._examples) != {"uint8", "uint16"}:  # pictures fill their type's range
            refuse_mixed_types(self._examples)
        _limit_block_cache(reading.cache_bytes)
        return scene.width, scene.height, self.size

    def read(self, number: int, item: int) -> np.ndarray | bytes:
        starts = self._row_starts[number]
        row, place = part_of(starts, item)
        items = range(starts[row], starts[row + 1])

        def files() -> Iterator[bytes]:
            return (self._tile(number, one) for one in items)

        return self._cache.item(number, row, place, files) or self._tile(number, item)

    def _tile(self, number: int, item: int) -> bytes:
        left, top, span = self.corner(number, item)
        scene = self.handle(number)
        reading = self._readings[number]
        _limit_block_cache(reading.cache_bytes)
        window = (top, top + span), (left, left + span)
        values = scene.read(reading.indexes, window=window).transpose(1, 2, 0)
        mask = self._mask(number, window)
        bands = reading.header.bands
        if bands.alpha is not None and bands.palette is None:
            return _as_geotiff(values, bands, mask)
        stored = interpret(values, bands, len(reading.indexes), mask)
        return as_file(stored.values[..., : stored.channels])

    def _mask(self, number: int, window: Window) -> np.ndarray | None:
        """[H, W, 1], or [H, W, C] if each band has its own."""
        scene = self.handle(number)
        reading = self._readings[number]
        if not reading.header.has_mask:
            return None
        is_shared = any(flag.name == "per_dataset" for flag in scene.mask_flag_enums[0])
        return scene.read_masks([1] if is_shared else reading.indexes, window=window).transpose(1, 2, 0)

    def foreground(self, number: int, span: int, rows: int, columns: int) -> np.ndarray:
        reading = self._readings[number]
        shares = np.ones((rows, columns))
        if not reading.may_have_gaps:
            return shares
        tiles = max(_WINDOW_BYTES // (span**2 * reading.pixel_bytes), 1)
        across = min(tiles, columns)
        down = tiles // across
        for top in range(0, rows, down):
            for left in range(0, columns, across):
                part = shares[top : top + down, left : left + across]
                high, wide = part.shape
                window = (top * span, (top + high) * span), (left * span, (left + wide) * span)
                part[:] = self._has_data(number, window).reshape(high, span, wide, span).mean((1, 3))
        return shares

    def _has_data(self, number: int, window: Window) -> np.ndarray:
        """[H, W]: whether a pixel is visible, and any of its bands has a value."""
        scene = self.handle(number)
        reading = self._readings[number]
        bands = reading.header.bands
        (top, bottom), (left, right) = window
        has_data = np.ones((1, bottom - top, right - left), bool)
        if bands.nodata is not None or reading.header.dtype.kind == "f":
            indexes = [index for index in reading.indexes if index - 1 != bands.alpha]
            values = scene.read(indexes, window=window)
            has_data = np.isfinite(values)
            if (is_missing := is_nodata(values, bands.nodata)) is not None:
                has_data &= ~is_missing
        if bands.alpha is not None:
            has_data &= scene.read(bands.alpha + 1, window=window) != 0
        if (mask := self._mask(number, window)) is not None:
            has_data &= mask.any(2)
        return np.asarray(has_data.any(0))

    def _corrections(self, number: int) -> Iterator[str]:
        header = self._readings[number].header
        bands = header.bands
        if bands.is_scaled:
            yield SCALE_IGNORED
        if bands.alpha is not None:
            yield "their alpha band was left out of the tiles"
        if bands.palette is not None:
            yield "their palette was ignored"
        if bands.is_inverted or bands.bits < 8:
            yield "their grey levels were taken as stored"
        if header.has_mask and bands.nodata is not None:
            yield "their no-data value was ignored beside their mask"
        if header.dtype.kind == "f" and self._drops_untagged_nan(number):
            yield "tiles of NaN were taken for data"

    def _drops_untagged_nan(self, number: int) -> bool:
        """Where a tile may have been dropped for another reason, the first dropped tile of the first files tells."""
        scene = self.handle(number)
        header = self._readings[number].header
        span, columns, kept = self._grids[number]
        dropped = np.setdiff1d(np.arange(scene.height // span * columns), kept)
        nodata = header.bands.nodata
        if not len(dropped) or (nodata is not None and math.isnan(nodata)):
            return False
        if nodata is None and not header.has_mask:
            return True
        if number >= _FILES_PROBED:
            return False
        top, left = (span * place for place in divmod(int(dropped[0]), columns))
        return bool(np.isnan(scene.read(1, window=((top, top + span), (left, left + span)))).any())


def _reading_of(scene: Any, header: Header, span: int) -> _Reading:
    """GDAL has the last word on what a file beside the scene may state. It also turns CMYK and the like into RGBA."""
    count = 3 if header.needs_conversion else scene.count
    alphas = [band for band, kind in enumerate(scene.colorinterp[:count]) if kind.name == "alpha" and count > 1]
    bands = header.bands._replace(
        is_geotiff=True,
        alpha=max(alphas, default=None),
        nodata=scene.nodata,
        scales=scene.scales[:count],
        offsets=scene.offsets[:count],
        may_be_empty=True,  # data.tiles.min_foreground decides that
    )
    has_mask = any({flag.name for flag in flags} <= {"per_dataset"} for flags in scene.mask_flag_enums)
    # GDAL's cache holds the blocks of a row of tiles. With less, each tile would decode a striped file's width.
    block_height = max(height for height, _ in scene.block_shapes)
    stored_bytes = scene.count * header.dtype.itemsize
    row_bytes = (span + block_height) * scene.width * (stored_bytes + scene.count * has_mask)
    cache_bytes = min(max(row_bytes * 5 // 4, _CACHE_BYTES), _MOST_CACHE_BYTES)
    pixel_bytes = stored_bytes
    if bands.palette is not None:
        pixel_bytes = 3
    elif bands.is_scaled and bands.alpha is None:
        pixel_bytes = 4 * count
    header = header._replace(bands=bands, has_mask=has_mask)
    return _Reading(header, list(range(1, count + 1)), pixel_bytes, cache_bytes)


def _as_geotiff(values: np.ndarray, bands: Bands, mask: np.ndarray | None) -> bytes:
    """Only the network's channels tell whether alpha hides pixels or is a band, so such a tile keeps its tags."""
    import tifffile

    items = [f'<Item name="{KEEP_EMPTY}">YES</Item>']
    items.append(f'<Item name="COLORINTERP" sample="{bands.alpha}" role="colorinterp">Alpha</Item>')
    if bands.is_scaled:
        for band, (scale, offset) in enumerate(zip(bands.scales, bands.offsets, strict=True)):
            items.append(f'<Item name="SCALE" sample="{band}" role="scale">{scale!r}</Item>')
            items.append(f'<Item name="OFFSET" sample="{band}" role="offset">{offset!r}</Item>')
    tags = [(GDAL_METADATA, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>", True)]
    if bands.nodata is not None:
        tags.append((GDAL_NODATA, "s", 0, repr(bands.nodata), True))
    extras = ["unspecified"] * (values.shape[2] - (1 if bands.is_grey else 3))
    if extras and bands.alpha == values.shape[2] - 1:
        extras[-1] = "assocalpha" if bands.is_premultiplied else "unassalpha"
    grey = "miniswhite" if bands.is_inverted else "minisblack"
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(
            values,
            photometric=grey if bands.is_grey else "rgb",
            planarconfig="contig",
            extrasamples=extras,
            extratags=tags,
            metadata=None,
        )
        if mask is not None:
            writer.write(mask.any(2), photometric="mask", subfiletype=tifffile.FILETYPE.MASK, metadata=None)
    return file.getvalue()


def _limit_block_cache(size: int) -> None:
    """By default it takes 5% of the machine's memory, in each worker."""
    library("rasterio.env", "geo").set_gdal_config("GDAL_CACHEMAX", size)
