"""Slides that OpenSlide does not understand: OME-TIFF and Akoya's QPTIFF, in RGB or with a page for each channel."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dinotrain.data.file_types import check_pixels
from dinotrain.data.formats.blocks import in_memory
from dinotrain.data.formats.slides.scale import Scale
from dinotrain.errors import UserError

_MICRONS = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400}
_MICRONS_BY_TIFF_UNIT = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}
_NOT_THE_SLIDE = re.compile(r"(.*[ #])?(label|macro|overview|thumbnail|preview)( image)?", re.IGNORECASE)
_LIBTIFFS_COMPRESSIONS = (1, 5, 7, 8, 32773, 32946)  # none, LZW, JPEG, deflate, PackBits, deflate
_RGB_PHOTOMETRICS = (2, 6)  # RGB, and YCbCr, which is decoded to it


class _Level(NamedTuple):
    keyframe: Any  # the page that says how all of them are stored
    pages: list[Any]


class TiffSlide:
    """Has `dimensions` and `level_downsamples` as OpenSlide does. It keeps no file open, and any thread may read it."""

    def __init__(self, path: Path, file: Any, max_pixels: int) -> None:
        """`file` is tifffile's."""
        self._path = path
        self._max_pixels = max_pixels
        self._token = object()
        series = _main_series(file, path)
        self._levels = [_own_pages(level, file) for level in series.levels]
        # tifffile may look into the file when it sets up a decoder.
        self._decoders = {level.keyframe.offset: level.keyframe.decode for level in self._levels}
        keyframe, pages = self._levels[0]
        sizes = dict(zip(series.axes, series.shape, strict=True))
        if len(pages) > 1 and sizes.get("Z", 1) * sizes.get("T", 1) > 1:
            raise UserError(f"{path} has several depths or times, which cannot be tiled; store each in its own file")
        self.dimensions = keyframe.imagewidth, keyframe.imagelength
        self.level_downsamples = [keyframe.imagewidth / level.keyframe.imagewidth for level in self._levels]
        self.scale = _scale(file, keyframe)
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
        """[H, W, C]. `corner` counts pixels of the finest level, and `size` those of `level`."""
        keyframe, pages = self._levels[level]
        width = min(size[0], keyframe.imagewidth)
        height = min(size[1], keyframe.imagelength)
        left, top = (round(place / self.level_downsamples[level]) for place in corner)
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
        if keyframe.is_final and not keyframe.is_tiled:  # uncompressed, and often a single strip
            dtype = self.dtype.newbyteorder(keyframe.parent.byteorder)
            stored = np.memmap(self._path, dtype, "r", page.dataoffsets[0], keyframe.shaped)
            return np.array(stored[plane, 0, rows.start : rows.stop, columns.start : columns.stop], self.dtype)
        high = keyframe.tilelength or keyframe.rowsperstrip
        wide = keyframe.tilewidth or keyframe.imagewidth
        down = math.ceil(keyframe.imagelength / high)
        across = math.ceil(keyframe.imagewidth / wide)
        check_pixels(high, wide, keyframe.shaped[-1], self._max_pixels)
        pixels = np.full((len(rows), len(columns), keyframe.shaped[-1]), self._blank, self.dtype)
        for row in range(rows.start // high, rows[-1] // high + 1):
            into_rows, from_rows = _overlap(rows, row * high, high)
            for column in range(columns.start // wide, columns[-1] // wide + 1):
                into_columns, from_columns = _overlap(columns, column * wide, wide)
                index = (plane * down + row) * across + column
                if page.databytecounts[index]:
                    pixels[into_rows, into_columns] = self._segment(keyframe, page, index)[from_rows, from_columns]
        return pixels

    def _segment(self, keyframe: Any, page: Any, index: int) -> np.ndarray:
        """A tile or strip of the file."""

        def decode() -> np.ndarray:
            with self._path.open("rb") as file:
                file.seek(page.dataoffsets[index])
                data = file.read(page.databytecounts[index])
            segment, _, _ = self._decoders[keyframe.offset](data, index, jpegtables=page.jpegtables)
            return segment[0]

        return in_memory((self._token, page.dataoffsets[index]), decode)


def open_tiff_slide(path: Path, max_pixels: int) -> TiffSlide | None:
    """None for a file of another format."""
    import tifffile

    if path.suffix.lower() not in (".tif", ".tiff", ".btf", ".tf8", ".tf2", ".qptiff"):
        return None
    with tifffile.TiffFile(path) as file:
        return TiffSlide(path, file, max_pixels) if file.is_ome or file.is_qpi else None


def _suits_libtiff(keyframe: Any) -> bool:
    """OpenSlide's copy of it refuses an uncompressed tile whose size is no multiple of 1 KiB."""
    if keyframe.compression == 1 and keyframe.databytecounts[0] % 1024:
        return False
    return keyframe.planarconfig == 1 and keyframe.compression in _LIBTIFFS_COMPRESSIONS


def _overlap(wanted: range, start: int, length: int) -> tuple[slice, slice]:
    """What a segment shares with the wanted stretch: within that stretch, and within the segment."""
    first = max(wanted.start, start)
    stop = min(wanted.stop, start + length)
    return slice(first - wanted.start, stop - wanted.start), slice(first - start, stop - start)


def _own_pages(series: Any, file: Any) -> _Level:
    """An image may continue in other files, each of which is a slide of its own here."""
    pages = [page for page in series.pages if page is not None and page.parent is file]
    return _Level(pages[0].keyframe if pages else None, pages)


def _main_series(file: Any, path: Path) -> Any:
    """The largest. Beside it there may be its label, an overview and coarser copies, but no other scanned region."""
    scans = [series for series in file.series if _own_pages(series, file).pages]
    scans = [series for series in scans if not _NOT_THE_SLIDE.fullmatch(series.name)]
    if not scans:
        raise UserError(f"{path} holds only a slide's label or overview; leave it out")
    main = max(scans, key=lambda series: series.keyframe.imagewidth * series.keyframe.imagelength)
    microns = _scale(file, main.keyframe).microns
    for other in scans:
        has_same_scale = microns and _scale(file, other.keyframe).microns == microns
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


def _scale(file: Any, keyframe: Any) -> Scale:
    """That of the OME-XML, or else that of the TIFF's own tags."""
    stated = _ome_scale(file.ome_metadata, keyframe) if file.is_ome else Scale(0, 0, 0)
    unit = _MICRONS_BY_TIFF_UNIT.get(keyframe.resolutionunit)
    if stated.microns or not unit or "XResolution" not in keyframe.tags or not all(keyframe.resolution):
        return stated
    across, down = keyframe.resolution
    return Scale.of(unit / across, unit / down, stated.magnification)


def _ome_scale(xml: str, keyframe: Any) -> Scale:
    """Of the first image of this size."""
    root = ElementTree.fromstring(xml)
    powers = {one.get("ID"): one.get("NominalMagnification") for one in root.iterfind(".//{*}Objective")}
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        if (int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0))) != (keyframe.imagewidth, keyframe.imagelength):
            continue
        objective = image.find("{*}ObjectiveSettings")
        if objective is not None:
            power = powers.get(objective.get("ID"))
        else:
            power = next(iter(powers.values())) if len(powers) == 1 else None
        return Scale.of(_physical_size(pixels, "X"), _physical_size(pixels, "Y"), power)
    return Scale(0, 0, 0)


def _physical_size(pixels: ElementTree.Element, axis: str) -> float:
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return float(pixels.get(f"PhysicalSize{axis}", 0)) * _MICRONS.get(unit, 0)
