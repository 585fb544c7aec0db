"""A table of metadata, and which of its rows belongs to each image."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np

from dinotrain.data.fields.containers import library
from dinotrain.data.formats import MissingData
from dinotrain.data.sources.base import UNLABELLED, Column, Source, spread
from dinotrain.errors import UserError

_KEYS_JUDGED = 200
# What a row may call an image's file, from the most exact.
_FORMS: tuple[Callable[[PurePosixPath], str], ...] = (
    str,
    lambda path: str(path.with_name(_stem(path))),
    lambda path: path.name,
    lambda path: _stem(path),
    lambda path: path.name.partition(".")[0],
    lambda path: path.parent.name,
    lambda path: path.parts[0],
)


class Table:
    def __init__(self, file: Path, source: Source) -> None:
        self.file, self.cells = file, _read(file)
        self.rows = self._join(source)  # of each image; UNLABELLED where it has none

    def column(self, name: str) -> Column:
        own = Column.of(self.cells[name])
        return Column(own.values, np.append(own.codes, UNLABELLED)[self.rows].astype(np.int32))

    def _join(self, source: Source) -> np.ndarray:
        """By the column, and the form of name, that fit the most images."""
        files, judged = source.column("file"), spread(len(source), _KEYS_JUDGED)
        forms = [lambda index: source.key(index), *(_of_file(files, form) for form in _FORMS)]
        cells = {name: [_as_key(cell) for cell in column] for name, column in self.cells.items()}
        known, seen = (
            {name: set(own) - {""} for name, own in cells.items()},
            [list(map(form, judged)) for form in forms],
        )

        def merit(pair: tuple[int, str]) -> tuple[int, int]:
            fitting = [key for key in seen[pair[0]] if key in known[pair[1]]]
            return len(set(fitting)), len(fitting)

        form, name = best = max(((form, name) for form in range(len(forms)) for name in cells), key=merit)
        if not merit(best)[0]:
            return np.full(len(source), UNLABELLED)
        rows: dict[str, int] = {}
        for row, key in enumerate(cells[name]):
            first = rows.setdefault(key, row)
            if key and any(column[first] != column[row] for column in self.cells.values()):
                raise UserError(f"{self.file} has differing rows for {key!r} in its column {name!r}; keep one")
        if not form:
            return np.array([rows.get(source.key(index), UNLABELLED) for index in range(len(source))])
        return np.array([rows.get(_FORMS[form - 1](PurePosixPath(file)), UNLABELLED) for file in files.values])[
            files.codes
        ]


def _of_file(files: Column, form: Callable[[PurePosixPath], str]) -> Callable[[int], str]:
    return lambda index: form(PurePosixPath(files.values[files.codes[index]]))


def _stem(path: PurePosixPath) -> str:
    return re.sub(r"(?<=.)\.\w+(\.gz)?$", "", path.name)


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
