"""Parquet and Arrow files, as Hugging Face datasets store images."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.reach import read_file
from dinotrain.data.sources.base import LABEL_COLUMNS, Column, no_column, part_of
from dinotrain.data.sources.fields.containers import Containers, library, lock
from dinotrain.errors import UserError
from dinotrain.utils.files import replacing
from dinotrain.utils.storage import cache_folder

_ROWS_AT_ONCE = 16


class ArrowSource(Containers):
    """Parquet gives no row without decoding its whole group, so a group's images are kept on the disk once read."""

    SECTION, thread_safe = "arrays", True

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pyarrow", "parquet")
        if settings.arrays.axes:
            raise UserError("data.arrays.axes is for HDF5 and Zarr; a table holds whole image files")
        self._image, self._columns, self._class_names = "", list[str](), dict[str, list[str]]()
        self._groups: list[np.ndarray] = []  # for each file, where its groups of rows start
        self._kept: list[tuple[str, int]] = []  # a name for its version, and how many of its groups may be kept
        self._room, self._cache = settings.cache_gib * 2**30, cache_folder("rows", str(root))
        super().__init__(root, names, settings)
        if self._room < 0:
            needed = settings.cache_gib - self._room / 2**30
            self.notices.append(f"{root} is slow to read at random without data.cache_gib={needed:.2g}, or `pack`")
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
        return pa.ipc.open_file(file) if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream(file).read_all()

    def survey(self, number: int) -> int:
        import pyarrow as pa

        file, found = self.handle(number), self.path(number).stat()
        schema = file.schema.to_arrow_schema() if self._is_parquet(number) else file.schema
        if not number:
            self._describe(schema)
        if self._image not in schema.names:
            raise no_column(self._image, str(self.path(number)), schema.names)
        kept = 0
        if self._is_parquet(number):
            groups = [file.row_group(group) for group in range(file.num_row_groups)]
            rooms = self._room - np.cumsum([0, *(group.total_byte_size for group in groups)])
            rows, self._room, kept = [group.num_rows for group in groups], rooms[-1], int((rooms[1:] >= 0).sum())
        elif isinstance(file, pa.Table):
            rows = [file.num_rows]
        else:
            rows = [file.get_batch(group).num_rows for group in range(file.num_record_batches)]
        self._groups.append(np.cumsum([0, *rows]))
        version = f"{self.names[number]} {self._image} {found.st_size} {found.st_mtime_ns}"
        self._kept.append((cache_folder("", f"file://{version}").name, kept))
        return sum(rows)

    def read(self, number: int, item: int) -> bytes:
        group, row = part_of(self._groups[number], item)
        if group < self._kept[number][1]:
            with suppress(OSError):  # a full disk only makes the run slower
                if data := self._kept_row(number, group, row):
                    return data
        with lock(os.getpid()):  # so that only one group is in memory
            for batch in self._batches(number, group, self._image):
                if row < len(batch):
                    return self._bytes(number, batch[row].as_py())
                row -= len(batch)
        raise UnreadableImage("the file has fewer rows than it had")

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

        return Column.of(cell for number in range(len(self.names)) for cell in cells(number))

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
        import pyarrow as pa
        import pyarrow.parquet as pq

        file = self.handle(number)
        if not self._is_parquet(number):
            yield (file if isinstance(file, pa.Table) else file.get_batch(group)).column(column)
            return
        with pq.ParquetFile(self.path(number), metadata=file, buffer_size=1 << 20, pre_buffer=False) as reader:
            for batch in reader.iter_batches(rows, [group], [column], use_threads=False):
                yield batch.column(0)

    def _bytes(self, number: int, cell: Any) -> bytes:
        if isinstance(cell, dict) and not cell.get("bytes") and cell.get("path"):
            return read_file(str(self.path(number).parent / cell["path"]))
        if not (data := cell.get("bytes") if isinstance(cell, dict) else cell):
            raise UnreadableImage("its cell is empty")
        return data

    def _kept_row(self, number: int, group: int, row: int) -> bytes:
        """The file starts with the offsets of its rows. One without bytes of its own is empty there."""
        path = self._cache / f"{self._kept[number][0]}-{group}"
        if not path.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            with lock(os.getpid()), path.with_suffix(".lock").open("w") as turn:
                fcntl.lockf(turn, fcntl.LOCK_EX)
                if not path.exists():
                    self._keep(number, group, path)
        with path.open("rb", buffering=0) as file:
            start, end = np.frombuffer(os.pread(file.fileno(), 16, 8 * row), "<i8").tolist()
            return os.pread(file.fileno(), end - start, start)

    def _keep(self, number: int, group: int, path: Path) -> None:
        with replacing(path) as file:
            offsets = [file.seek(8 * (1 + int(np.diff(self._groups[number])[group])))]
            for batch in self._batches(number, group, self._image):
                for cell in batch.to_pylist():
                    offsets.append(
                        offsets[-1] + file.write((cell.get("bytes") if isinstance(cell, dict) else cell) or b"")
                    )
            file.seek(0)
            file.write(np.array(offsets, "<i8").data)
