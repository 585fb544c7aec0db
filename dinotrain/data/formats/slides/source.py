"""The source for tiles of whole slides, at the scale that the user asks for."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.containers import library
from dinotrain.data.formats.kinds import is_dicom
from dinotrain.data.formats.scans.dicom_studies import patients
from dinotrain.data.formats.scans.display import resize_array
from dinotrain.data.formats.slides.dicom import dicom_slides
from dinotrain.data.formats.slides.scale import SlideScale, credible_microns, zoom_to
from dinotrain.data.formats.slides.tiff import TiffSlide, open_tiff_slide
from dinotrain.data.formats.tiles import TileSource
from dinotrain.data.metadata.columns import Column
from dinotrain.errors import UserError

_CELLS = 8  # a tile's foreground is measured on 8 × 8 cells
_WINDOW = 2048  # the side of the regions that are read to find the foreground
_CACHE_BYTES = 32 << 20
_GLASS = 215  # a cell whose channels are all brighter than this is empty glass
_BLACK = 30  # a cell whose channels are all darker than this is not tissue either
_LEVEL_TOLERANCE = 1.01  # a level's downsampling factor is rarely a whole number


class Slides(TileSource):
    is_serial = False

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        dicoms = {name for name in names if is_dicom(root / name)}
        self._dicom_slides = dicom_slides(root, sorted(dicoms))
        names = [name for name in names if name not in dicoms or name in self._dicom_slides]
        if not names:
            raise UserError(f"{root / min(dicoms)} is no level of a slide, but its label, its overview or the like")
        origins = [slide.origin for slide in self._dicom_slides.values()]
        self._patients = dict(zip(self._dicom_slides, patients(origins), strict=True))
        if self._patients:
            self.group_column = "patient"
        self.scanned_microns: list[float | None] = []  # for each slide; None if it states none
        super().__init__(root, names, settings)
        if dicoms:
            self.corrections.append("its DICOM slides were read frame by frame, with every level and the label")

    def open(self, path: Path) -> Any:
        """Prefer OpenSlide. Of an OME-TIFF, it understands only plain RGB and the scale in the TIFF's tags."""
        tiff = open_tiff_slide(path, self.settings.max_pixels)
        if tiff and not tiff.suits_openslide:
            return tiff
        slide = library("openslide", "slides").OpenSlide(path)
        if tiff and (self.settings.tiles.microns or self.settings.tiles.magnification):
            agrees = math.isclose(_scale_of(slide).microns, tiff.scale.microns, rel_tol=1e-3)
            if not agrees or (tiff.scale.magnification and not tiff.scale.microns):
                return tiff
        slide.set_cache(_shared_cache(os.getpid()))
        return slide

    def inspect_file(self, file_index: int) -> int:
        count = super().inspect_file(file_index)
        slide = self.handle(file_index)
        correction = self._correction(file_index, slide) if isinstance(slide, TiffSlide) else None
        if correction and correction not in self.corrections:
            self.corrections.append(correction)
        return count

    def _correction(self, file_index: int, slide: TiffSlide) -> str | None:
        """Earlier releases read only a file's first page: as a slide if it was tiled RGB, and otherwise as a scene."""
        if not slide.is_first_page or slide.page_count > 1:
            return "only the first page of its OME-TIFF slides was read"
        if slide.suits_openslide:
            return "the scale in its OME-XML was ignored"
        span, columns, kept = self._grids[file_index]
        if not slide.is_tiled_rgb and len(kept) < slide.dimensions[1] // span * columns:
            return "the background of its OME-TIFF slides was tiled too"
        return None

    def measure(self, file_index: int) -> tuple[int, int, int]:
        slide = self.handle(file_index)
        width, height = slide.dimensions
        scale = _scale_of(slide)
        tiles = self.settings.tiles
        # The magnification in a MIRAX file is that of the objective, and need not match the pixel size.
        if self.path(file_index).suffix.lower() == ".mrxs" and not tiles.magnification:
            tiles = replace(tiles, trust_microns=True)
        self.scanned_microns.append(credible_microns(tiles, scale, self.path(file_index)))
        zoom = zoom_to(tiles, scale, self.path(file_index))
        return width, height, max(round(self.size * zoom), 1)

    def files(self, file_index: int) -> list[Path]:
        dicom_slide = self._dicom_slides.get(self.names[file_index])
        return dicom_slide.files if dicom_slide else super().files(file_index)

    def column_names(self) -> list[str]:
        return ["patient", *super().column_names()] if self._patients else super().column_names()

    def column(self, name: str) -> Column:
        if name == "patient" and self._patients:
            return self.by_file(self._patients.get(file, file) for file in self.names)
        return super().column(name)

    def read(self, file_index: int, item: int) -> np.ndarray:
        left, top, span = self.tile_box(file_index, item)
        region = self._region(file_index, (left, top), (span, span), self.size)
        return _resize_region(region, (self.size, self.size), Image.Resampling.LANCZOS)

    def foreground(self, file_index: int, span: int, rows: int, columns: int) -> np.ndarray:
        slide = self.handle(file_index)
        shares = np.empty((rows, columns))
        downsample = slide.level_downsamples[slide.get_best_level_for_downsample(_LEVEL_TOLERANCE * span / _CELLS)]
        step = max(int(_WINDOW * downsample / span), 1)
        for top in range(0, rows, step):
            for left in range(0, columns, step):
                part = shares[top : top + step, left : left + step]
                height, width = part.shape
                corner = left * span, top * span
                region = self._region(file_index, corner, (width * span, height * span), width * _CELLS)
                is_tissue = _find_tissue(region, (width * _CELLS, height * _CELLS))
                part[:] = is_tissue.reshape(height, _CELLS, width, _CELLS).mean((1, 3))
        return shares

    def _region(
        self, file_index: int, corner: tuple[int, int], extent: tuple[int, int], min_width: int
    ) -> Image.Image | np.ndarray:
        """Read a region from the coarsest level that gives at least `min_width` pixels across.

        `corner` and `extent` count pixels of the finest level.
        8-bit RGB comes as a PIL image, and the rest as an array.
        """
        slide = self.handle(file_index)
        level = slide.get_best_level_for_downsample(_LEVEL_TOLERANCE * extent[0] / min_width)
        width, height = (max(round(side / slide.level_downsamples[level]), 1) for side in extent)
        if isinstance(slide, TiffSlide):
            pixels = slide.region(corner, level, (width, height))
            is_picture = slide.is_rgb and pixels.dtype == np.uint8 and pixels.shape[2] == 3
            return Image.fromarray(pixels) if is_picture else pixels
        region = slide.read_region(corner, level, (width, height))
        white = Image.new("RGB", region.size, "white")  # where nothing was scanned
        white.paste(region, mask=region)
        return white


def _resize_region(region: Image.Image | np.ndarray, size: tuple[int, int], resampling: Image.Resampling) -> np.ndarray:
    if isinstance(region, Image.Image):
        return np.asarray(region.resize(size, resampling))
    return resize_array(region, (size[1], size[0]), resampling)


def _find_tissue(region: Image.Image | np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return which cells show tissue. Fluorescence may be faint, so in an array of channels only 0 counts as empty."""
    if isinstance(region, Image.Image):
        cells = _resize_region(region, size, Image.Resampling.BOX)
        return (cells.min(2) <= _GLASS) & (cells.max(2) >= _BLACK)
    is_scanned = np.asarray(region.any(2), np.float32)
    is_tissue = _resize_region(is_scanned, size, Image.Resampling.BOX) > 0
    if region.dtype == np.uint8 and region.shape[2] == 3:  # converters store brightfield as three channels too
        is_tissue &= _resize_region(region, size, Image.Resampling.BOX).min(2) <= _GLASS
    return is_tissue


def _scale_of(slide: Any) -> SlideScale:
    if isinstance(slide, TiffSlide):
        return slide.scale
    return SlideScale.of(*(slide.properties.get(f"openslide.{name}") for name in ("mpp-x", "mpp-y", "objective-power")))


@functools.cache
def _shared_cache(pid: int) -> Any:
    """Return one tile cache for all slides of a process. By default, each open slide would have its own."""
    return library("openslide", "slides").OpenSlideCache(_CACHE_BYTES)
