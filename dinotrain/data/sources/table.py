"""A table of metadata, and which of its rows belongs to each image."""

import csv
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.formats import MissingData
from dinotrain.data.sources.base import LABEL_COLUMNS, UNLABELLED, Column, Source, match_classes, no_column, spread
from dinotrain.data.sources.fields.containers import library
from dinotrain.errors import UserError

_KEYS_JUDGED = 200
_MOST_FOLDERS = 8
_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan")
_SUFFIXES = (None, re.compile(r"\.(?<=[^/]\.)\w+(\.gz)?$"), re.compile(r"\.(?<=[^/]\.)[^/]*$"))  # to leave out
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d+)$")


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
        own = Column.of(self.cells[name])
        values = [value for value in own.values if value not in _MISSING]
        codes = match_classes([*own.values, ""], values, UNLABELLED)[own.codes]
        return Column(values, np.append(codes, UNLABELLED)[self.rows].astype(np.int32))

    def _join(self, source: Source) -> None:
        """By the column, and the way of naming, that fit the most images."""
        keys = {name: _as_keys(cells) for name, cells in self.cells.items() if self.key in (None, name)}
        if not (best := self._best_fit(source, keys)):
            return
        name, naming = best
        rows = dict(zip(keys[name], itertools.count()))
        rows.pop("", None)
        if len(rows) + keys[name].count("") < len(keys[name]):
            self._refuse_differing_rows(name, keys[name], rows)
        if naming.shared_by is None:
            self.rows = _look_up(source.keys(), rows)
        else:
            _, firsts, places = np.unique(naming.shared_by, return_index=True, return_inverse=True)
            self.rows = _look_up(map(naming.name, firsts.tolist()), rows)[places]
        self.key, self.names_files = name, naming.is_of_files

    def _best_fit(self, source: Source, keys: dict[str, list[str]]) -> tuple[str, _Naming] | None:
        """Judged by a sample of the images."""
        sample = spread(len(source), _KEYS_JUDGED)
        judged = [(naming, list(map(naming.name, sample))) for naming in _namings(source, list(keys))]
        wanted = {key for _, seen in judged for key in seen if key}
        rows = {name: _rows_of(wanted, own) for name, own in keys.items()}
        fits = []
        for naming, seen in judged:
            for name in keys:
                if rows[name] and naming.only_column in (None, name):
                    found = _look_up(seen, rows[name]).tolist()
                    fits.append(((len(set(found) - {UNLABELLED}), -found.count(UNLABELLED)), found, name, naming))
        if not fits:
            return None
        merit, found, name, naming = max(fits, key=lambda fit: fit[0])
        if not merit[0]:
            return None
        for other in (fit[2] for fit in fits if fit[0] == merit and fit[1] != found and fit[2] != name):
            raise UserError(f"both {name!r} and {other!r} of {self.file} could name the images; give data.table_key=")
        return name, naming

    def _refuse_differing_rows(self, name: str, keys: list[str], rows: dict[str, int]) -> None:
        for row, key in enumerate(keys):
            last = rows.get(key, row)
            if last != row and any(column[last] != column[row] for column in self.cells.values()):
                raise UserError(f"{self.file} has differing rows for {key!r} in its column {name!r}; keep one")


def _look_up(keys: Iterable[str], rows: dict[str, int]) -> np.ndarray:
    return np.fromiter(map(rows.get, keys, itertools.repeat(UNLABELLED)), np.int64)


def _rows_of(wanted: set[str], keys: list[str]) -> dict[str, int]:
    """The last row of each wanted key."""
    rows = itertools.compress(itertools.count(), map(wanted.__contains__, keys))
    return {keys[row]: row for row in rows}


def _namings(source: Source, columns: list[str]) -> Iterator[_Naming]:
    """From the most exact."""
    files = source.column("file")
    working_folder = os.getcwd()  # noqa: PTH109

    @functools.lru_cache(2 * _KEYS_JUDGED)
    def parts(index: int) -> list[str]:
        file, place = files.values[files.codes[index]], source.locate(index)
        is_local = (end := place.rfind(file)) >= 0 and ": " not in place[:end]  # and not within a shard
        return (_absolute(place[:end] + file, working_folder) if is_local else file).split("/")

    def ending(count: int, suffix: re.Pattern[str] | None, index: int) -> str:
        own = files.values[files.codes[index]].split("/")
        is_enough = 0 < count < len(own) and "" not in own and "." not in own  # so the folders above do not matter
        path = "/".join((own if is_enough else parts(index))[-count:])
        return suffix.sub("", path) if suffix else path

    def folder(height: int, index: int) -> str:
        return "".join(files.values[files.codes[index]].split("/")[-1 - height : -height])

    def value(column: Column, index: int) -> str:
        return column.values[code] if (code := column.codes[index]) != UNLABELLED else ""

    yield _Naming(source.key, None)
    for count in range(_MOST_FOLDERS, -1, -1):  # 0 is the whole path
        for suffix in _SUFFIXES:
            yield _Naming(functools.partial(ending, count, suffix), files.codes)
    for height in range(1, _MOST_FOLDERS):
        yield _Naming(functools.partial(folder, height), files.codes, is_of_files=False)
    for name in (name for name in columns if name not in ("file", "image") and name.lower() not in LABEL_COLUMNS):
        with suppress(UserError):  # a column that the source has too, such as PatientID
            own = source.column(name)
            yield _Naming(functools.partial(value, own), own.codes, False, name)


def _absolute(path: str, working_folder: str) -> str:
    """As pathlib writes it, which is slow and needed only for a path that is not tidy."""
    whole = path if path.startswith("/") else f"{working_folder}/{path}"
    is_tidy = "//" not in whole and "/." not in whole and not whole.endswith("/")
    return whole if is_tidy else str(Path(path).absolute())


def _as_keys(cells: list[str]) -> list[str]:
    text = "".join(cells)
    if "\\" not in text and "./" not in text:
        return cells
    return [cell.replace("\\", "/").removeprefix("./") for cell in cells]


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
        rows = [cells for cells in reader if "".join(cells).strip()]
    except UnicodeError as error:
        raise UserError(f"data.table={file} is not UTF-8 text; save it as CSV in UTF-8") from error
    except csv.Error as error:
        raise UserError(f"data.table={file} is not CSV: {error}") from error
    if len(rows) < 2:
        raise UserError(f"data.table={file} needs a header, and a row for each image, slide or scan")
    header = [name.strip() for name in rows[0]]
    names = [name for name in header if name]
    for name in (name for name in names if names.count(name) > 1):
        raise UserError(f"data.table={file} has several columns called {name!r}; rename all but one")
    if set(map(len, rows)) != {len(header)}:
        for cells in rows:
            if "".join(cells[len(header) :]).strip():
                raise UserError(f"data.table={file} has more cells than its header in the row of {cells[0].strip()!r}")
            cells += [""] * (len(header) - len(cells))
    del rows[0]
    table = {name: [cells[place].strip() for cells in rows] for place, name in enumerate(header) if name}
    if delimiter == ";":  # where the comma is the decimal mark
        return {name: list(map(_with_decimal_point, cells)) for name, cells in table.items()}
    return table


def _with_decimal_point(cell: str) -> str:
    return _DECIMAL_COMMA.sub(r"\1.\2", cell) if "," in cell else cell


def _text(cell: object) -> str:
    return "|".join(map(_text, cell)) if isinstance(cell, list) else "" if cell is None else str(cell)
