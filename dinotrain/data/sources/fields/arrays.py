"""Arrays of images in HDF5 and Zarr. Vectors of the same length beside them are columns."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import check_pixels
from dinotrain.data.sources.base import LABEL_COLUMNS, Column, no_column
from dinotrain.data.sources.cells import column_of
from dinotrain.data.sources.fields.blocks import MEMORY_BYTES, in_memory_if_reused
from dinotrain.data.sources.fields.containers import Containers, library
from dinotrain.data.sources.fields.disk_cache import Block, DiskCache
from dinotrain.errors import UserError

_AXES = {
    "c": "C",
    "channel": "C",
    "channels": "C",
    "band": "C",
    "bands": "C",
    "y": "H",
    "height": "H",
    "x": "W",
    "width": "W",
}
_MOST_PLAIN_CHANNELS, _MOST_BANDS = 4, 16
_CHUNK_CACHE_BYTES = 1 << 20  # for each open HDF5 array
_LEAST_KEPT_IMAGES, _LEAST_KEPT_BYTES = 4, 256 << 10  # a smaller block is not worth a file on the disk


class _Layout(NamedTuple):
    """Of a file's array of images."""

    name: str
    axes: str
    image_shape: tuple[int, int, int]  # height, width, channels
    counts: list[int]  # along each axis N
    block: list[int]  # how many images are decoded together along each of those
    order: list[int]  # of an image's axes, to put its channels last
    dtype: np.dtype

    def selection(self, places: Sequence[int | slice]) -> tuple[int | slice, ...]:
        """From a place along each axis N."""
        remaining = iter(places)
        return tuple(next(remaining) if axis == "N" else slice(None) for axis in self.axes.rstrip("HWC"))

    def image(self, array: Any, places: Sequence[int]) -> np.ndarray:
        return array[self.selection(places)].transpose(self.order)

    def block_number(self, places: Sequence[int]) -> int:
        number = 0
        for place, side, count in zip(places, self.block, self.counts, strict=True):
            number = number * math.ceil(count / side) + place // side
        return number

    def block_sides(self, firsts: Sequence[int]) -> list[int]:
        """Of the block that starts at these places. The last along an axis may be shorter."""
        return [min(side, count - first) for side, count, first in zip(self.block, self.counts, firsts, strict=True)]

    def blocks_to_keep(self) -> list[Block]:
        """In row-major order."""
        image_bytes = math.prod(self.image_shape) * self.dtype.itemsize
        images = math.prod(self.block)
        if images < _LEAST_KEPT_IMAGES or images * image_bytes < _LEAST_KEPT_BYTES or self.dtype.hasobject:
            return []
        starts = (range(0, count, side) for count, side in zip(self.counts, self.block, strict=True))
        counts = (math.prod(self.block_sides(firsts)) for firsts in itertools.product(*starts))
        return [Block(count, count * image_bytes) for count in counts]


class _File:
    """Keeps its array open, because looking one up takes longer than reading an image."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._array: Any = None

    def array(self, name: str) -> Any:
        if self._array is None:
            self._array = self.root[name] if name else self.root
        return self._array


class ArraySource(Containers):
    """Where a chunk spans many images, one costs as much as all of them, so they are kept on the disk once read."""

    SECTION = "arrays"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._layouts: list[_Layout] = []
        self._columns: list[str] = []
        self._cache = DiskCache("chunks", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()

    def open(self, path: Path) -> _File:
        if path.is_dir():
            return _File(library("zarr", "zarr").open(path, mode="r"))
        return _File(library("h5py", "hdf5").File(path, rdcc_nbytes=_CHUNK_CACHE_BYTES))

    def survey(self, number: int) -> int:
        arrays, where = self._arrays_of(number), str(self.path(number))
        images = [name for name, array in arrays.items() if array.ndim in (3, 4, 5) and not _is_vector(array.shape)]
        levels, named = _ome_pyramid(self.handle(number).root)
        images = images if self.settings.arrays.name else levels[:1] or images
        name = self.settings.arrays.name and self.settings.arrays.name.strip("/")
        if name and name not in images:
            raise no_column(name, f"data.arrays.name: {where}", images, " of images")
        if not name and len(images) != 1:
            remedy = f"choose one of {', '.join(images)} with data.arrays.name=" if images else "one needs 3 to 5 axes"
            raise UserError(f"{where} has {len(images)} arrays of images; {remedy}")
        array = arrays[name := name or images[0]]
        axes = _axes_of(array, self.settings.arrays.axes, named if name in levels else None, where)
        layout = _layout_of(array, name, axes)
        self._layouts.append(layout)
        blocks = layout.blocks_to_keep()
        paths = _files_of(array, self.path(number), name) if blocks else []
        self._cache.add_file(f"{self.names[number]}/{name}", paths, f"{axes} {layout.block}", blocks)
        count = math.prod(layout.counts)
        own = [key for key, one in arrays.items() if one.shape[:1] == (count,) and _is_vector(one.shape)]
        self._columns = [key for key in own if not number or key in self._columns]
        return count

    def read(self, number: int, item: int) -> np.ndarray:
        layout = self._layouts[number]
        check_pixels(*layout.image_shape, self.settings.max_pixels)
        places: list[int] = []
        for count in reversed(layout.counts):
            item, place = divmod(item, count)
            places.insert(0, place)
        if math.prod(layout.block) > 1 and (image := self._from_block(number, places)) is not None:
            return image
        return layout.image(self.handle(number).array(layout.name), places)

    def _from_block(self, number: int, places: Sequence[int]) -> np.ndarray | None:
        """None if the image's block is kept neither on the disk nor in memory."""
        layout = self._layouts[number]
        within = [place % side for place, side in zip(places, layout.block, strict=True)]
        firsts = [place - offset for place, offset in zip(places, within, strict=True)]
        sides = layout.block_sides(firsts)

        def decode() -> np.ndarray:
            spans = [slice(first, first + side) for first, side in zip(firsts, sides, strict=True)]
            return self.handle(number).array(layout.name)[layout.selection(spans)]

        def images() -> Iterator[bytes]:
            block = np.asarray(decode(), layout.dtype)
            return (layout.image(block, one).tobytes() for one in np.ndindex(*sides))

        place = int(np.ravel_multi_index(within, sides))
        if data := self._cache.item(number, layout.block_number(places), place, images):
            return np.frombuffer(data, layout.dtype).reshape(layout.image_shape[: len(layout.order)])
        block = in_memory_if_reused((self, number, *firsts), decode)
        return None if block is None else layout.image(block, within)

    def label_column(self) -> Column:
        named = [name for name in self._columns if name.rpartition("/")[2].lower() in (*LABEL_COLUMNS, "y")]
        return self.column(named[0]) if len(named) == 1 else super().label_column()

    def column_names(self) -> list[str]:
        return [*self._columns, *super().column_names()]

    def column(self, name: str) -> Column:
        if name not in self._columns:
            return super().column(name)
        cells = (
            cell for number in range(len(self.names)) for cell in self._arrays_of(number)[name][...].ravel().tolist()
        )
        return column_of(cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in cells)

    def _arrays_of(self, number: int) -> dict[str, Any]:
        """PatchCamelyon keeps the labels of NAME_x.h5 in NAME_y.h5."""
        labels = self.path(number).with_name(self.path(number).name.removesuffix("_x.h5") + "_y.h5")
        beside = dict(_arrays_in(self.open(labels).root)) if labels.exists() else {}
        return beside | dict(_arrays_in(self.handle(number).root))


def _layout_of(array: Any, name: str, axes: str) -> _Layout:
    sizes = dict(zip(axes, array.shape, strict=True))
    image_shape = sizes["H"], sizes["W"], sizes.get("C", 1)
    counted = [place for place, axis in enumerate(axes) if axis == "N"]
    # HDF5 reads a part of an uncompressed chunk by itself. Zarr always reads whole chunks.
    reads_whole_chunks = array.chunks and getattr(array, "compression", True)
    room = MEMORY_BYTES // 2 // max(math.prod(image_shape) * array.dtype.itemsize, 1)
    block: list[int] = []
    for place in reversed(counted):
        block.insert(0, max(min(array.chunks[place], room), 1) if reads_whole_chunks else 1)
        room //= block[0]
    order = [axes.replace("N", "").index(axis) for axis in "HWC" if axis in axes]
    return _Layout(name, axes, image_shape, [array.shape[place] for place in counted], block, order, array.dtype)


def _files_of(array: Any, path: Path, name: str) -> list[Path]:
    """Zarr has a file for each chunk. An HDF5 array may be a link into another file."""
    if not path.is_dir():
        return [Path(array.file.filename)]
    walk = os.walk(path / name, followlinks=True)
    return sorted(Path(folder, file) for folder, _, files in walk for file in files)


def _ome_pyramid(group: Any) -> tuple[list[str], list[str] | None]:
    """The arrays of an OME-Zarr image, from the finest, and their axes."""
    for about in group.attrs.get("ome", group.attrs).get("multiscales", [])[:1]:
        axes = [axis["name"] if isinstance(axis, dict) else axis for axis in about.get("axes", "tczyx")]
        return [level["path"] for level in about["datasets"]], axes
    return [], None


def _arrays_in(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if hasattr(node, "shape"):
        yield prefix.rstrip("/"), node
        return
    for name in sorted(node.keys()) if hasattr(node, "keys") and prefix.count("/") < 8 else ():  # links may loop
        yield from _arrays_in(node[name], f"{prefix}{name}/")


def _is_vector(shape: Sequence[int]) -> bool:
    return all(side == 1 for side in shape[1:])


def _axes_of(array: Any, given: str | None, named: Any, where: str) -> str:
    """As given, as the file names them, or else as only one order makes sense."""
    if given:
        if len(given) != array.ndim or sorted(given.upper().replace("N", "")) not in (list("HW"), list("CHW")):
            raise UserError(
                f"data.arrays.axes={given} needs {array.ndim} letters for {where}: H, W, perhaps C, and N for the rest"
            )
        return given.upper()
    named = named or array.attrs.get("_ARRAY_DIMENSIONS", array.attrs.get("DIMENSION_LABELS"))
    named = getattr(getattr(array, "metadata", None), "dimension_names", None) if named is None else named
    stated = [_AXES.get(str(name).lower()) for name in (() if named is None else named)]
    if {"H", "W"} <= set(stated):
        return "".join(axis or "N" for axis in stated)
    if array.ndim != 4:
        is_stack = array.shape[-1] > (_MOST_PLAIN_CHANNELS if array.shape[-1] == array.shape[-2] else _MOST_BANDS)
        fitting = ["NHW"] * (array.ndim == 3 and "C" not in stated and is_stack)
    elif "C" in stated:
        fitting = [axes for axes in ("NCHW", "NHWC") if axes.index("C") == stated.index("C")]
    else:
        _, first, middle, last = array.shape
        fitting = [axes for axes, end in (("NCHW", first), ("NHWC", last)) if end <= _MOST_PLAIN_CHANNELS]
        fitting = fitting or [axes for axes, end in (("NCHW", last), ("NHWC", first)) if end == middle]
    if len(fitting) != 1:
        example = {3: "NHW or HWC", 4: "NCHW or NHWC", 5: "NCNHW"}[array.ndim]
        raise UserError(
            f"the axis order of {where}, {list(array.shape)}, is ambiguous; give data.arrays.axes={example}"
        )
    return fitting[0]
