"""Whole slides, as tiles at the scale that was asked for."""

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
from dinotrain.data.formats.scans.dicom_studies import patients
from dinotrain.data.formats.scans.display import resized
from dinotrain.data.formats.signatures import is_dicom
from dinotrain.data.formats.slides.dicom import dicom_slides
from dinotrain.data.formats.slides.scale import Scale, credible_microns, zoom_to
from dinotrain.data.formats.slides.tiff import TiffSlide, open_tiff_slide
from dinotrain.data.formats.tiles import Tiles
from dinotrain.data.metadata.columns import Column
from dinotrain.errors import UserError

_CELLS = 8  # a tile is judged by 8 × 8 cells
_WINDOW = 2048
_CACHE_BYTES = 32 << 20
_GLASS, _BLACK = 215, 30


class Slides(Tiles):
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
        """OpenSlide reads whatever it understands, which of an OME-TIFF is plain RGB and the TIFF's own scale."""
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

    def survey(self, number: int) -> int:
        count = super().survey(number)
        slide = self.handle(number)
        correction = self._correction(number, slide) if isinstance(slide, TiffSlide) else None
        if correction and correction not in self.corrections:
            self.corrections.append(correction)
        return count

    def _correction(self, number: int, slide: TiffSlide) -> str | None:
        """The releases before this one read a file's first page: as a slide if it was tiled RGB, or else as a scene."""
        if not slide.is_first_page or slide.page_count > 1:
            return "only the first page of its OME-TIFF slides was read"
        if slide.suits_openslide:
            return "the scale in its OME-XML was ignored"
        span, columns, kept = self._grids[number]
        if not slide.is_tiled_rgb and len(kept) < slide.dimensions[1] // span * columns:
            return "the background of its OME-TIFF slides was tiled too"
        return None

    def measure(self, number: int) -> tuple[int, int, int]:
        slide = self.handle(number)
        width, height = slide.dimensions
        scale = _scale_of(slide)
        tiles = self.settings.tiles
        if self.path(number).suffix.lower() == ".mrxs" and not tiles.magnification:  # its 20× names the objective
            tiles = replace(tiles, trust_microns=True)
        self.scanned_microns.append(credible_microns(tiles, scale, self.path(number)))
        zoom = zoom_to(tiles, scale, self.path(number))
        return width, height, max(round(self.size * zoom), 1)

    def files(self, number: int) -> list[Path]:
        dicom_slide = self._dicom_slides.get(self.names[number])
        return dicom_slide.files if dicom_slide else super().files(number)

    def column_names(self) -> list[str]:
        return ["patient", *super().column_names()] if self._patients else super().column_names()

    def column(self, name: str) -> Column:
        if name == "patient" and self._patients:
            return self.by_file(self._patients.get(file, file) for file in self.names)
        return super().column(name)

    def read(self, number: int, item: int) -> np.ndarray:
        left, top, span = self.corner(number, item)
        region = self._region(number, (left, top), (span, span), self.size)
        return _resized(region, (self.size, self.size), Image.Resampling.LANCZOS)

    def foreground(self, number: int, span: int, rows: int, columns: int) -> np.ndarray:
        slide = self.handle(number)
        shares = np.empty((rows, columns))
        coarseness = slide.level_downsamples[slide.get_best_level_for_downsample(1.01 * span / _CELLS)]
        step = max(int(_WINDOW * coarseness / span), 1)
        for top in range(0, rows, step):
            for left in range(0, columns, step):
                part = shares[top : top + step, left : left + step]
                high, wide = part.shape
                region = self._region(number, (left * span, top * span), (wide * span, high * span), wide * _CELLS)
                is_tissue = _tissue(region, (wide * _CELLS, high * _CELLS))
                part[:] = is_tissue.reshape(high, _CELLS, wide, _CELLS).mean((1, 3))
        return shares

    def _region(
        self, number: int, corner: tuple[int, int], extent: tuple[int, int], least_width: int
    ) -> Image.Image | np.ndarray:
        """From the coarsest level that is fine enough. RGB of 8 bits comes as a picture, other channels as an array."""
        slide = self.handle(number)
        level = slide.get_best_level_for_downsample(1.01 * extent[0] / least_width)  # a level's factor is rarely whole
        wide, high = (max(round(side / slide.level_downsamples[level]), 1) for side in extent)
        if isinstance(slide, TiffSlide):
            pixels = slide.region(corner, level, (wide, high))
            is_picture = slide.is_rgb and pixels.dtype == np.uint8 and pixels.shape[2] == 3
            return Image.fromarray(pixels) if is_picture else pixels
        region = slide.read_region(corner, level, (wide, high))
        white = Image.new("RGB", region.size, "white")  # where nothing was scanned
        white.paste(region, mask=region)
        return white


def _resized(region: Image.Image | np.ndarray, size: tuple[int, int], how: Image.Resampling) -> np.ndarray:
    if isinstance(region, Image.Image):
        return np.asarray(region.resize(size, how))
    return resized(region, (size[1], size[0]), how)


def _tissue(region: Image.Image | np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Which cells show any. Fluorescence may be faint, so among channels only 0 is taken for nothing."""
    if isinstance(region, Image.Image):
        cells = _resized(region, size, Image.Resampling.BOX)
        return (cells.min(2) <= _GLASS) & (cells.max(2) >= _BLACK)
    is_scanned = np.asarray(region.any(2), np.float32)
    is_tissue = _resized(is_scanned, size, Image.Resampling.BOX) > 0
    if region.dtype == np.uint8 and region.shape[2] == 3:  # converters store brightfield as three channels too
        is_tissue &= _resized(region, size, Image.Resampling.BOX).min(2) <= _GLASS
    return is_tissue


def _scale_of(slide: Any) -> Scale:
    if isinstance(slide, TiffSlide):
        return slide.scale
    return Scale.of(*(slide.properties.get(f"openslide.{name}") for name in ("mpp-x", "mpp-y", "objective-power")))


@functools.cache
def _shared_cache(process: int) -> Any:
    """Each open slide would have one of its own."""
    return library("openslide", "slides").OpenSlideCache(_CACHE_BYTES)
