"""Writes one map for each slide or scene of a source, from the predictions for its tiles."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from dinotrain.data.decode.images import turn_as_stored
from dinotrain.data.formats.scenes.source import SceneSource
from dinotrain.data.formats.slides.source import Slides
from dinotrain.data.sources.base import Source
from dinotrain.inference.maps.geotags import SIDECAR_SUFFIX, GeoTags, geotags
from dinotrain.inference.maps.layer import MapLayer
from dinotrain.inference.maps.preview import write_preview
from dinotrain.inference.maps.tiff import MapGrid, PlacedTile, write_tiff
from dinotrain.inference.maps.tiled_files import TiledFile, tiled_files
from dinotrain.inference.maps.whole_scenes import WholeScene, whole_scenes
from dinotrain.utils.files import replacing, shortened
from dinotrain.utils.terminal import progress

ReadPrediction = Callable[[int], np.ndarray | None]


def write_maps(source: Source, folder: Path, layer: MapLayer, read: ReadPrediction) -> int:
    """Write `folder/NAME.tif` for each slide or scene NAME that has tiles in `source`, and return their number.

    `read` gives the prediction for an image of `source` as [height, width, bands], or None if it was unreadable.
    It is called once for each tile, in rising order of index. A layer that is not dense also gets `folder/NAME.png`.
    A dense layer also gets a map of each GeoTIFF that is read whole.
    """
    taken: set[str] = set()

    def free_path(file_name: str) -> Path:
        name = _free_name(file_name, taken)
        taken.add(name.casefold())
        path = folder / f"{name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    written = 0
    for file in progress(tiled_files(source), "writing maps", " maps"):
        _write_map(file, free_path(file.name), layer, read)
        written += 1
    if not layer.is_dense:
        return written

    for scene in progress(whole_scenes(source), "writing maps", " maps"):
        path = free_path(source.key(scene.number))
        values = read(scene.number)
        if values is None:
            path.unlink(missing_ok=True)  # The scene may have been readable in an earlier run.
            _replace_sidecar(path, None)
        else:
            _write_whole_map(scene, path, layer, values)
            written += 1
    return written


def _free_name(file_name: str, taken: set[str]) -> str:
    """A relative path that stays within the folder. A pattern, or the name of a mixture's part, may hold `..`."""
    parts = [shortened(part) for part in file_name.split("/") if part not in ("", ".")]
    first_choice = "/".join("__" if part == ".." else part for part in parts)
    name = first_choice
    number = 1
    while name.casefold() in taken:  # some file systems ignore case
        number += 1
        name = f"{first_choice}_{number}"
    return name


def _write_map(file: TiledFile, path: Path, layer: MapLayer, read: ReadPrediction) -> None:
    side = file.source.size if layer.is_dense else 1  # of a tile, in pixels of the map
    grid = _map_grid(file, side)
    coordinates = GeoTags([], None)
    if isinstance(file.source, SceneSource):
        coordinates = geotags(file.source.georeference(file.file_index), grid.downsample)
    _replace_sidecar(path, coordinates.sidecar)
    tiles = _placed_tiles(file, side, layer, read)
    if layer.is_dense:
        write_tiff(path, grid, layer, tiles, coordinates.tags)
        return
    first_band = np.full((grid.height, grid.width), np.nan)
    write_tiff(path, grid, layer, _noting_first_band(tiles, first_band), coordinates.tags)
    write_preview(path.with_suffix(".png"), first_band, layer)


def _write_whole_map(scene: WholeScene, path: Path, layer: MapLayer, values: np.ndarray) -> None:
    values = turn_as_stored(values, scene.orientation)
    height, width, _ = values.shape
    grid = MapGrid(width, height, downsample=1, microns_per_pixel=None)
    coordinates = geotags(scene.place, grid.downsample)
    _replace_sidecar(path, coordinates.sidecar)
    write_tiff(path, grid, layer, iter([PlacedTile(0, 0, values)]), coordinates.tags)


def _map_grid(file: TiledFile, side: int) -> MapGrid:
    width, height, span = file.source.extent(file.file_index)
    downsample = span / side
    scanned_microns = file.source.scanned_microns[file.file_index] if isinstance(file.source, Slides) else None
    microns_per_pixel = scanned_microns * downsample if scanned_microns else None
    return MapGrid(width * side // span, height * side // span, downsample, microns_per_pixel)


def _replace_sidecar(map_path: Path, content: bytes | None) -> None:
    """GDAL prefers a sidecar to the map's own tags, so that of an earlier map must not stay."""
    path = map_path.with_name(map_path.name + SIDECAR_SUFFIX)
    if content is None:
        path.unlink(missing_ok=True)
        return
    with replacing(path) as file:
        file.write(content)


def _placed_tiles(file: TiledFile, side: int, layer: MapLayer, read: ReadPrediction) -> Iterator[PlacedTile]:
    shape = (side, side, len(layer.bands))
    for item, index in zip(file.items, file.indices, strict=True):
        values = read(int(index))
        if values is None:
            continue
        if values.shape != shape:
            raise ValueError(f"the prediction for a tile of {file.name} has the shape {values.shape}, not {shape}")
        left, top, span = file.source.tile_box(file.file_index, item)
        yield PlacedTile(left // span * side, top // span * side, values)


def _noting_first_band(tiles: Iterator[PlacedTile], first_band: np.ndarray) -> Iterator[PlacedTile]:
    """Pass on tiles of one pixel each, and copy their first values into `first_band`."""
    for tile in tiles:
        first_band[tile.top, tile.left] = tile.values[0, 0, 0]
        yield tile
