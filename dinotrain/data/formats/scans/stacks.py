"""TIFFs that say they are volumes or time series, as ImageJ, OME-TIFF and tifffile do. Each plane is an image."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.errors import UnclearData
from dinotrain.data.file_types import check_pixels
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.kinds import IMAGES
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import part_of, spread

_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk")
_PLANE_AXES = "ZT"
_IMAGE_AXES = "CYXS"
_FILES_LOOKED_AT = 8


class _Series(NamedTuple):
    number: int  # among the file's
    pages: np.ndarray  # [planes, the pages of one]


class Stacks(Containers):
    SECTION, group_column = "folder", "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._series: list[list[_Series]] = []  # for each file
        self._series_starts: list[np.ndarray] = []
        super().__init__(root, names, settings)

    def open(self, path: Path) -> Any:
        return _opened(path)

    def survey(self, number: int) -> int:
        all_series = self.handle(number).series
        size = _size(all_series[0])
        own = [_Series(place, _pages(series)) for place, series in enumerate(all_series) if _size(series) == size]
        self._series.append(own)
        self._series_starts.append(np.cumsum([0, *(len(series.pages) for series in own)]))
        return int(self._series_starts[-1][-1])

    def read(self, number: int, item: int) -> np.ndarray:
        place, plane = part_of(self._series_starts[number], item)
        own = self._series[number][place]
        series = self.handle(number).series[own.number]
        height, width = _size(series)
        check_pixels(height, width, own.pages.shape[1] * series.keyframe.samplesperpixel, self.settings.max_pixels)
        return np.concatenate([_read_page(series, page) for page in own.pages[plane].tolist()], axis=2)


def are_stacks(root: Path, names: Sequence[str], settings: SourceConfig) -> bool:
    """Whether these plain images are to be read by their planes. A few of the TIFFs tell."""
    if settings.folder.kind == IMAGES:
        return False
    tiffs = sorted(name for name in names if name.lower().endswith(_SUFFIXES))
    stack = _first_stack(root / tiffs[place] for place in spread(len(tiffs), _FILES_LOOKED_AT))
    if stack and len(tiffs) < len(names):
        raise _unclear(stack, "a folder or pattern of TIFFs alone", settings)
    return stack is not None


def refuse_stacks(listed: Source, settings: SourceConfig) -> None:
    """Each line of a list is one image."""
    if settings.folder.kind == IMAGES:
        return
    paths = (Path(listed.locate(index)) for index in spread(len(listed), _FILES_LOOKED_AT))
    if stack := _first_stack(path for path in paths if path.suffix.lower() in _SUFFIXES):
        raise _unclear(stack, "their folder, with the labels in data.table", settings)


def _unclear(stack: Path, instead: str, settings: SourceConfig) -> UnclearData:
    return UnclearData(
        f"{stack} holds several depths, times or positions. For each plane to be an image, give {instead}; "
        "data.folder.kind=images takes the planes for one image's channels",
        "folder",
        [replace(settings.folder, kind=IMAGES)],
    )


def _first_stack(paths: Iterable[Path]) -> Path | None:
    return next(filter(_is_stack, paths), None)


def _is_stack(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with _opened(path) as file:
            if not (file.pages.is_multipage or file.is_imagej or file.is_stk):
                return False
            series, *others = file.series
            if file.is_ome and _size(series) in map(_size, others):  # several positions
                return True
            return any(series.sizes.get(name, 1) > 1 for name in ("depth", "time")) and len(_pages(series)) > 1
    except Exception:  # of almost any type; reading the image will name it
        return False


def _opened(path: Path) -> Any:
    """An OME-TIFF may continue in other files, each of which counts by itself here."""
    import tifffile

    return tifffile.TiffFile(path, _multifile=False)


def _size(series: Any) -> tuple[int, int]:
    """Thumbnails differ in it."""
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _pages(series: Any) -> np.ndarray:
    axes = series.axes[: series.axes.index("Y")]
    if series.keyframe.axes.startswith("S"):  # the samples of one page, stored apart
        axes = axes[:-1]
    shape = series.shape[: len(axes)]
    numbers = np.arange(math.prod(shape)).reshape(shape)
    is_named = any(axis in _PLANE_AXES for axis in axes)
    channel_axes = [place for place, axis in enumerate(axes) if axis in _IMAGE_AXES or not is_named]
    channels = math.prod(shape[place] for place in channel_axes)
    pages = np.moveaxis(numbers, channel_axes, range(-len(channel_axes), 0)).reshape(-1, channels)
    if series.dataoffset is not None:
        return pages
    return pages[[all(series[page] is not None for page in plane) for plane in pages.tolist()]]


def _read_page(series: Any, number: int) -> np.ndarray:
    """[H, W, C]. Of a large ImageJ stack, only the first page has a header."""
    keyframe = series.keyframe
    if series.dataoffset is None:
        values = series[number].asarray(maxworkers=1)
    else:
        file = keyframe.parent
        start = series.dataoffset + number * keyframe.nbytes
        values = file.filehandle.read_array(file.byteorder + keyframe.dtype.char, keyframe.size, start)
    samples_apart, _, height, width, samples = keyframe.shaped
    planes = values.reshape(samples_apart, height, width, samples)
    return np.concatenate(list(planes), axis=2)
