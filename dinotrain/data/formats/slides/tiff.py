"""Reads slides that OpenSlide does not understand: OME-TIFF and Akoya's QPTIFF, in RGB or with a page per channel."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dinotrain.data.file_types import check_pixels
from dinotrain.data.formats.kinds import TIFF_SUFFIXES
from dinotrain.data.formats.memory_cache import in_memory
from dinotrain.data.formats.slides.scale import SlideScale
from dinotrain.errors import UserError

_MICRONS = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400}
_MICRONS_BY_TIFF_UNIT = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}
_NOT_THE_SLIDE = re.compile(r"(.*[ #])?(label|macro|overview|thumbnail|preview)( image)?", re.IGNORECASE)
_LIBTIFFS_COMPRESSIONS = (1, 5, 7, 8, 32773, 32946)  # none, LZW, JPEG, deflate, PackBits, deflate
_RGB_PHOTOMETRICS = (2, 6)  # RGB, and YCbCr, which is decoded to it


class _Level(NamedTuple):
    keyframe: Any  # the page whose header says how all of the level's pages are stored
    pages: list[Any]


class TiffSlide:
    """A slide with OpenSlide's `dimensions` and `level_downsamples`.

    It keeps no file open, so any thread may read it.
    """

    def __init__(self, path: Path, file: Any, max_pixels: int) -> None:
        """`file` is the slide, opened with tifffile."""
        self._path = path
        self._max_pixels = max_pixels
        self._cache_key = object()
        series = _main_series(file, path)
        self._levels = [_pages_in_file(level, file) for level in series.levels]
        # tifffile may look into the file when it sets up a decoder.
        self._decoders = {level.keyframe.offset: level.keyframe.decode for level in self._levels}
        keyframe, pages = self._levels[0]
        sizes = dict(zip(series.axes, series.shape, strict=True))
        if len(pages) > 1 and sizes.get("Z", 1) * sizes.get("T", 1) > 1:
            raise UserError(f"{path} has several depths or times, which cannot be tiled; store each in its own file")
        self.dimensions = keyframe.imagewidth, keyframe.imagelength
        self.level_downsamples = [keyframe.imagewidth / level.keyframe.imagewidth for level in self._levels]
        self.scale = _stated_scale(file, keyframe)
        self.is_first_page = keyframe.offset == file.pages.first.offset
        self.page_count = len(pages)
        self.dtype = keyframe.dtype
        self.is_rgb = keyframe.photometric in _RGB_PHOTOMETRICS and len(pages) == 1
        self._has_alpha = self.is_rgb and keyframe.samplesperpixel == 4 and keyframe.extrasamples in ((1,), (2,))
        self.is_tiled_rgb = keyframe.is_tiled and (keyframe.samplesperpixel, keyframe.bitspersample) == (3, 8)
        self.suits_openslide = self.is_tiled_rgb and self.is_rgb and self.is_first_page and _suits_libtiff(keyframe)
        self._blank = 255 if self.is_rgb and self.dtype == np.uint8 else 0  # where nothing was scanned

    def get_best_level_for_downsample(self, downsample: float) -> int:
        return max(int(np.searchsorted(self.level_downsamples, downsample, "right")) - 1, 0)

    def region(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> np.ndarray:
        """Read a region as [H, W, C]. `corner` is in pixels of the finest level, and `size` in those of `level`."""
        keyframe, pages = self._levels[level]
        width = min(size[0], keyframe.imagewidth)
        height = min(size[1], keyframe.imagelength)
        left, top = (round(pixel / self.level_downsamples[level]) for pixel in corner)
        left = min(left, keyframe.imagewidth - width)
        top = min(top, keyframe.imagelength - height)
        rows = range(top, top + height)
        columns = range(left, left + width)
        planes = []
        for page in pages:
            for plane in range(keyframe.shaped[0]):  # several if its samples are stored apart
                planes.append(self._plane(keyframe, page, plane, rows, columns))
        pixels = np.concatenate(planes, axis=2)
        if self._has_alpha:
            return np.where(pixels[..., 3:] > 0, pixels[..., :3], self._blank)
        return pixels

    def _plane(self, keyframe: Any, page: Any, plane: int, rows: range, columns: range) -> np.ndarray:
        """Assemble a rectangle of one page from the segments that it overlaps. A segment is a TIFF tile or strip."""
        if keyframe.is_final and not keyframe.is_tiled:  # uncompressed, and often a single strip
            dtype = self.dtype.newbyteorder(keyframe.parent.byteorder)
            stored = np.memmap(self._path, dtype, "r", page.dataoffsets[0], keyframe.shaped)
            return np.array(stored[plane, 0, rows.start : rows.stop, columns.start : columns.stop], self.dtype)
        segment_height = keyframe.tilelength or keyframe.rowsperstrip
        segment_width = keyframe.tilewidth or keyframe.imagewidth
        down = math.ceil(keyframe.imagelength / segment_height)
        across = math.ceil(keyframe.imagewidth / segment_width)
        check_pixels(segment_height, segment_width, keyframe.shaped[-1], self._max_pixels)
        pixels = np.full((len(rows), len(columns), keyframe.shaped[-1]), self._blank, self.dtype)
        for row in range(rows.start // segment_height, rows[-1] // segment_height + 1):
            into_rows, from_rows = _overlap(rows, row * segment_height, segment_height)
            for column in range(columns.start // segment_width, columns[-1] // segment_width + 1):
                into_columns, from_columns = _overlap(columns, column * segment_width, segment_width)
                index = (plane * down + row) * across + column
                if page.databytecounts[index]:
                    pixels[into_rows, into_columns] = self._segment(keyframe, page, index)[from_rows, from_columns]
        return pixels

    def _segment(self, keyframe: Any, page: Any, index: int) -> np.ndarray:
        """Decode a segment, or take it from the memory cache."""

        def decode() -> np.ndarray:
            with self._path.open("rb") as file:
                file.seek(page.dataoffsets[index])
                data = file.read(page.databytecounts[index])
            segment, _, _ = self._decoders[keyframe.offset](data, index, jpegtables=page.jpegtables)
            return segment[0]

        return in_memory((self._cache_key, page.dataoffsets[index]), decode)


def open_tiff_slide(path: Path, max_pixels: int) -> TiffSlide | None:
    """Open an OME-TIFF or QPTIFF. Return None for a file of another format."""
    import tifffile

    if path.suffix.lower() not in (*TIFF_SUFFIXES, ".tf2", ".qptiff"):
        return None
    with tifffile.TiffFile(path) as file:
        return TiffSlide(path, file, max_pixels) if file.is_ome or file.is_qpi else None


def _suits_libtiff(keyframe: Any) -> bool:
    """Return whether OpenSlide's libtiff reads the page. Uncompressed tiles must be a multiple of 1 KiB."""
    if keyframe.compression == 1 and keyframe.databytecounts[0] % 1024:
        return False
    return keyframe.planarconfig == 1 and keyframe.compression in _LIBTIFFS_COMPRESSIONS


def _overlap(wanted: range, start: int, length: int) -> tuple[slice, slice]:
    """Return the overlap of `wanted` and a segment, as a slice of `wanted` and as a slice of the segment."""
    first = max(wanted.start, start)
    stop = min(wanted.stop, start + length)
    return slice(first - wanted.start, stop - wanted.start), slice(first - start, stop - start)


def _pages_in_file(series: Any, file: Any) -> _Level:
    """An image may continue in other files. Their pages are left out, because each file is read as a separate slide."""
    pages = [page for page in series.pages if page is not None and page.parent is file]
    return _Level(pages[0].keyframe if pages else None, pages)


def _main_series(file: Any, path: Path) -> Any:
    """Return the largest series. Labels, overviews and coarser copies are ignored, and a second scan is refused."""
    scans = [series for series in file.series if _pages_in_file(series, file).pages]
    scans = [series for series in scans if not _NOT_THE_SLIDE.fullmatch(series.name)]
    if not scans:
        raise UserError(f"{path} holds only a slide's label or overview; leave it out")
    main = max(scans, key=lambda series: series.keyframe.imagewidth * series.keyframe.imagelength)
    microns = _stated_scale(file, main.keyframe).microns
    for other in scans:
        has_same_scale = microns and _stated_scale(file, other.keyframe).microns == microns
        is_twin = other.shape == main.shape
        if other is not main and (is_twin or (has_same_scale and not _is_coarser_copy(other, main))):
            raise UserError(f"{path} holds several scanned regions; store each in its own file")
    return main


def _is_coarser_copy(other: Any, main: Any) -> bool:
    """Converters that flatten a pyramid may repeat the finest level's scale for the others."""
    factor = round(main.keyframe.imagewidth / other.keyframe.imagewidth)
    width = main.keyframe.imagewidth / factor
    height = main.keyframe.imagelength / factor
    return abs(width - other.keyframe.imagewidth) <= 1 and abs(height - other.keyframe.imagelength) <= 1


def _stated_scale(file: Any, keyframe: Any) -> SlideScale:
    """Return the scale in the OME-XML, or else the scale in the TIFF's tags."""
    stated = _ome_scale(file.ome_metadata, keyframe) if file.is_ome else SlideScale(0, 0, 0)
    unit = _MICRONS_BY_TIFF_UNIT.get(keyframe.resolutionunit)
    if stated.microns or not unit or "XResolution" not in keyframe.tags or not all(keyframe.resolution):
        return stated
    across, down = keyframe.resolution
    return SlideScale.of(unit / across, unit / down, stated.magnification)


def _ome_scale(xml: str, keyframe: Any) -> SlideScale:
    """Return the scale of the first image in the OME-XML that has the size of `keyframe`."""
    root = ElementTree.fromstring(xml)
    magnifications = {
        element.get("ID"): element.get("NominalMagnification") for element in root.iterfind(".//{*}Objective")
    }
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        if (int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0))) != (keyframe.imagewidth, keyframe.imagelength):
            continue
        objective = image.find("{*}ObjectiveSettings")
        if objective is not None:
            magnification = magnifications.get(objective.get("ID"))
        elif len(magnifications) == 1:
            magnification = next(iter(magnifications.values()))
        else:
            magnification = None
        return SlideScale.of(_physical_size(pixels, "X"), _physical_size(pixels, "Y"), magnification)
    return SlideScale(0, 0, 0)


def _physical_size(pixels: ElementTree.Element, axis: str) -> float:
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return float(pixels.get(f"PhysicalSize{axis}", 0)) * _MICRONS.get(unit, 0)
