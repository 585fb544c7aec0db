"""Arrays of images in HDF5 and Zarr. Vectors of the same length beside them are columns."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.decode.bands import Bands, interpret
from dinotrain.data.errors import UnclearData
from dinotrain.data.file_types import check_pixels
from dinotrain.data.folders.companion_names import images_among
from dinotrain.data.formats.arrays import ome_zarr
from dinotrain.data.formats.arrays.files import ArrayFile, packing_of
from dinotrain.data.formats.arrays.layout import (
    SPECTRAL_NAMES,
    Layout,
    axis_names,
    given_axes,
    layout_of,
    stated_axes,
)
from dinotrain.data.formats.arrays.missing_chunks import CutOff, check_chunks
from dinotrain.data.formats.blocks import in_memory_if_reused
from dinotrain.data.formats.columns import stored_column, text_of
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.disk_cache import DiskCache
from dinotrain.data.metadata.columns import LABEL_COLUMNS, Column, no_column
from dinotrain.data.sources.indices import part_of, spread
from dinotrain.errors import UnreadableImage, UserError

_STACK, _WELL = "stack", "well"
_COORDINATES = re.compile(r"band|wave|channel|fwhm|depth|slice|time|frame|^(c|t|x|z|wl|lat|lon)$")
_NAMES_SHOWN = 20
_IMAGES_PROBED, _CHUNKS_PROBED, _IMAGES_READ = 64, 16, 8


class _Found(NamedTuple):
    """An array of images, as its file describes it."""

    name: str
    axis_names: list[str]
    well: str = ""


class _Part(NamedTuple):
    """One of the arrays that are read. Only an OME-Zarr store has several."""

    file: int
    layout: Layout
    well: str
    packing: Bands | None
    may_lack_chunks: bool


class ArraySource(Containers):
    """Where a chunk spans many images, one costs as much as all of them, so they are kept on the disk once read."""

    SECTION = "arrays"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._parts: list[_Part] = []
        self._columns: list[str] | None = None  # those that every file has
        self._masks: list[str] = []  # files that hold nothing else
        self._misread: set[str] = set()
        self._cache = DiskCache("chunks", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()
        if self._masks:
            self.notices.append(f"{root} leaves out {len(self._masks):,} files of masks, such as {self._masks[0]}")
        if not settings.arrays.sparse:
            self._probe_chunks()
            self.close()
        self.corrections += sorted(self._misread)
        self.group_column = self._default_group()

    def open(self, path: Path) -> ArrayFile:
        return ArrayFile(path)

    def survey(self, number: int) -> int:
        file = self.handle(number)
        where = str(self.path(number))
        pyramids = ome_zarr.pyramids(file.root, file.path) if file.is_zarr else []
        arrays = {} if len(pyramids) > 1 and not self.settings.arrays.name else self._arrays_of(number)
        vectors = {name: array for name, array in arrays.items() if array.ndim and _is_vector(array.shape)}
        columns = _without_coordinates(vectors)
        count = 0
        for found in self._choose(number, arrays, pyramids):
            array = file.array(found.name)
            if given := self.settings.arrays.axes:
                axes = given_axes(given, array.shape, where)
            else:
                axes = stated_axes(
                    array.shape, found.axis_names, _has_rows(array, columns), where, self.settings.arrays
                )
                if set(found.axis_names) & set(SPECTRAL_NAMES):
                    self._misread.add("their bands were taken for separate images")
            layout = layout_of(array, found.name, axes)
            blocks = layout.blocks_to_keep()
            paths = file.files_of(found.name) if blocks else []
            self._cache.add_file(f"{self.names[number]}/{found.name}", paths, f"{axes} {layout.block}", blocks)
            packing = packing_of(array)
            if packing is not None:
                self._misread.add("their arrays' scale_factor, add_offset and _FillValue were ignored")
            is_whole = not array.chunks and array.id.get_storage_size() > 0  # HDF5 without chunks
            may_lack_chunks = not (is_whole or self.settings.arrays.sparse)
            self._parts.append(_Part(number, layout, found.well, packing, may_lack_chunks))
            count += layout.images
            lengths = layout.images, layout.stack_count
            own = [name for name, vector in columns.items() if vector.shape[0] in lengths]
            self._columns = [name for name in own if self._columns is None or name in self._columns]
        if number == len(self.names) - 1:
            if not self._parts:
                raise UserError(f"{where} holds only masks or labels; to take them as images, give data.arrays.name=")
            self._part_starts = np.cumsum([0, *(part.layout.images for part in self._parts)])
        return count

    def _probe_chunks(self) -> None:
        """Asks before any work is done, as far as a few images tell, whether missing chunks are blank or lost."""
        lacking = filter(self._lacks_chunks, spread(len(self), _IMAGES_PROBED))
        for index in itertools.islice(lacking, _IMAGES_READ):
            try:
                self.fetch(index)
            except CutOff as doubt:
                raise UnclearData(
                    f"cannot tell whether {self.locate(index)} is whole: {doubt}. "
                    "With data.arrays.sparse=false, such images count as unreadable",
                    "arrays",
                    [replace(self.settings.arrays, sparse=True)],
                ) from doubt
            except UnreadableImage:
                self._misread.add("missing chunks were read as blank pixels")

    def _lacks_chunks(self, index: int) -> bool:
        part, item = part_of(self._part_starts, index)
        number, layout, *_ = self._parts[part]
        file = self.handle(number)
        if not file.array(layout.name).chunks:
            return False
        chunks = itertools.islice(layout.chunks_of(layout.places(item)), _CHUNKS_PROBED)
        return not all(file.has_chunk(layout.name, chunk) for chunk in chunks)

    def _choose(self, number: int, arrays: dict[str, Any], pyramids: list[ome_zarr.Pyramid]) -> list[_Found]:
        """None of a file that holds only masks."""
        file = self.handle(number)
        where = str(self.path(number))
        levels = {level: pyramid for pyramid in pyramids for level in pyramid.levels}
        images = [name for name, array in arrays.items() if array.ndim in (3, 4, 5) and not _is_vector(array.shape)]
        if self.settings.arrays.name:
            name = self.settings.arrays.name.strip("/")
            if name in levels:
                return [_Found(name, levels[name].axes, levels[name].well)]
            if name not in images:
                raise no_column(name, f"data.arrays.name: {where}", images[:_NAMES_SHOWN], " of images")
            return [_Found(name, axis_names(arrays[name]))]
        chosen = images_among(images)
        if pyramids and not ome_zarr.is_label_image(file.root):
            return [_Found(pyramid.levels[0], pyramid.axes, pyramid.well) for pyramid in pyramids]
        if pyramids or (images and not chosen):
            self._masks.append(self.names[number])
            self._misread.add("masks were taken for images")
            return []
        if len(chosen) != 1:
            listed = ", ".join(chosen[:_NAMES_SHOWN])
            remedy = f"choose one of {listed} with data.arrays.name=" if chosen else "one needs 3 to 5 axes"
            raise UserError(f"{where} has {len(chosen)} arrays of images; {remedy}")
        return [_Found(chosen[0], axis_names(arrays[chosen[0]]))]

    def read(self, number: int, item: int) -> np.ndarray:
        part, item = part_of(self._part_starts, int(self.starts[number]) + item)
        _, layout, _, packing, may_lack_chunks = self._parts[part]
        check_pixels(*layout.image_shape, self.settings.max_pixels)
        places = layout.places(item)
        image = self._from_block(part, places) if math.prod(layout.block) > 1 else None
        if image is None:
            image = layout.image(self.handle(number).array(layout.name), places)
        if may_lack_chunks:
            check_chunks(self.handle(number), layout, image, places, is_strict=self.settings.arrays.sparse is False)
        if packing is None:
            return image
        return interpret(np.atleast_3d(image), packing, layout.image_shape[2]).values

    def _from_block(self, part: int, places: Sequence[int]) -> np.ndarray | None:
        """None if the image's block is kept neither on the disk nor in memory."""
        number, layout, *_ = self._parts[part]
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
        if data := self._cache.item(part, layout.block_number(places), place, images):
            return np.frombuffer(data, layout.dtype).reshape(layout.image_shape[: len(layout.order)])
        block = in_memory_if_reused((self, part, *firsts), decode)
        return None if block is None else layout.image(block, within)

    def label_column(self) -> Column:
        name = self._label_name()
        return super().label_column() if name is None else self.column(name)

    def _label_name(self) -> str | None:
        """Where `train/x` has `train/y` and `test/y` of its length, the former."""
        named = [name for name in self._columns or () if _is_label(name)]
        group = self._parts[0].layout.name.rpartition("/")[0]
        named = [name for name in named if name.rpartition("/")[0] == group] or named
        return named[0] if len(named) == 1 else None

    def column_names(self) -> list[str]:
        wells = [_WELL] if any(part.well for part in self._parts) else []
        stacks = [_STACK] if self.group_column == _STACK else []
        return [*(self._columns or ()), *wells, *stacks, *super().column_names()]

    def column(self, name: str) -> Column:
        if name == self.group_column == _STACK:
            return Column.of(stack for part in self._parts for stack in self._stacks(part))
        if name in (self._columns or ()):
            cells = (cell for part in self._parts for cell in self._cells(part, name))
            return stored_column(cells, are_classes=name in (self._label_name(), self.settings.label))
        if name == _WELL and _WELL in self.column_names():
            return Column.of(part.well for part in self._parts for _ in range(part.layout.images))
        return super().column(name)

    def _cells(self, part: _Part, name: str) -> Iterator[str]:
        """A vector has a value for each image, or for each volume."""
        file = self.handle(part.file)
        if name not in file.root:
            file = ArrayFile(self._labels_path(part.file))
        values = file.array(name)[...].ravel()
        if len(values) != part.layout.images:
            values = values[part.layout.stacks()]
        return map(text_of, values.tolist())

    def _stacks(self, part: _Part) -> list[str]:
        """The fields of a well show one specimen, as the planes of a volume do."""
        start = f"{self.names[part.file]}#{part.well or part.layout.name}"
        return [start if part.well else f"{start}[{stack}]" for stack in part.layout.stacks().tolist()]

    def _default_group(self) -> str | None:
        """Among several files each may be one volume, plate or patient, unless they are shards of labelled pictures."""
        if self._parts[0].file != self._parts[-1].file:
            are_pictures = all(sorted(part.layout.axes) == sorted("NCHW") for part in self._parts)
            labels_by_file = np.split(self._labels, self.starts[1:-1])
            are_shards = are_pictures and any((labels != labels[:1]).any() for labels in labels_by_file)
            return None if are_shards else "file"
        has_planes = any(part.well or set(part.layout.axes) & set("ZT") for part in self._parts)
        return _STACK if has_planes or len(self._parts[0].layout.counts) > 1 else None

    def _arrays_of(self, number: int) -> dict[str, Any]:
        labels = self._labels_path(number)
        beside = ArrayFile(labels).arrays() if labels.exists() else {}
        vectors = {name: array for name, array in beside.items() if _is_vector(array.shape)}
        return vectors | self.handle(number).arrays()

    def _labels_path(self, number: int) -> Path:
        """PatchCamelyon keeps the labels of NAME_x.h5 in NAME_y.h5."""
        path = self.path(number)
        return path.with_name(path.name.removesuffix("_x.h5") + "_y.h5")


def _is_vector(shape: Sequence[int]) -> bool:
    return all(side == 1 for side in shape[1:])


def _is_label(name: str) -> bool:
    return name.rpartition("/")[2].lower() in (*LABEL_COLUMNS, "y")


def _without_coordinates(vectors: dict[str, Any]) -> dict[str, Any]:
    """xarray names a vector of coordinates as its own axis. Such a `y` is no label."""
    return {name: vector for name, vector in vectors.items() if not (name == "y" and axis_names(vector) == ["y"])}


def _has_rows(array: Any, vectors: dict[str, Any]) -> bool:
    """Whether a vector describes separate images along the first axis, unlike a cube's wavelengths."""
    for name, vector in vectors.items():
        if name == "y" and "x" in vectors:
            continue
        is_category = vector.dtype.kind != "f" and not _COORDINATES.search(name.rpartition("/")[2].lower())
        if vector.shape[0] == array.shape[0] and (is_category or _is_label(name)):
            return True
    return False
