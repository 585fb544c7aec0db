"""Writes a map as a compressed, tiled TIFF, without ever holding all of it.

The TIFF's own tiles are called blocks here. They need not line up with the tiles that were predicted.
"""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import numpy as np

from dinotrain.data.decode.bands import GDAL_METADATA, GDAL_NODATA
from dinotrain.inference.maps.layer import MapLayer
from dinotrain.utils.files import replacing

FORMAT = 1  # the version of the JSON in the TIFF's description
_DENSE_BLOCK_SIDE = 256
_PER_TILE_BLOCK_SIDE = 64  # smaller, because such a map is small but may have many bands
_MAX_CLASSIC_TIFF_BYTES = 2**31  # before compression; this leaves ample room below the format's 4 GiB
_MICRONS_PER_CM = 10_000

Tag = tuple[int | str, int | str, int | None, Any, bool]  # as in tifffile: code, type, count, value, first page only


class MapGrid(NamedTuple):
    """A map's pixels. Its top left corner is that of the slide or scene."""

    width: int
    height: int
    downsample: float  # the side of one pixel, in full-resolution pixels of the slide or scene
    microns_per_pixel: float | None


class PlacedTile(NamedTuple):
    left: int  # in pixels of the map
    top: int
    values: np.ndarray  # [height, width, bands]


def write_tiff(path: Path, grid: MapGrid, layer: MapLayer, tiles: Iterator[PlacedTile], tags: Sequence[Tag]) -> None:
    """`tiles` must come row by row. `tags` are added to those that every map has."""
    import tifffile

    band_count = len(layer.bands)
    block_side = _DENSE_BLOCK_SIDE if layer.is_dense else _PER_TILE_BLOCK_SIDE
    raw_bytes = grid.height * grid.width * band_count * np.dtype(layer.dtype).itemsize
    options: dict[str, Any] = {"shape": (grid.height, grid.width)}
    if band_count > 1:
        options["shape"] += (band_count,)
        options["planarconfig"] = "contig"
    if grid.microns_per_pixel:
        pixels_per_cm = _MICRONS_PER_CM / grid.microns_per_pixel
        options["resolution"] = (pixels_per_cm, pixels_per_cm)
        options["resolutionunit"] = "centimeter"
    with replacing(path) as file, tifffile.TiffWriter(file, bigtiff=raw_bytes > _MAX_CLASSIC_TIFF_BYTES) as writer:
        writer.write(
            _compressed_blocks(grid, layer, tiles, block_side),
            dtype=layer.dtype,
            tile=(block_side, block_side),
            compression="zlib",
            photometric="minisblack",
            description=_description(grid, layer),
            metadata=None,
            software="dinotrain",
            extratags=[*_band_tags(layer), *tags],
            **options,
        )


def _compressed_blocks(grid: MapGrid, layer: MapLayer, tiles: Iterator[PlacedTile], side: int) -> Iterator[bytes]:
    """Yield the blocks row by row. Only those that the current row of tiles touches are in memory."""
    empty = np.full((side, side, len(layer.bands)), layer.nodata, layer.dtype)
    # TIFF allows leaving a block out, but only readers that know GDAL's no-data tag would fill it correctly.
    compressed_empty = zlib.compress(empty.data)
    blocks: dict[tuple[int, int], np.ndarray] = {}
    tile = next(tiles, None)
    for row in range(math.ceil(grid.height / side)):
        while tile is not None and tile.top < (row + 1) * side:
            _paste(tile, blocks, empty)
            tile = next(tiles, None)
        for column in range(math.ceil(grid.width / side)):
            block = blocks.pop((row, column), None)
            yield compressed_empty if block is None else zlib.compress(block.data)


def _paste(tile: PlacedTile, blocks: dict[tuple[int, int], np.ndarray], empty: np.ndarray) -> None:
    """Copy a tile into the blocks that it overlaps. Those that `blocks` lacks start as copies of `empty`."""
    height, width, _ = tile.values.shape
    rows = _overlaps(tile.top, height, len(empty))
    columns = _overlaps(tile.left, width, len(empty))
    for (row, into_rows, from_rows), (column, into_columns, from_columns) in product(rows, columns):
        if (row, column) not in blocks:
            blocks[row, column] = empty.copy()
        blocks[row, column][into_rows, into_columns] = tile.values[from_rows, from_columns]


def _overlaps(tile_start: int, tile_side: int, block_side: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis, yield each block that a tile overlaps, with the overlap within the block and within the tile."""
    tile_stop = tile_start + tile_side
    for block in range(tile_start // block_side, math.ceil(tile_stop / block_side)):
        block_start = block * block_side
        start = max(tile_start, block_start)
        stop = min(tile_stop, block_start + block_side)
        yield block, slice(start - block_start, stop - block_start), slice(start - tile_start, stop - tile_start)


def _description(grid: MapGrid, layer: MapLayer) -> str:
    facts = {
        "format": FORMAT,
        "bands": layer.bands,
        "classes": list(layer.classes),
        "downsample": grid.downsample,
        "microns_per_pixel": grid.microns_per_pixel,
    }
    return json.dumps(facts)


def _band_tags(layer: MapLayer) -> list[Tag]:
    """The bands' names and the no-data value, as GDAL stores them."""
    items = []
    for band, name in enumerate(layer.bands):
        text = escape(escape(name))  # GDAL unescapes a value once more after it has parsed the XML
        items.append(f'<Item name="DESCRIPTION" sample="{band}" role="description">{text}</Item>')
    metadata = f"<GDALMetadata>{''.join(items)}</GDALMetadata>".encode(errors="backslashreplace")
    return [(GDAL_METADATA, "s", 0, metadata, True), (GDAL_NODATA, "s", 0, f"{layer.nodata:.17g}", True)]
