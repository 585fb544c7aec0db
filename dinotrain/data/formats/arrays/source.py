"""The source for arrays of images in HDF5 and Zarr. Vectors of the same length beside them become columns."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    ArrayLayout,
    axis_names,
    given_axes,
    layout_of,
    stated_axes,
)
from dinotrain.data.formats.arrays.missing_chunks import DoubtfulChunk, check_chunks
from dinotrain.data.formats.columns import stored_column, text_of
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.disk_cache import DiskCache
from dinotrain.data.formats.linked_files import labels_file_name
from dinotrain.data.formats.memory_cache import in_memory_if_reused
from dinotrain.data.metadata.columns import LABEL_COLUMNS, Column, no_column
from dinotrain.data.sources.indices import evenly_spaced, part_of
from dinotrain.errors import UnreadableImage, UserError

# The names of two columns that this source adds.
_STACK = "stack"
_WELL = "well"
# A vector with such a name holds the coordinates along an axis, and does not describe separate images.
_COORDINATES = re.compile(r"band|wave|channel|fwhm|depth|slice|time|frame|^(c|t|x|z|wl|lat|lon)$")
_NAMES_SHOWN = 20
# On opening, so many images are probed for missing chunks. Of those that lack some, `_IMAGES_READ` are read.
_IMAGES_PROBED = 64
_CHUNKS_PROBED = 16  # of each image
_IMAGES_READ = 8


class _ImageArray(NamedTuple):
    """An array of images, as its file describes it."""

    name: str
    axis_names: list[str]
    well: str = ""


class _Part(NamedTuple):
    """An array that the source reads. Only an OME-Zarr store has more than one."""

    file: int
    layout: ArrayLayout
    well: str
    packing: Bands | None
    may_lack_chunks: bool


class ArraySource(Containers):
    """If a chunk spans many images, reading one costs as much as reading all, so such chunks are cached on the disk."""

    SECTION = "arrays"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self._parts: list[_Part] = []
        self._columns: list[str] | None = None  # the columns that every file has
        self._mask_files: list[str] = []  # the files that hold only masks
        self._corrections: set[str] = set()
        self._cache = DiskCache("chunks", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()
        if self._mask_files:
            self.notices.append(
                f"{root} leaves out {len(self._mask_files):,} files of masks, such as {self._mask_files[0]}"
            )
        if not settings.arrays.sparse:
            self._probe_chunks()
            self.close()
        self.corrections += sorted(self._corrections)
        self.group_column = self._default_group()

    def open(self, path: Path) -> ArrayFile:
        return ArrayFile(path)

    def inspect_file(self, file_index: int) -> int:
        file = self.handle(file_index)
        pyramids = ome_zarr.pyramids(file.root, file.path) if file.is_zarr else []
        arrays = {}
        if len(pyramids) <= 1 or self.settings.arrays.name:  # listing all arrays of a plate would be slow
            arrays = self._list_arrays(file_index)
        vectors = _column_vectors(arrays)
        count = 0
        for image_array in self._choose_arrays(file_index, arrays, pyramids):
            layout = self._add_part(file_index, image_array, vectors)
            self._keep_shared_columns(vectors, layout)
            count += layout.images
        if file_index == len(self.names) - 1:
            if not self._parts:
                raise UserError(
                    f"{file.path} holds only masks or labels; to take them as images, give data.arrays.name="
                )
            self._part_starts = np.cumsum([0, *(part.layout.images for part in self._parts)])
        return count

    def _add_part(self, file_index: int, image_array: _ImageArray, vectors: dict[str, Any]) -> ArrayLayout:
        file = self.handle(file_index)
        settings = self.settings.arrays
        name = image_array.name
        array = file.array(name)
        if settings.axes:
            axes = given_axes(settings.axes, array.shape, str(file.path))
        else:
            has_rows = _has_rows(array, vectors)
            axes = stated_axes(array.shape, image_array.axis_names, has_rows, str(file.path), settings)
            if set(image_array.axis_names) & set(SPECTRAL_NAMES):
                self._corrections.add("their bands were taken for separate images")
        layout = layout_of(array, name, axes)

        blocks = layout.blocks_to_cache()
        paths = file.files_of(name) if blocks else []
        self._cache.add_file(f"{self.names[file_index]}/{name}", paths, f"{axes} {layout.block}", blocks)

        packing = packing_of(array)
        if packing is not None:
            self._corrections.add("their arrays' scale_factor, add_offset and _FillValue were ignored")
        is_contiguous = not array.chunks and array.id.get_storage_size() > 0  # only HDF5 has arrays without chunks
        may_lack_chunks = not (is_contiguous or settings.sparse)
        self._parts.append(_Part(file_index, layout, image_array.well, packing, may_lack_chunks))
        return layout

    def _keep_shared_columns(self, vectors: dict[str, Any], layout: ArrayLayout) -> None:
        """A vector is a column if, for every array, it has a value for each image or for each stack."""
        names = [name for name, vector in vectors.items() if vector.shape[0] in (layout.images, layout.stack_count)]
        if self._columns is not None:
            names = [name for name in names if name in self._columns]
        self._columns = names

    def _probe_chunks(self) -> None:
        """Read a few images that lack chunks, so that any doubt about them stops the command before work is done."""
        lacking = filter(self._lacks_chunks, evenly_spaced(len(self), _IMAGES_PROBED))
        for index in itertools.islice(lacking, _IMAGES_READ):
            try:
                self.fetch(index)
            except DoubtfulChunk as error:
                raise UnclearData(
                    f"cannot tell whether {self.locate(index)} is whole: {error}. "
                    "With data.arrays.sparse=false, such images count as unreadable",
                    "arrays",
                    [replace(self.settings.arrays, sparse=True)],
                ) from error
            except UnreadableImage:
                self._corrections.add("missing chunks were read as blank pixels")

    def _lacks_chunks(self, index: int) -> bool:
        part_index, item = part_of(self._part_starts, index)
        part = self._parts[part_index]
        layout = part.layout
        file = self.handle(part.file)
        if not file.array(layout.name).chunks:
            return False
        chunks = itertools.islice(layout.chunks_of(layout.position(item)), _CHUNKS_PROBED)
        return not all(file.has_chunk(layout.name, chunk) for chunk in chunks)

    def _choose_arrays(
        self, file_index: int, arrays: dict[str, Any], pyramids: list[ome_zarr.Pyramid]
    ) -> list[_ImageArray]:
        """Return the file's arrays of images. A file that holds only masks has none."""
        file = self.handle(file_index)
        candidates = [name for name, array in arrays.items() if _may_hold_images(array)]
        if self.settings.arrays.name:
            name = self.settings.arrays.name.strip("/")
            for pyramid in pyramids:
                if name in pyramid.levels:
                    return [_ImageArray(name, pyramid.axes, pyramid.well)]
            if name not in candidates:
                raise no_column(name, f"data.arrays.name: {file.path}", candidates[:_NAMES_SHOWN], " of images")
            return [_ImageArray(name, axis_names(arrays[name]))]

        if pyramids and not ome_zarr.is_label_image(file.root):
            return [_ImageArray(pyramid.levels[0], pyramid.axes, pyramid.well) for pyramid in pyramids]
        names = images_among(candidates)
        if pyramids or (candidates and not names):
            self._mask_files.append(self.names[file_index])
            self._corrections.add("masks were taken for images")
            return []
        name = _only_name(names, file.path)
        return [_ImageArray(name, axis_names(arrays[name]))]

    def read(self, file_index: int, item: int) -> np.ndarray:
        part_index, item = part_of(self._part_starts, int(self.starts[file_index]) + item)
        part = self._parts[part_index]
        layout = part.layout
        check_pixels(*layout.image_shape, self.settings.max_pixels)
        position = layout.position(item)
        image = None
        if math.prod(layout.block) > 1:
            image = self._read_from_cache(part_index, position)
        if image is None:
            image = layout.image(self.handle(file_index).array(layout.name), position)
        if part.may_lack_chunks:
            is_strict = self.settings.arrays.sparse is False
            check_chunks(self.handle(file_index), layout, image, position, is_strict)
        if part.packing is None:
            return image
        return interpret(np.atleast_3d(image), part.packing, layout.image_shape[2]).values

    def _read_from_cache(self, part_index: int, position: Sequence[int]) -> np.ndarray | None:
        """Return the image from its block, or None if that block is cached neither on the disk nor in memory."""
        part = self._parts[part_index]
        layout = part.layout
        in_block = [index % side for index, side in zip(position, layout.block, strict=True)]
        block_start = [index - offset for index, offset in zip(position, in_block, strict=True)]
        sides = layout.block_sides(block_start)

        def decode_block() -> np.ndarray:
            spans = [slice(start, start + side) for start, side in zip(block_start, sides, strict=True)]
            return self.handle(part.file).array(layout.name)[layout.selection(spans)]

        def decode_images() -> Iterator[bytes]:
            block = np.asarray(decode_block(), layout.dtype)
            return (layout.image(block, offsets).tobytes() for offsets in np.ndindex(*sides))

        item = int(np.ravel_multi_index(in_block, sides))
        if data := self._cache.item(part_index, layout.block_number(position), item, decode_images):
            return np.frombuffer(data, layout.dtype).reshape(layout.image_shape[: len(layout.order)])
        block = in_memory_if_reused((self, part_index, *block_start), decode_block)
        return None if block is None else layout.image(block, in_block)

    def label_column(self) -> Column:
        name = self._label_name()
        return super().label_column() if name is None else self.column(name)

    def _label_name(self) -> str | None:
        """Return the only vector that is named like a label. For `train/x`, `train/y` is preferred to `test/y`."""
        named = [name for name in self._columns or () if _is_label(name)]
        group = self._parts[0].layout.name.rpartition("/")[0]
        named = [name for name in named if name.rpartition("/")[0] == group] or named
        return named[0] if len(named) == 1 else None

    def column_names(self) -> list[str]:
        wells = [_WELL] if any(part.well for part in self._parts) else []
        stacks = [_STACK] if self.group_column == _STACK else []
        return [*(self._columns or ()), *wells, *stacks, *super().column_names()]

    def column(self, name: str) -> Column:
        if name == _STACK and self.group_column == _STACK:
            return Column.of(self._for_all_parts(self._stack_names))
        if name in (self._columns or ()):
            cells = self._for_all_parts(lambda part: self._cells(part, name))
            return stored_column(cells, are_classes=name in (self._label_name(), self.settings.label))
        if name == _WELL and _WELL in self.column_names():
            return Column.of(self._for_all_parts(lambda part: [part.well] * part.layout.images))
        return super().column(name)

    def _for_all_parts(self, cells_of: Callable[[_Part], Iterable[str]]) -> Iterator[str]:
        for part in self._parts:
            yield from cells_of(part)

    def _cells(self, part: _Part, name: str) -> Iterator[str]:
        """Read a vector as one cell for each image. A vector with a value for each stack is repeated for its planes."""
        file = self.handle(part.file)
        if name not in file.root:
            file = ArrayFile(self._labels_path(part.file))
        values = file.array(name)[...].ravel()
        if len(values) != part.layout.images:
            values = values[part.layout.stacks()]
        return map(text_of, values.tolist())

    def _stack_names(self, part: _Part) -> list[str]:
        """Name each image's stack. A well counts as one stack, because its fields show the same specimen."""
        file_name = self.names[part.file]
        if part.well:
            return [f"{file_name}#{part.well}"] * part.layout.images
        return [f"{file_name}#{part.layout.name}[{stack}]" for stack in part.layout.stacks().tolist()]

    def _default_group(self) -> str | None:
        """Return the column that a holdout must not split.

        Each of several files may be one volume, plate or patient, unless the files are shards of labelled pictures.
        """
        if self._parts[0].file != self._parts[-1].file:
            are_pictures = all(sorted(part.layout.axes) == sorted("NCHW") for part in self._parts)
            labels_by_file = np.split(self._labels, self.starts[1:-1])
            are_shards = are_pictures and any((labels != labels[:1]).any() for labels in labels_by_file)
            return None if are_shards else "file"
        has_planes = any(part.well or set(part.layout.axes) & set("ZT") for part in self._parts)
        return _STACK if has_planes or len(self._parts[0].layout.counts) > 1 else None

    def _list_arrays(self, file_index: int) -> dict[str, Any]:
        """Return the file's arrays, and the vectors of the labels file beside it."""
        labels = self._labels_path(file_index)
        beside = ArrayFile(labels).arrays() if labels.exists() else {}
        vectors = {name: array for name, array in beside.items() if _is_vector(array.shape)}
        return vectors | self.handle(file_index).arrays()

    def _labels_path(self, file_index: int) -> Path:
        path = self.path(file_index)
        return path.with_name(labels_file_name(path.name))


def _is_vector(shape: Sequence[int]) -> bool:
    return all(side == 1 for side in shape[1:])


def _may_hold_images(array: Any) -> bool:
    return array.ndim in (3, 4, 5) and not _is_vector(array.shape)


def _only_name(names: list[str], path: Path) -> str:
    if len(names) == 1:
        return names[0]
    listed = ", ".join(names[:_NAMES_SHOWN])
    remedy = f"choose one of {listed} with data.arrays.name=" if names else "one needs 3 to 5 axes"
    raise UserError(f"{path} has {len(names)} arrays of images; {remedy}")


def _is_label(name: str) -> bool:
    return name.rpartition("/")[2].lower() in (*LABEL_COLUMNS, "y")


def _column_vectors(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the arrays that could be columns."""
    vectors = {name: array for name, array in arrays.items() if array.ndim and _is_vector(array.shape)}
    # xarray names a vector of coordinates after its axis. Such a `y` is not a label.
    if "y" in vectors and axis_names(vectors["y"]) == ["y"]:
        del vectors["y"]
    return vectors


def _has_rows(array: Any, vectors: dict[str, Any]) -> bool:
    """Return whether some vector describes separate images along the first axis, as a cube's wavelengths would not."""
    for name, vector in vectors.items():
        if name == "y" and "x" in vectors:  # these are coordinates
            continue
        is_category = vector.dtype.kind != "f" and not _COORDINATES.search(name.rpartition("/")[2].lower())
        if vector.shape[0] == array.shape[0] and (is_category or _is_label(name)):
            return True
    return False
