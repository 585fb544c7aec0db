"""A table of metadata, and which of its rows belongs to each image."""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.formats import MissingData
from dinotrain.data.sources.base import LABEL_COLUMNS, UNLABELLED, Column, Source, no_column, spread
from dinotrain.data.sources.fields.containers import library
from dinotrain.errors import UserError

_KEYS_JUDGED = 200
_MOST_FOLDERS = 8
_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan")


class _Naming(NamedTuple):
    """One way in which a table may name images."""

    name: Callable[[int], str]
    shared_by: np.ndarray | None  # a code for each image, where many have the same name
    is_of_files: bool = True
    only_column: str | None = None


class Table:
    def __init__(self, file: Path, key: str | None, source: Source) -> None:
        self.file, self.cells, self.key, self.names_files = file, _read(file), key, False
        self.rows = np.full(len(source), UNLABELLED)  # of each image
        if key == "row" and key not in self.cells:
            if (count := len(next(iter(self.cells.values())))) != len(source):
                raise UserError(
                    f"data.table_key=row needs a row for each of {len(source):,} images; {file} has {count:,}"
                )
            self.rows, self.names_files = np.arange(count), True
        elif key and key not in self.cells:
            raise no_column(key, f"data.table_key: {file}", list(self.cells))
        else:
            self._join(source)

    def column(self, name: str) -> Column:
        own = Column.of("" if cell in _MISSING else cell for cell in self.cells[name])
        return Column(own.values, np.append(own.codes, UNLABELLED)[self.rows].astype(np.int32))

    def _join(self, source: Source) -> None:
        """By the column, and the way of naming, that fit the most images."""
        keys = {name: list(map(_as_key, cells)) for name, cells in self.cells.items() if self.key in (None, name)}
        rows = {name: {key: row for row, key in enumerate(own) if key} for name, own in keys.items()}
        fits = []
        for naming in _namings(source, list(keys)):
            seen = list(map(naming.name, spread(len(source), _KEYS_JUDGED)))
            for name in (name for name in keys if naming.only_column in (None, name)):
                found = [rows[name].get(key, UNLABELLED) for key in seen]
                fits.append(((len(set(found) - {UNLABELLED}), -found.count(UNLABELLED)), found, name, naming))
        merit, found, name, naming = max(fits, key=lambda fit: fit[0])
        if not merit[0]:
            return
        for other in (fit[2] for fit in fits if fit[0] == merit and fit[1] != found and fit[2] != name):
            raise UserError(f"both {name!r} and {other!r} of {self.file} could name the images; give data.table_key=")
        for row, key in enumerate(keys[name]):
            if key and any(column[rows[name][key]] != column[row] for column in self.cells.values()):
                raise UserError(f"{self.file} has differing rows for {key!r} in its column {name!r}; keep one")
        codes = np.arange(len(source)) if naming.shared_by is None else naming.shared_by
        _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
        self.rows = np.array([rows[name].get(naming.name(index), UNLABELLED) for index in firsts.tolist()])[places]
        self.key, self.names_files = name, naming.is_of_files


def _namings(source: Source, columns: list[str]) -> Iterator[_Naming]:
    """From the most exact."""
    files = source.column("file")

    @functools.lru_cache(2 * _KEYS_JUDGED)
    def parts(index: int) -> list[str]:
        file, place = files.values[files.codes[index]], source.locate(index)
        is_local = (end := place.rfind(file)) >= 0 and ": " not in place[:end]  # and not within a shard
        return (str(Path(place[:end] + file).absolute()) if is_local else file).split("/")

    def ending(count: int, suffix: str, index: int) -> str:
        return re.sub(suffix, "", "/".join(parts(index)[-count:]))

    def folder(height: int, index: int) -> str:
        return "".join(files.values[files.codes[index]].split("/")[-1 - height : -height])

    def value(column: Column, index: int) -> str:
        return column.values[code] if (code := column.codes[index]) != UNLABELLED else ""

    yield _Naming(source.key, None)
    for count in range(_MOST_FOLDERS, -1, -1):  # 0 is the whole path
        for suffix in ("$", r"(?<=[^/])\.\w+(\.gz)?$", r"(?<=[^/])\.[^/]*$"):
            yield _Naming(functools.partial(ending, count, suffix), files.codes)
    for height in range(1, _MOST_FOLDERS):
        yield _Naming(functools.partial(folder, height), files.codes, is_of_files=False)
    for name in (name for name in columns if name not in ("file", "image") and name.lower() not in LABEL_COLUMNS):
        with suppress(UserError):  # a column that the source has too, such as PatientID
            own = source.column(name)
            yield _Naming(functools.partial(value, own), own.codes, False, name)


def _as_key(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _read(file: Path) -> dict[str, list[str]]:
    if not file.is_file():
        raise MissingData(f"data.table={file} does not exist")
    if file.suffix.lower() == ".parquet":
        try:
            columns = library("pyarrow.parquet", "parquet").read_table(file).to_pydict()
        except ValueError as error:
            raise UserError(f"cannot read data.table={file}: {error}") from error
        return {name: list(map(_text, cells)) for name, cells in columns.items()}
    try:
        text = file.read_text("utf-8-sig").lstrip("\n ")
        delimiter = max(",;\t", key=lambda one: len(next(csv.reader([text.partition("\n")[0]], delimiter=one), [])))
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in cells] for cells in reader if any(map(str.strip, cells))]
    except UnicodeError as error:
        raise UserError(f"data.table={file} is not UTF-8 text; save it as CSV in UTF-8") from error
    except csv.Error as error:
        raise UserError(f"data.table={file} is not CSV: {error}") from error
    if len(rows) < 2:
        raise UserError(f"data.table={file} needs a header, and a row for each image, slide or scan")
    header, names = rows[0], [name for name in rows[0] if name]
    for name in (name for name in names if names.count(name) > 1):
        raise UserError(f"data.table={file} has several columns called {name!r}; rename all but one")
    for cells in (cells for cells in rows if any(cells[len(header) :])):
        raise UserError(f"data.table={file} has more cells than its header in the row of {cells[0]!r}")
    if delimiter == ";":  # where the comma is the decimal mark
        rows = [[re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", cell) for cell in cells] for cells in rows]
    return {name: [[*cells[place:], ""][0] for cells in rows[1:]] for place, name in enumerate(header) if name}


def _text(cell: object) -> str:
    return "|".join(map(_text, cell)) if isinstance(cell, list) else "" if cell is None else str(cell)
