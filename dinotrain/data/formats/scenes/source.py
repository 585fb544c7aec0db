"""The source for tiles of satellite scenes and other large TIFFs.

GDAL reads a tile's window, and `decode.bands` turns its values into pixels.
"""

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
from dinotrain.data.decode.plain_tiff import encode_tiff
from dinotrain.data.formats.containers import library
from dinotrain.data.formats.disk_cache import CacheBlock, DiskCache
from dinotrain.data.formats.scenes.geotiffs import SCALE_IGNORED, GeoTiffHeader, read_header, refuse_mixed_types
from dinotrain.data.formats.tiles import TileSource
from dinotrain.data.sources.indices import part_of
from dinotrain.errors import UnreadableImage, UserError

_CACHE_FORMAT = 2  # the version of the cached tiles
_WINDOW_BYTES = 16 << 20  # so much is read at once to find the foreground
_MIN_GDAL_CACHE_BYTES = 32 << 20
_MAX_GDAL_CACHE_BYTES = 256 << 20
_WIDE_STRIP_TILES = 4  # tiles are cached if the file's strips are at least so many tiles wide
_TIFF_HEADER_BYTES = 512
_FILES_PROBED = 16

_Window = tuple[tuple[int, int], tuple[int, int]]  # the start and stop of the rows, and of the columns


class Georeference(NamedTuple):
    """Where a scene lies, in rasterio's types. What the scene does not state is None or empty."""

    crs: Any
    transform: Any
    gcps: list[Any]  # ground control points
    gcp_crs: Any
    rpcs: Any  # rational polynomial coefficients

    @classmethod
    def of(cls, scene: Any) -> "Georeference":
        """`scene` is an open file of rasterio."""
        transform = None if scene.transform.is_identity else scene.transform  # GDAL's default
        gcps, gcp_crs = scene.gcps
        return cls(scene.crs, transform, gcps, gcp_crs, scene.rpcs)


class _SceneInfo(NamedTuple):
    """What the source needs to know to read one scene."""

    header: GeoTiffHeader
    indexes: list[int]  # the bands to read, which rasterio counts from 1
    pixel_bytes: int  # the size of one pixel in an encoded tile
    gdal_cache_bytes: int

    @property
    def may_have_gaps(self) -> bool:
        bands = self.header.bands
        is_marked = self.header.has_mask or bands.alpha is not None or bands.nodata is not None
        return is_marked or self.header.dtype.kind == "f"


class SceneSource(TileSource):
    """In a TIFF with strips, one tile costs as much as its whole row, so such rows are cached on the disk once read."""

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._infos: list[_SceneInfo] = []
        self._row_starts: list[np.ndarray] = []  # for each file, the first item of each row of tiles
        self._examples: dict[str, str] = {}  # a file for each type of value
        self._has_geotiffs = False
        self._cache = DiskCache("scenes", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()

    def inspect_file(self, file_index: int) -> int:
        count = super().inspect_file(file_index)
        scene = self.handle(file_index)
        info = self._infos[file_index]
        span, columns, kept = self._grids[file_index]
        starts = kept.searchsorted(np.arange(scene.height // span + 1) * columns)
        self._row_starts.append(starts)
        has_wide_strips = scene.block_shapes[0][1] == scene.width >= _WIDE_STRIP_TILES * span
        tile_bytes = _TIFF_HEADER_BYTES + span**2 * info.pixel_bytes
        blocks = []
        if has_wide_strips:
            blocks = [CacheBlock(tiles, tiles * tile_bytes) for tiles in np.diff(starts).tolist()]
        reading_id = f"{_CACHE_FORMAT} {span} {hashlib.sha256(kept.tobytes()).hexdigest()}"
        self._cache.add_file(self.names[file_index], self.files(file_index), reading_id, blocks)
        for correction in self._corrections(file_index):
            if correction not in self.corrections:
                self.corrections.append(correction)
        return count

    def files(self, file_index: int) -> list[Path]:
        return [Path(name) for name in self.handle(file_index).files]  # a mask may lie beside the scene

    def open(self, path: Path) -> Any:
        with warnings.catch_warnings(action="ignore"):  # rasterio warns if the file has no coordinates
            return library("rasterio", "geo").open(path)

    def measure(self, file_index: int) -> tuple[int, int, int]:
        if self.settings.tiles.microns or self.settings.tiles.magnification:
            raise UserError(f"{self.path(file_index)} is no slide; set data.tiles.microns and .magnification to null")
        scene = self.handle(file_index)
        if scene.subdatasets:
            raise UserError(f"{self.path(file_index)} has several pages, which cannot be tiled; store them as bands")
        header = read_header(self.path(file_index))
        info = _describe_scene(scene, header, self.size)
        self._infos.append(info)
        self._has_geotiffs |= header.bands.is_geotiff
        self._examples.setdefault(info.header.unit, str(self.path(file_index)))
        # Ordinary pictures of 8 and 16 bits may be mixed, because each uses its type's whole range.
        if self._has_geotiffs or set(self._examples) != {"uint8", "uint16"}:
            refuse_mixed_types(self._examples)
        _limit_block_cache(info.gdal_cache_bytes)
        return scene.width, scene.height, self.size

    def georeference(self, file_index: int) -> Georeference:
        try:
            with self._translating_errors(file_index):
                return Georeference.of(self.handle(file_index))
        except UnreadableImage as error:
            raise UserError(f"cannot read the coordinates of {self.path(file_index)}: {error}") from error

    def read(self, file_index: int, item: int) -> np.ndarray | bytes:
        starts = self._row_starts[file_index]
        row, position = part_of(starts, item)

        def encode_row() -> Iterator[bytes]:
            for tile in range(starts[row], starts[row + 1]):
                yield self._tile(file_index, tile)

        return self._cache.item(file_index, row, position, encode_row) or self._tile(file_index, item)

    def _tile(self, file_index: int, item: int) -> bytes:
        """Read a tile from the scene, and encode it as a TIFF."""
        left, top, span = self.tile_box(file_index, item)
        scene = self.handle(file_index)
        info = self._infos[file_index]
        _limit_block_cache(info.gdal_cache_bytes)
        window = (top, top + span), (left, left + span)
        values = scene.read(info.indexes, window=window).transpose(1, 2, 0)
        mask = self._mask(file_index, window)
        bands = info.header.bands
        if bands.alpha is not None and bands.palette is None:
            return _as_geotiff(values, bands, mask)
        stored = interpret(values, bands, len(info.indexes), mask)
        return encode_tiff(stored.values[..., : stored.channels])

    def _mask(self, file_index: int, window: _Window) -> np.ndarray | None:
        """Read the mask as [H, W, 1], or as [H, W, C] if each band has one. Return None if the scene has no mask."""
        scene = self.handle(file_index)
        info = self._infos[file_index]
        if not info.header.has_mask:
            return None
        is_shared = any(flag.name == "per_dataset" for flag in scene.mask_flag_enums[0])
        return scene.read_masks([1] if is_shared else info.indexes, window=window).transpose(1, 2, 0)

    def foreground(self, file_index: int, span: int, rows: int, columns: int) -> np.ndarray:
        info = self._infos[file_index]
        shares = np.ones((rows, columns))
        if not info.may_have_gaps:
            return shares
        tiles = max(_WINDOW_BYTES // (span**2 * info.pixel_bytes), 1)
        across = min(tiles, columns)
        down = tiles // across
        for top in range(0, rows, down):
            for left in range(0, columns, across):
                part = shares[top : top + down, left : left + across]
                part_rows, part_columns = part.shape
                window = (top * span, (top + part_rows) * span), (left * span, (left + part_columns) * span)
                has_data = self._has_data(file_index, window)
                part[:] = has_data.reshape(part_rows, span, part_columns, span).mean((1, 3))
        return shares

    def _has_data(self, file_index: int, window: _Window) -> np.ndarray:
        """Return [H, W]: whether each pixel is visible and has a value in some band."""
        scene = self.handle(file_index)
        info = self._infos[file_index]
        bands = info.header.bands
        (top, bottom), (left, right) = window
        has_data = np.ones((1, bottom - top, right - left), bool)
        if bands.nodata is not None or info.header.dtype.kind == "f":
            indexes = [index for index in info.indexes if index - 1 != bands.alpha]
            values = scene.read(indexes, window=window)
            has_data = np.isfinite(values)
            is_missing = is_nodata(values, bands.nodata)
            if is_missing is not None:
                has_data &= ~is_missing
        if bands.alpha is not None:
            has_data &= scene.read(bands.alpha + 1, window=window) != 0
        mask = self._mask(file_index, window)
        if mask is not None:
            has_data &= mask.any(2)
        return np.asarray(has_data.any(0))

    def _corrections(self, file_index: int) -> Iterator[str]:
        """Say how earlier releases misread this scene."""
        header = self._infos[file_index].header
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
        if header.dtype.kind == "f" and self._drops_untagged_nan(file_index):
            yield "tiles of NaN were taken for data"

    def _drops_untagged_nan(self, file_index: int) -> bool:
        """Return whether tiles were dropped for holding NaN although NaN is not the no-data value.

        If a tile could have been dropped for another reason, the first dropped tile decides, in the first few files.
        """
        scene = self.handle(file_index)
        header = self._infos[file_index].header
        span, columns, kept = self._grids[file_index]
        dropped = np.setdiff1d(np.arange(scene.height // span * columns), kept)
        nodata = header.bands.nodata
        if not len(dropped) or (nodata is not None and math.isnan(nodata)):
            return False
        if nodata is None and not header.has_mask:
            return True
        if file_index >= _FILES_PROBED:
            return False
        row, column = divmod(int(dropped[0]), columns)
        window = (row * span, (row + 1) * span), (column * span, (column + 1) * span)
        return bool(np.isnan(scene.read(1, window=window)).any())


def _describe_scene(scene: Any, header: GeoTiffHeader, span: int) -> _SceneInfo:
    """Complete `header` with GDAL's view, which includes sidecar files, and which turns CMYK and the like into RGBA."""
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
    has_mask = any(map(_is_stored_mask, scene.mask_flag_enums))
    # GDAL's cache holds the blocks of a row of tiles. With less, each tile would decode a striped file's width.
    block_height = max(height for height, _ in scene.block_shapes)
    stored_bytes = scene.count * header.dtype.itemsize
    row_bytes = (span + block_height) * scene.width * (stored_bytes + scene.count * has_mask)
    gdal_cache_bytes = min(max(row_bytes * 5 // 4, _MIN_GDAL_CACHE_BYTES), _MAX_GDAL_CACHE_BYTES)
    pixel_bytes = stored_bytes
    if bands.palette is not None:
        pixel_bytes = 3
    elif bands.is_scaled and bands.alpha is None:
        pixel_bytes = 4 * count
    header = header._replace(bands=bands, has_mask=has_mask)
    return _SceneInfo(header, list(range(1, count + 1)), pixel_bytes, gdal_cache_bytes)


def _is_stored_mask(flags: Sequence[Any]) -> bool:
    """Any other flag says that GDAL derives the band's mask from no-data or alpha, or that all pixels are valid."""
    return all(flag.name == "per_dataset" for flag in flags)


def _as_geotiff(values: np.ndarray, bands: Bands, mask: np.ndarray | None) -> bytes:
    """Encode a tile that has alpha together with its tags, for the decoder to interpret.

    Only the network's number of channels tells whether alpha hides pixels or is a band.
    """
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
    """By default, GDAL's block cache takes 5% of the machine's memory in each worker."""
    library("rasterio.env", "geo").set_gdal_config("GDAL_CACHEMAX", size)
