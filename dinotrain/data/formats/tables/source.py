"""The source for Parquet and Arrow files, in which Hugging Face datasets store images."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.columns import stored_column, text_of
from dinotrain.data.formats.containers import Containers, library
from dinotrain.data.formats.disk_cache import CacheBlock, DiskCache
from dinotrain.data.formats.memory_cache import in_memory, in_memory_if_reused, process_lock
from dinotrain.data.formats.tables import schema as arrow_schema
from dinotrain.data.formats.tables.parquet_pages import ColumnPages
from dinotrain.data.local_files import read_file
from dinotrain.data.metadata.columns import LABEL_COLUMNS, Column, no_column
from dinotrain.data.sources.indices import part_of
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.utils.storage import is_url

_ROWS_AT_ONCE = 16  # of images
_VALUES_AT_ONCE = 65_536  # of any other column
_ROW = "row"  # the column that groups the images of a list
_SPLIT_NAME = re.compile(r"\b(train|test|validation)\b")


class _Table(NamedTuple):
    """What the source remembers of one file."""

    groups: np.ndarray  # the item of each row group's first image, and then the total
    lengths: np.ndarray | None  # how many images each row has, if they are in lists
    class_names: dict[str, list[str]]  # by column


class ArrowSource(Containers):
    """Reading one Parquet row decodes its whole page, so the images of a row group are cached on the disk once read."""

    SECTION = "arrays"
    is_serial = False

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pyarrow", "parquet")
        if settings.arrays.axes or settings.arrays.sparse:
            key = "axes" if settings.arrays.axes else "sparse"
            raise UserError(f"data.arrays.{key} is for HDF5 and Zarr; a table holds whole image files")
        self._image_column = ""
        self._columns: list[str] = []
        self._tables: list[_Table] = []
        self._paths = _ImagePaths(root)
        self._cache = DiskCache("rows", root, settings.cache_gib)
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()
        if any(table.lengths is not None for table in self._tables):
            self.group_column = _ROW
        if any(table.class_names != self._tables[0].class_names for table in self._tables):
            self.corrections.append("all their class numbers were given the first file's names")
        splits = {match[0] for match in map(_SPLIT_NAME.search, names) if match}
        if len(splits) > 1:
            self.notices.append(f"{root} holds {' and '.join(sorted(splits))}; choose one like '{root}/**/train*'")

    def open(self, path: Path) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if path.suffix.lower() == ".parquet":
            return pq.read_metadata(path)
        reader = arrow_schema.open_arrow(pa.memory_map(str(path)))
        return reader if isinstance(reader, pa.ipc.RecordBatchFileReader) else _IndexedStream(reader)

    def inspect_file(self, file_index: int) -> int:
        file = self.handle(file_index)
        schema = file.schema.to_arrow_schema() if self._is_parquet(file_index) else file.schema
        if file_index == 0:
            self._choose_columns(schema)
        if self._image_column not in schema.names:
            raise no_column(self._image_column, str(self.path(file_index)), schema.names)

        counts = self._rows_per_group(file_index)
        lengths = None
        if arrow_schema.is_list(schema.field(self._image_column).type):
            lengths_by_group = [self._list_lengths(file_index, group) for group in range(len(counts))]
            counts = [sum(group_lengths) for group_lengths in lengths_by_group]
            lengths = np.fromiter(itertools.chain.from_iterable(lengths_by_group), np.int32)
        class_names = arrow_schema.class_names(schema)
        if self._tables and class_names == self._tables[-1].class_names:  # thousands of shards share one copy
            class_names = self._tables[-1].class_names
        self._tables.append(_Table(np.cumsum([0, *counts]), lengths, class_names))

        blocks = []
        if self._is_parquet(file_index):  # an Arrow file is memory-mapped, and is not cached
            blocks = [CacheBlock(count, file.row_group(group).total_byte_size) for group, count in enumerate(counts)]
        self._cache.add_file(self.names[file_index], [self.path(file_index)], self._image_column, blocks)
        return sum(counts)

    def _choose_columns(self, schema: Any) -> None:
        self._image_column = arrow_schema.image_column(schema, self.settings.arrays.name, str(self.path(0)))
        file_columns = arrow_schema.file_columns(schema)
        self._columns = [name for name in schema.names if name not in file_columns]

    def _rows_per_group(self, file_index: int) -> list[int]:
        """A group is a Parquet row group or an Arrow record batch."""
        file = self.handle(file_index)
        if self._is_parquet(file_index):
            return [file.row_group(group).num_rows for group in range(file.num_row_groups)]
        return [file.get_batch(group).num_rows for group in range(file.num_record_batches)]

    def read(self, file_index: int, item: int) -> bytes:
        table = self._tables[file_index]
        group, position = part_of(table.groups, item)
        is_parquet = self._is_parquet(file_index)
        data = None  # becomes empty bytes if the cache has the cell, but the cell holds only a path
        if is_parquet:
            data = self._cache.item(file_index, group, position, lambda: self._embedded_files(file_index, group))
        if data:
            return data

        if table.lengths is not None or not is_parquet:  # single pages cannot be read, so decode the whole group
            cells = in_memory((self, file_index, group), lambda: self._image_cells(file_index, group))
            return self._image_bytes(file_index, cells[position].as_py())

        column = self._image_column
        if data is None:
            data = _embedded_bytes(self._parquet_cell(file_index, group, position, column, f"{column}.bytes"))
        if data:
            return data
        return self._image_bytes(file_index, self._parquet_cell(file_index, group, position, f"{column}.path"))

    def label_column(self) -> Column:
        """Use the only column that is named like a label, or else the only one with class names."""
        candidates = [name for name in self._columns if name.lower() in LABEL_COLUMNS]
        if not candidates:
            candidates = list(self._tables[0].class_names)
        if "label" in candidates:
            return self.column("label")
        return self.column(candidates[0]) if len(candidates) == 1 else super().label_column()

    def column_names(self) -> list[str]:
        rows = [_ROW] if self.group_column == _ROW else []
        return [*self._columns, *rows, *super().column_names()]

    def column(self, name: str) -> Column:
        if name == _ROW and self.group_column == _ROW:
            return Column.of(self._cells_per_image(self._row_names))
        if name not in self._columns:
            return super().column(name)
        file_with_names = next((index for index, table in enumerate(self._tables) if name in table.class_names), None)
        cells = self._cells_per_image(lambda file_index: self._texts(file_index, name, file_with_names))
        if file_with_names is not None:  # class names are taken as they are, because a class may be called NA
            return Column.of(cells)
        return stored_column(cells, are_classes=name.lower() in LABEL_COLUMNS or name == self.settings.label)

    def _row_names(self, file_index: int) -> Iterator[str]:
        table = self._tables[file_index]
        rows = table.groups[-1] if table.lengths is None else len(table.lengths)
        return (f"{self.names[file_index]}#row{row}" for row in range(rows))

    def _cells_per_image(self, row_cells_of: Callable[[int], Iterator[str]]) -> Iterator[str]:
        """Join the cells that `row_cells_of` gives for each file. The images of a list share their row's cell."""
        for file_index, table in enumerate(self._tables):
            cells = row_cells_of(file_index)
            if table.lengths is None:
                yield from cells
            else:
                for cell, length in zip(cells, table.lengths.tolist(), strict=True):
                    yield from itertools.repeat(cell, length)

    def _texts(self, file_index: int, name: str, file_with_names: int | None) -> Iterator[str]:
        """Yield a column's text for each row. Class numbers are replaced by the names that this file gives them.

        `file_with_names` is a file that names this column's classes, or None if no file does.
        """
        names = self._tables[file_index].class_names.get(name)

        def text(value: Any) -> str:
            if isinstance(value, list):
                return "|".join(filter(None, map(text, value)))
            if file_with_names is None or not isinstance(value, int | float):
                return text_of(value)
            if value < 0 or math.isnan(value):
                return ""
            if names is None:
                raise UserError(
                    f"{self.path(file_index)} does not name the classes of {name!r}, as "
                    f"{self.path(file_with_names)} does, so their numbers cannot be matched; "
                    "give data.path a pattern that fits only one kind"
                )
            return names[int(value)] if value < len(names) else ""

        try:
            for group in range(len(self._tables[file_index].groups) - 1):
                for batch in self._batches(file_index, group, name, _VALUES_AT_ONCE):
                    yield from map(text, batch.to_pylist())
        except (KeyError, IndexError) as error:
            raise UserError(f"{self.path(file_index)} lacks the column {name!r}, which {self.path(0)} has") from error

    def _is_parquet(self, file_index: int) -> bool:
        return self.names[file_index].lower().endswith(".parquet")

    def _list_lengths(self, file_index: int, group: int) -> list[int]:
        """Count each row's images. In Parquet their paths suffice for that, so their bytes are not decoded."""
        column = self._image_column
        if self._is_parquet(file_index):
            for leaf in self.handle(file_index).schema:
                if leaf.path.startswith(f"{self._image_column}.") and leaf.path.endswith(".path"):
                    column = leaf.path
                    break
        lengths = []
        for batch in self._batches(file_index, group, column):
            lengths += [length or 0 for length in batch.value_lengths().to_pylist()]
        return lengths

    def _image_batches(self, file_index: int, group: int) -> Iterator[Any]:
        for batch in self._batches(file_index, group, self._image_column):
            yield batch if self._tables[file_index].lengths is None else batch.flatten()

    def _image_cells(self, file_index: int, group: int) -> Any:
        import pyarrow as pa

        return pa.chunked_array(list(self._image_batches(file_index, group)))

    def _batches(self, file_index: int, group: int, column: str, rows: int = _ROWS_AT_ONCE) -> Iterator[Any]:
        import pyarrow.parquet as pq

        file = self.handle(file_index)
        if not self._is_parquet(file_index):
            yield file.get_batch(group).column(column)
            return
        with pq.ParquetFile(self.path(file_index), metadata=file, buffer_size=1 << 20, pre_buffer=False) as reader:
            for batch in reader.iter_batches(rows, [group], [column], use_threads=False):
                yield batch.column(0)

    def _embedded_files(self, file_index: int, group: int) -> Iterator[bytes]:
        for batch in self._image_batches(file_index, group):
            yield from map(_embedded_bytes, batch.to_pylist())

    def _parquet_cell(self, file_index: int, group: int, row: int, *names: str) -> Any:
        """Read a cell of the first column among `names`, or return None if there is none. Only its page is decoded."""
        file = self.handle(file_index)
        column = next(
            (position for position in range(file.num_columns) if file.schema.column(position).path in names), None
        )
        if column is None:
            return None
        key = self, file_index, group, column
        pages = in_memory(key, lambda: ColumnPages(self.path(file_index), file, group, column))
        if row >= pages.starts[-1]:
            raise UnreadableImage("the file has fewer rows than it had")
        page, position = part_of(pages.starts, row)
        with process_lock():  # decoding one page at a time bounds the memory
            cells = in_memory_if_reused((*key, page), lambda: pages.cells(page, file))
            return pages.cell(page, position, file) if cells is None else cells[position].as_py()

    def _image_bytes(self, file_index: int, cell: Any) -> bytes:
        if data := _embedded_bytes(cell):
            return data
        if isinstance(cell, dict) and cell.get("path"):
            return self._paths.read(self.path(file_index), cell["path"])
        raise UnreadableImage("its cell is empty")


class _IndexedStream:
    """Gives an Arrow stream, which has no index of its batches, the interface of a random-access Arrow file."""

    def __init__(self, reader: Any) -> None:
        self.schema = reader.schema
        self._batches = list(reader)
        self.num_record_batches = len(self._batches)

    def get_batch(self, number: int) -> Any:
        return self._batches[number]


def _embedded_bytes(cell: Any) -> bytes:
    """Return the file that a cell holds, or empty bytes if the cell is null or has only a path."""
    return (cell.get("bytes") if isinstance(cell, dict) else cell) or b""


class _ImagePaths:
    """Reads the images that a table names by their paths.

    A relative path may start at the table's folder, at the data's folder, or, as in the datasets library, at the
    working directory. The first image that is found decides this for its whole table.
    """

    def __init__(self, root: Path) -> None:
        self._bases = [root.absolute(), Path.cwd()]
        self._base_by_table: dict[Path, Path] = {}

    def read(self, table: Path, name: str) -> bytes:
        if is_url(name):
            raise UnreadableImage("its cell holds a URL, and only local images are read")
        if Path(name).is_absolute():
            return read_file(str(Path(name)))
        if table not in self._base_by_table:
            self._base_by_table[table] = self._find_base(table, name)
        return read_file(str(self._base_by_table[table] / name))

    def _find_base(self, table: Path, name: str) -> Path:
        bases = list(dict.fromkeys([table.absolute().parent, *self._bases]))
        base_by_image = {(base / name).resolve(): base for base in bases if (base / name).exists()}
        if not base_by_image:
            raise UnreadableImage(f"its image {name} is not in {' or '.join(map(str, bases))}")
        if len(base_by_image) > 1:
            raise UserError(
                f"{table} names {name}, which could be {' or '.join(map(str, base_by_image))}; "
                "start the command in another folder, or name that table alone in data.path"
            )
        return next(iter(base_by_image.values()))
