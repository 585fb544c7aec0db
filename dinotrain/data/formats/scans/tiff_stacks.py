"""The source for TIFF volumes and time series from ImageJ, OME-TIFF and tifffile. Each plane is an image."""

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
from dinotrain.data.formats.kinds import IMAGES, TIFF_SUFFIXES
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced, part_of

_SUFFIXES = (*TIFF_SUFFIXES, ".lsm", ".stk")
# tifffile's letters for the axes that run over planes, and for those within an image.
_PLANE_AXES = "ZT"
_IMAGE_AXES = "CYXS"
_FILES_SAMPLED = 8


class _Series(NamedTuple):
    number: int  # its index among the file's series
    pages: np.ndarray  # [planes, pages per plane]: the pages that hold each plane's channels


class Stacks(Containers):
    SECTION = "folder"
    group_column = "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._series: list[list[_Series]] = []  # for each file
        self._series_starts: list[np.ndarray] = []  # for each file, the first item of each series
        super().__init__(root, names, settings)

    def open(self, path: Path) -> Any:
        return _open_tiff(path)

    def inspect_file(self, file_index: int) -> int:
        all_series = self.handle(file_index).series
        shape = _plane_shape(all_series[0])
        stacks = []
        for number, series in enumerate(all_series):
            if _plane_shape(series) == shape:  # this leaves out thumbnails
                stacks.append(_Series(number, _pages_by_plane(series)))
        starts = np.cumsum([0, *(len(stack.pages) for stack in stacks)])
        self._series.append(stacks)
        self._series_starts.append(starts)
        return int(starts[-1])

    def read(self, file_index: int, item: int) -> np.ndarray:
        stack_index, plane = part_of(self._series_starts[file_index], item)
        stack = self._series[file_index][stack_index]
        series = self.handle(file_index).series[stack.number]
        pages = stack.pages[plane].tolist()
        height, width = _plane_shape(series)
        check_pixels(height, width, len(pages) * series.keyframe.samplesperpixel, self.settings.max_pixels)
        return np.concatenate([_read_page(series, page) for page in pages], axis=2)


def are_stacks(root: Path, names: Sequence[str], settings: SourceConfig) -> bool:
    """Return whether a folder's plain images are stacks, to be read plane by plane. A sample of its TIFFs decides."""
    if settings.folder.kind == IMAGES:
        return False
    tiffs = sorted(name for name in names if name.lower().endswith(_SUFFIXES))
    stack = _first_stack(root / tiffs[index] for index in evenly_spaced(len(tiffs), _FILES_SAMPLED))
    if stack and len(tiffs) < len(names):
        raise _unclear_error(stack, "a folder or pattern of TIFFs alone", settings)
    return stack is not None


def refuse_stacks(listed: Source, settings: SourceConfig) -> None:
    """Refuse stacks in a list of files, where each line must be one image."""
    if settings.folder.kind == IMAGES:
        return
    paths = (Path(listed.locate(index)) for index in evenly_spaced(len(listed), _FILES_SAMPLED))
    if stack := _first_stack(path for path in paths if path.suffix.lower() in _SUFFIXES):
        raise _unclear_error(stack, "their folder, with the labels in data.table", settings)


def _unclear_error(stack: Path, instead: str, settings: SourceConfig) -> UnclearData:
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
        with _open_tiff(path) as file:
            if not (file.pages.is_multipage or file.is_imagej or file.is_stk):
                return False
            series, *others = file.series
            if file.is_ome and _plane_shape(series) in map(_plane_shape, others):  # several positions
                return True
            return any(series.sizes.get(name, 1) > 1 for name in ("depth", "time")) and len(_pages_by_plane(series)) > 1
    except Exception:  # damage raises almost any type, and is reported when the image is read
        return False


def _open_tiff(path: Path) -> Any:
    """An OME-TIFF may continue in other files. Those are not followed, because each is read by itself."""
    import tifffile

    return tifffile.TiffFile(path, _multifile=False)


def _plane_shape(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _pages_by_plane(series: Any) -> np.ndarray:
    """Return the page numbers as [planes, pages per plane]. Planes that lie partly in other files are left out."""
    axes = series.axes[: series.axes.index("Y")]
    if series.keyframe.axes.startswith("S"):  # the samples of one page, stored apart
        axes = axes[:-1]
    shape = series.shape[: len(axes)]
    numbers = np.arange(math.prod(shape)).reshape(shape)
    is_named = any(axis in _PLANE_AXES for axis in axes)
    channel_axes = [index for index, axis in enumerate(axes) if axis in _IMAGE_AXES or not is_named]
    channels = math.prod(shape[index] for index in channel_axes)
    pages = np.moveaxis(numbers, channel_axes, range(-len(channel_axes), 0)).reshape(-1, channels)
    if series.dataoffset is not None:
        return pages
    is_present = np.array([series[page] is not None for page in pages.ravel().tolist()], bool)
    return pages[is_present.reshape(pages.shape).all(1)]


def _read_page(series: Any, number: int) -> np.ndarray:
    """Read a page as [H, W, C]. Contiguous pages are read by offset, since ImageJ may give them no headers."""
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
