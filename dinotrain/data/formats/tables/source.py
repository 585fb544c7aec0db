"""Parquet and Arrow files, as Hugging Face datasets store images."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.blocks import in_memory, in_memory_if_reused, lock
from dinotrain.data.formats.columns import stored_column, text_of
from dinotrain.data.formats.containers import Containers, library
from dinotrain.data.formats.disk_cache import Block, DiskCache
from dinotrain.data.formats.tables import schema as arrow_schema
from dinotrain.data.formats.tables.parquet_pages import Pages
from dinotrain.data.formats.tables.paths import ImagePaths
from dinotrain.data.metadata.columns import LABEL_COLUMNS, Column, no_column
from dinotrain.data.sources.indices import part_of
from dinotrain.errors import UnreadableImage, UserError

_ROWS_AT_ONCE, _VALUES_AT_ONCE = 16, 65_536
_ROW = "row"


class _Table(NamedTuple):
    """Of a file."""

    groups: np.ndarray  # where the images of each group of rows start
    lengths: np.ndarray | None  # how many images each row has, if they are in lists
    class_names: dict[str, list[str]]  # by column


class ArrowSource(Containers):
    """Reading one Parquet row decodes its whole page, so the images of a row group are kept on the disk once read."""

    SECTION, is_serial = "arrays", False

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pyarrow", "parquet")
        if settings.arrays.axes or settings.arrays.sparse:
            key = "axes" if settings.arrays.axes else "sparse"
            raise UserError(f"data.arrays.{key} is for HDF5 and Zarr; a table holds whole image files")
        self._image = ""
        self._columns: list[str] = []
        self._tables: list[_Table] = []
        self._paths = ImagePaths(root)
        self._cache = DiskCache("rows", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()
        if any(table.lengths is not None for table in self._tables):
            self.group_column = _ROW
        if any(table.class_names != self._tables[0].class_names for table in self._tables):
            self.corrections.append("all their class numbers were given the first file's names")
        if (
            len(splits := {found[0] for name in names if (found := re.search(r"\b(train|test|validation)\b", name))})
            > 1
        ):
            self.notices.append(f"{root} holds {' and '.join(sorted(splits))}; choose one like '{root}/**/train*'")

    def open(self, path: Path) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if path.suffix.lower() == ".parquet":
            return pq.read_metadata(path)
        file = pa.memory_map(str(path))
        return pa.ipc.open_file(file) if file.read_at(6, 0) == b"ARROW1" else _Stream(pa.ipc.open_stream(file))

    def survey(self, number: int) -> int:
        file = self.handle(number)
        schema = file.schema.to_arrow_schema() if self._is_parquet(number) else file.schema
        if not number:
            self._image = arrow_schema.image_column(schema, self.settings.arrays.name, str(self.path(0)))
            files = arrow_schema.file_columns(schema)
            self._columns = [name for name in schema.names if name not in files]
        if self._image not in schema.names:
            raise no_column(self._image, str(self.path(number)), schema.names)
        if self._is_parquet(number):
            groups = [file.row_group(group) for group in range(file.num_row_groups)]
            counts = [group.num_rows for group in groups]
            sizes = [group.total_byte_size for group in groups]
        else:
            counts = [file.get_batch(group).num_rows for group in range(file.num_record_batches)]
            sizes = []
        lengths = None
        if arrow_schema.is_list(schema.field(self._image).type):
            by_group = [self._list_lengths(number, group) for group in range(len(counts))]
            counts = [sum(own) for own in by_group]
            lengths = np.array([length for own in by_group for length in own], np.int32)
        class_names = arrow_schema.class_names(schema)
        if number and class_names == self._tables[-1].class_names:  # thousands of shards share one copy
            class_names = self._tables[-1].class_names
        self._tables.append(_Table(np.cumsum([0, *counts]), lengths, class_names))
        blocks = [Block(count, size) for count, size in zip(counts, sizes, strict=False)]
        self._cache.add_file(self.names[number], [self.path(number)], self._image, blocks)
        return sum(counts)

    def read(self, number: int, item: int) -> bytes:
        table = self._tables[number]
        group, place = part_of(table.groups, item)
        data = None
        if self._is_parquet(number):
            data = self._cache.item(number, group, place, lambda: self._files_of(number, group))
        if data:
            return data
        if table.lengths is not None or not self._is_parquet(number):
            cells = in_memory((self, number, group), lambda: self._cells(number, group))
            return self._bytes(number, cells[place].as_py())
        if data is None:
            data = _own_bytes(self._cell(number, group, place, self._image, f"{self._image}.bytes"))
        return data or self._bytes(number, self._cell(number, group, place, f"{self._image}.path"))

    def label_column(self) -> Column:
        named = [name for name in self._columns if name.lower() in LABEL_COLUMNS] or list(self._tables[0].class_names)
        named = ["label"] if "label" in named else named
        return self.column(named[0]) if len(named) == 1 else super().label_column()

    def column_names(self) -> list[str]:
        rows = [_ROW] if self.group_column == _ROW else []
        return [*self._columns, *rows, *super().column_names()]

    def column(self, name: str) -> Column:
        numbers = range(len(self.names))
        if name == self.group_column == _ROW:
            return Column.of(cell for number in numbers for cell in self._by_image(number, self._row_names(number)))
        if name not in self._columns:
            return super().column(name)
        named = next((number for number in numbers if name in self._tables[number].class_names), None)
        by_file = (self._by_image(number, self._texts(number, name, named)) for number in numbers)
        cells = itertools.chain.from_iterable(by_file)
        if named is not None:  # a class may be called NA
            return Column.of(cells)
        return stored_column(cells, are_classes=name.lower() in LABEL_COLUMNS or name == self.settings.label)

    def _row_names(self, number: int) -> Iterator[str]:
        table = self._tables[number]
        rows = table.groups[-1] if table.lengths is None else len(table.lengths)
        return (f"{self.names[number]}#row{row}" for row in range(rows))

    def _by_image(self, number: int, by_row: Iterator[str]) -> Iterator[str]:
        """The images of a list share their row's value."""
        lengths = self._tables[number].lengths
        if lengths is None:
            return by_row
        return (cell for cell, length in zip(by_row, lengths.tolist(), strict=True) for _ in range(length))

    def _texts(self, number: int, name: str, named: int | None) -> Iterator[str]:
        """A value for each row. Class numbers get their own file's names; `named` is a file that has such names."""
        names = self._tables[number].class_names.get(name)

        def text(value: Any) -> str:
            if isinstance(value, list):
                return "|".join(filter(None, map(text, value)))
            if named is None or not isinstance(value, int | float):
                return text_of(value)
            if value < 0 or math.isnan(value):
                return ""
            if names is None:
                raise UserError(
                    f"{self.path(number)} does not name the classes of {name!r}, as {self.path(named)} does, so their "
                    "numbers cannot be matched; give data.path a pattern that fits only one kind"
                )
            return names[int(value)] if value < len(names) else ""

        try:
            for group in range(len(self._tables[number].groups) - 1):
                for batch in self._batches(number, group, name, _VALUES_AT_ONCE):
                    yield from map(text, batch.to_pylist())
        except (KeyError, IndexError) as error:
            raise UserError(f"{self.path(number)} lacks the column {name!r}, which {self.path(0)} has") from error

    def _is_parquet(self, number: int) -> bool:
        return self.names[number].lower().endswith(".parquet")

    def _list_lengths(self, number: int, group: int) -> list[int]:
        """Parquet can tell them from the images' paths, without decoding their bytes."""
        column = self._image
        if self._is_parquet(number):
            leaves = [leaf.path for leaf in self.handle(number).schema]
            column = next((leaf for leaf in leaves if leaf.startswith(f"{column}.") and leaf.endswith(".path")), column)
        batches = self._batches(number, group, column)
        return [length or 0 for batch in batches for length in batch.value_lengths().to_pylist()]

    def _image_batches(self, number: int, group: int) -> Iterator[Any]:
        for batch in self._batches(number, group, self._image):
            yield batch if self._tables[number].lengths is None else batch.flatten()

    def _cells(self, number: int, group: int) -> Any:
        import pyarrow as pa

        return pa.chunked_array(list(self._image_batches(number, group)))

    def _batches(self, number: int, group: int, column: str, rows: int = _ROWS_AT_ONCE) -> Iterator[Any]:
        import pyarrow.parquet as pq

        file = self.handle(number)
        if not self._is_parquet(number):
            yield file.get_batch(group).column(column)
            return
        with pq.ParquetFile(self.path(number), metadata=file, buffer_size=1 << 20, pre_buffer=False) as reader:
            for batch in reader.iter_batches(rows, [group], [column], use_threads=False):
                yield batch.column(0)

    def _files_of(self, number: int, group: int) -> Iterator[bytes]:
        for batch in self._image_batches(number, group):
            yield from map(_own_bytes, batch.to_pylist())

    def _cell(self, number: int, group: int, row: int, *names: str) -> Any:
        """From the Parquet column that has one of these names, by decoding only the row's page."""
        file = self.handle(number)
        column = next((place for place in range(file.num_columns) if file.schema.column(place).path in names), None)
        if column is None:
            return None
        key = self, number, group, column
        pages = in_memory(key, lambda: Pages(self.path(number), file, group, column))
        if row >= pages.starts[-1]:
            raise UnreadableImage("the file has fewer rows than it had")
        page, place = part_of(pages.starts, row)
        with lock(os.getpid()):  # so that only one page is being decoded
            cells = in_memory_if_reused((*key, page), lambda: pages.cells(page, file))
            return pages.cell(page, place, file) if cells is None else cells[place].as_py()

    def _bytes(self, number: int, cell: Any) -> bytes:
        if data := _own_bytes(cell):
            return data
        if isinstance(cell, dict) and cell.get("path"):
            return self._paths.read(self.path(number), cell["path"])
        raise UnreadableImage("its cell is empty")


class _Stream:
    """An Arrow stream, which has no index of its batches, with the methods of an Arrow file."""

    def __init__(self, reader: Any) -> None:
        self.schema = reader.schema
        self._batches = list(reader)
        self.num_record_batches = len(self._batches)

    def get_batch(self, number: int) -> Any:
        return self._batches[number]


def _own_bytes(cell: Any) -> bytes:
    """Empty where a cell has only a path, or nothing."""
    return (cell.get("bytes") if isinstance(cell, dict) else cell) or b""
