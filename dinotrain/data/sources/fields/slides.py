"""Whole slides, as tiles at the scale that was asked for."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.data import SourceConfig, TilesConfig
from dinotrain.data.sources.fields.containers import library
from dinotrain.data.sources.fields.tiles import Tiles
from dinotrain.errors import UserError

_CELLS = 8  # a tile is judged by 8 × 8 cells
_WINDOW = 2048
_CACHE_BYTES = 32 << 20
_GLASS, _BLACK = 215, 30


class Slides(Tiles):
    is_serial = False

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self.scanned_microns: list[float | None] = []  # for each slide; None if it states none
        super().__init__(root, names, settings)

    def open(self, path: Path) -> Any:
        slide = library("openslide", "slides").OpenSlide(path)
        slide.set_cache(_shared_cache(os.getpid()))
        return slide

    def measure(self, number: int) -> tuple[int, int, int]:
        slide = self.handle(number)
        width, height = slide.dimensions
        microns = float(slide.properties.get("openslide.mpp-x") or 0)
        self.scanned_microns.append(microns if 0 < microns < 50 else None)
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
