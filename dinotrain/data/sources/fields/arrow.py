"""Parquet and Arrow files, as Hugging Face datasets store images."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.reach import read_file
from dinotrain.data.sources.base import LABEL_COLUMNS, Column, no_column, part_of
from dinotrain.data.sources.cells import column_of
from dinotrain.data.sources.fields.blocks import in_memory, in_memory_if_reused, lock
from dinotrain.data.sources.fields.containers import Containers, library
from dinotrain.data.sources.fields.disk_cache import Block, DiskCache
from dinotrain.data.sources.fields.parquet_pages import Pages
from dinotrain.errors import UserError

_ROWS_AT_ONCE = 16


class ArrowSource(Containers):
    """Reading one Parquet row decodes its whole page, so the images of a row group are kept on the disk once read."""

    SECTION, is_serial = "arrays", False

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pyarrow", "parquet")
        if settings.arrays.axes:
            raise UserError("data.arrays.axes is for HDF5 and Zarr; a table holds whole image files")
        self._image, self._columns, self._class_names = "", list[str](), dict[str, list[str]]()
        self._groups: list[np.ndarray] = []  # for each file, where its groups of rows start
        self._cache = DiskCache("rows", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()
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
            self._describe(schema)
        if self._image not in schema.names:
            raise no_column(self._image, str(self.path(number)), schema.names)
        if self._is_parquet(number):
            groups = [file.row_group(group) for group in range(file.num_row_groups)]
            rows = [group.num_rows for group in groups]
            blocks = [Block(group.num_rows, group.total_byte_size) for group in groups]
        else:
            rows = [file.get_batch(group).num_rows for group in range(file.num_record_batches)]
            blocks = []
        self._groups.append(np.cumsum([0, *rows]))
        self._cache.add_file(self.names[number], [self.path(number)], self._image, blocks)
        return sum(rows)

    def read(self, number: int, item: int) -> bytes:
        group, row = part_of(self._groups[number], item)
        if not self._is_parquet(number):
            cells = in_memory((self, number, group), lambda: self.handle(number).get_batch(group).column(self._image))
            return self._bytes(number, cells[row].as_py())
        data = self._cache.item(number, group, row, lambda: self._files_of(number, group))
        if data is None:
            cell = self._cell(number, group, row, self._image, f"{self._image}.bytes")
            data = _own_bytes(cell)
        return data or self._bytes(number, self._cell(number, group, row, f"{self._image}.path"))

    def label_column(self) -> Column:
        named = [name for name in self._columns if name.lower() in LABEL_COLUMNS] or list(self._class_names)
        named = ["label"] if "label" in named else named
        return self.column(named[0]) if len(named) == 1 else super().label_column()

    def column_names(self) -> list[str]:
        return [*self._columns, *super().column_names()]

    def column(self, name: str) -> Column:
        if name not in self._columns:
            return super().column(name)
        names = self._class_names.get(name)

        def text(value: Any) -> str:
            if isinstance(value, list):
                return "|".join(map(text, value))
            if names and isinstance(value, int):
                return names[value] if 0 <= value < len(names) else ""
            return "" if value is None else str(value)

        def cells(number: int) -> Iterator[str]:
            try:
                for group in range(len(self._groups[number]) - 1):
                    for batch in self._batches(number, group, name, 65_536):
                        yield from map(text, batch.to_pylist())
            except (KeyError, IndexError) as error:
                raise UserError(f"{self.path(number)} lacks the column {name!r}, which {self.path(0)} has") from error

        return column_of(cell for number in range(len(self.names)) for cell in cells(number))

    def _is_parquet(self, number: int) -> bool:
        return self.names[number].lower().endswith(".parquet")

    def _describe(self, schema: Any) -> None:
        def holds_files(kind: Any) -> bool:
            return "binary" in str(kind) and not str(kind).startswith(("list", "large_list"))

        images, where = [field.name for field in schema if holds_files(field.type)], self.path(0)
        if (name := self.settings.arrays.name) and name not in images:
            raise no_column(name, f"data.arrays.name: {where}", images, " of images")
        if not name and len(images) != 1 and "image" not in images:
            remedy = f"choose one of {', '.join(images)} with data.arrays.name=" if images else "give it as data.table="
            raise UserError(f"{where} has {len(images)} columns of images; {remedy}")
        self._image = name or ("image" if "image" in images else images[0])
        self._columns = [name for name in schema.names if name not in images]
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        for column, feature in about.items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and isinstance(feature.get("names"), list):
                self._class_names[column] = feature["names"]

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
        for batch in self._batches(number, group, self._image):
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
            return read_file(str(self.path(number).parent / cell["path"]))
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
