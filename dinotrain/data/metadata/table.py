"""A table of metadata, and which of its rows belongs to each image."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.file_types import MissingData
from dinotrain.data.formats.containers import library
from dinotrain.data.sources.base import LABEL_COLUMNS, UNLABELLED, Column, Source, no_column
from dinotrain.data.metadata.cells import number_in, value_of
from dinotrain.data.metadata.csv_files import (
    NAME_THE_SEPARATOR,
    SEPARATORS,
    Delimited,
    plain_name,
    read_column,
    too_many_cells,
)
from dinotrain.data.metadata.image_names import Kind
from dinotrain.data.metadata.joining import join
from dinotrain.data.metadata.patients import patient_columns
from dinotrain.errors import UserError

_USUAL_HEADINGS = (*LABEL_COLUMNS, "file", "filename", "path", "image", "imageid", "id", "slide", "study", "name")
_ROWS_NEAR_TOP = 10


class Table:
    def __init__(self, file: Path, key: str | None, source: Source) -> None:
        self.file, self.key, self.names_files = file, key, False
        self._given = f"data.table={file}"
        self._separator: str | None = None
        self.cells = self._read()
        self.rows = np.full(len(source), UNLABELLED)  # of each image
        count = len(next(iter(self.cells.values())))
        if key == "row" and key not in self.cells:
            if count != len(source):
                raise UserError(
                    f"data.table_key=row needs a row for each of {len(source):,} images; {file} has {count:,} "
                    "below its header, and may have no title row or row of units"
                )
            self.rows, self.names_files = np.arange(count), True
        elif key and key not in self.cells:
            self._check_header(_ROWS_NEAR_TOP, (plain_name(key),))
            raise no_column(key, f"data.table_key: {file}", list(self.cells))
        elif found := join(self.cells, source, key, self._given):
            self.key, self.rows, self.names_files = found.column, found.rows, found.naming.kind is Kind.FILE
            self._check_header(min(int(self.rows[self.rows != UNLABELLED].min()), _ROWS_NEAR_TOP))
            self._blank_other_rows(found.column)
        else:
            self._check_header(_ROWS_NEAR_TOP)

    def column(self, name: str) -> Column:
        all_cells = itertools.chain.from_iterable(self.cells.values())
        own = read_column(self.cells[name], self._separator, all_cells, self.where(name))
        return Column(own.values, np.append(own.codes, UNLABELLED)[self.rows].astype(np.int32))

    def has_respelled(self, name: str) -> bool:
        """Whether some cells of a column are other spellings of a number or of a missing value."""
        cells = set(self.cells.get(name, ())) - {"", "NA", "N/A", "#N/A", "NaN", "nan"}
        return len({value_of(cell) for cell in cells} - {""}) < len(cells)

    def where(self, name: str) -> str:
        return f"the column {name!r} of {self._given}"

    def _read(self) -> dict[str, list[str]]:
        if not self.file.is_file():
            raise MissingData(f"{self._given} does not exist")
        if self.file.suffix.lower() == ".parquet":
            return _read_parquet(self.file, self._given)
        text = Delimited(self.file, self._given)
        self._separator = text.separator
        return _columns(text)

    def _check_header(self, rows: int, headings: tuple[str, ...] = ()) -> None:
        """The first `rows` name no image. If one of them is the header, then what was taken for it is a title."""

        def count_headings(cells: list[str]) -> int:
            usual = [cell for cell in cells if plain_name(cell) in (*_USUAL_HEADINGS, *headings)]
            return len(usual) + len(patient_columns(cells))

        in_header = count_headings(list(self.cells))
        for row in itertools.islice(zip(*self.cells.values(), strict=True), rows):
            if count_headings(list(row)) > in_header:
                raise _title_row(self._given, next(iter(self.cells)))

    def _blank_other_rows(self, key: str) -> None:
        """A row of units, a row without a key and a repeated header add no value to any column."""
        keys = self.cells[key]
        others = [row for row, cell in enumerate(keys) if cell in ("", key)] if "" in keys or key in keys else []
        if self._has_row_of_units():
            others.append(0)
        for cells in self.cells.values():
            for row in others:
                cells[row] = ""

    def _has_row_of_units(self) -> bool:
        if self._separator is None or (self.rows == 0).any():
            return False
        for name, (first, *others) in self.cells.items():
            if first.startswith(("(", "[")) or (name == self.key and not any(map(str.isalnum, first))):
                return True
            below = [value.replace(",", ".") for value in map(value_of, others[:_ROWS_NEAR_TOP]) if value]
            are_numbers = bool(below) and all(number_in(value) is not None for value in below)
            if are_numbers and value_of(first) and number_in(first.replace(",", ".")) is None:
                return True
        return False


def _title_row(given: str, title: str) -> UserError:
    return UserError(f"{given} starts with the title row {title!r}; delete the lines above its header")


def _columns(text: Delimited) -> dict[str, list[str]]:
    rows = [cells for _, cells in text.rows(strict=True)]
    if len(rows) < 2:
        raise UserError(f"{text.given} needs a header, and a row for each image, slide or scan")
    header = [name.strip() for name in rows[0]]
    _check_names(text, header, rows[1:_ROWS_NEAR_TOP])

    if set(map(len, rows)) != {len(header)}:
        # Where only some rows end in a comma, a number such as 1,020 has moved their cells.
        is_shifted = text.separator == "," and len(set(map(len, rows[1:]))) > 1
        for (line, _), cells in zip(text.rows(strict=True), rows, strict=True):
            if len(cells) > len(header) and (is_shifted or "".join(cells[len(header) :]).strip()):
                raise too_many_cells(text.given, line, text.separator)
            cells += [""] * (len(header) - len(cells))
    del rows[0]
    for place, name in enumerate(header):
        # A first column without a name is a row number, as pandas writes it.
        if place and not name and plain_name(rows[0][place]) in _USUAL_HEADINGS:
            raise _title_row(text.given, header[0])
    return {name: [cells[place].strip() for cells in rows] for place, name in enumerate(header) if name}


def _check_names(text: Delimited, header: list[str], first_rows: list[list[str]]) -> None:
    names = [name for name in header if name]
    if len(names) == 1 and header[0]:
        if any(mark in names[0] and mark in first_rows[-1][0] for mark in SEPARATORS):
            raise UserError(f"the rows of {text.given} differ in their number of cells; {NAME_THE_SEPARATOR}")
        is_wider = any("".join(cells[1:]).strip() for cells in first_rows)
        has_other_separator = any(all(mark in cells[0] for cells in first_rows[-2:]) for mark in ";\t")
        if is_wider or has_other_separator:
            raise _title_row(text.given, names[0])
    if len(first_rows) > 1 and len(header) < len(first_rows[0]) and not any(map(_has_digit_or_dot, first_rows[0])):
        raise _title_row(text.given, names[0])
    seen = set()
    for name in names:
        if name in seen:
            raise UserError(f"{text.given} has several columns called {name!r}; rename all but one")
        seen.add(name)


def _has_digit_or_dot(cell: str) -> bool:
    return any(character.isdigit() or character == "." for character in cell)


def _read_parquet(file: Path, given: str) -> dict[str, list[str]]:
    arrow = library("pyarrow", "parquet")
    try:
        table = library("pyarrow.parquet", "parquet").read_table(file)
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if arrow.types.is_timestamp(column.type) or arrow.types.is_date(column.type):
                column = column.cast(arrow.string())  # Python's own dates end with the year 9999
            columns[name] = list(map(_text, column.to_pylist()))
    except (ValueError, OverflowError) as error:
        raise UserError(f"cannot read {given}: {error}") from error
    if not table.num_rows:
        raise UserError(f"{given} needs a row for each image, slide or scan")
    return columns


def _text(cell: Any) -> str:
    if isinstance(cell, list):
        return "|".join(map(_text, cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell).strip()
