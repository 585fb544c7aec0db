"""Reads `data.table`, a CSV or Parquet file of metadata, and gives each image its row."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.errors import MissingData
from dinotrain.data.formats.containers import library
from dinotrain.data.metadata.cells import number_in, value_of
from dinotrain.data.metadata.columns import LABEL_COLUMNS, UNLABELLED, Column, no_column
from dinotrain.data.metadata.csv_files import (
    NAME_THE_SEPARATOR,
    SEPARATORS,
    CsvFile,
    plain_name,
    read_column,
    too_many_cells,
)
from dinotrain.data.metadata.image_names import MatchKind
from dinotrain.data.metadata.joining import join
from dinotrain.data.metadata.patients import patient_columns
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError

_USUAL_HEADINGS = (*LABEL_COLUMNS, "file", "filename", "path", "image", "imageid", "id", "slide", "study", "name")
_TOP_ROWS = 10  # among these, a misplaced header or a row of units is looked for


class Table:
    """A table that is joined to the images of `source` by its column `key`. Without `key`, the column is chosen."""

    def __init__(self, file: Path, key: str | None, source: Source) -> None:
        self.file = file
        self.key = key
        self.rows = np.full(len(source), UNLABELLED)  # each image's row
        self.names_files = False  # whether a row stands for a file, and not for a folder or a patient
        self._given = f"data.table={file}"
        self._separator: str | None = None  # None for Parquet
        self.cells = self._read()  # by column
        if key == "row" and key not in self.cells:
            self._join_by_position(len(source))
        elif key and key not in self.cells:
            self._refuse_title_row(_TOP_ROWS, extra_headings=[plain_name(key)])
            raise no_column(key, f"data.table_key: {file}", list(self.cells))
        else:
            self._join_by_column(source)

    def column(self, name: str) -> Column:
        """The column's value for each image."""
        all_cells = itertools.chain.from_iterable(self.cells.values())
        by_row = read_column(self.cells[name], self._separator, all_cells, f"the column {name!r} of {self._given}")
        return Column(by_row.values, np.append(by_row.codes, UNLABELLED)[self.rows].astype(np.int32))

    def has_variant_spellings(self, name: str) -> bool:
        """Whether a column spells a number in two ways, or has a missing value that older releases did not know."""
        cells = set(self.cells.get(name, ())) - {"", "NA", "N/A", "#N/A", "NaN", "nan"}
        return len({value_of(cell) for cell in cells} - {""}) < len(cells)

    def _read(self) -> dict[str, list[str]]:
        if not self.file.is_file():
            raise MissingData(f"{self._given} does not exist")
        if self.file.suffix.lower() == ".parquet":
            return _read_parquet(self.file, self._given)
        csv_file = CsvFile(self.file, self._given)
        self._separator = csv_file.separator
        return _read_csv(csv_file)

    def _join_by_position(self, images: int) -> None:
        rows = len(next(iter(self.cells.values())))
        if rows != images:
            raise UserError(
                f"data.table_key=row needs a row for each of {images:,} images; {self.file} has {rows:,} "
                "below its header, and may have no title row or row of units"
            )
        self.rows = np.arange(rows)
        self.names_files = True

    def _join_by_column(self, source: Source) -> None:
        joined = join(self.cells, source, self.key, self._given)
        if joined is None:
            self._refuse_title_row(_TOP_ROWS)
            return
        self.key = joined.column
        self.rows = joined.rows
        self.names_files = joined.naming.kind is MatchKind.FILE
        first_matched_row = int(self.rows[self.rows != UNLABELLED].min())
        self._refuse_title_row(min(first_matched_row, _TOP_ROWS))
        self._blank_rows_without_data(joined.column)

    def _refuse_title_row(self, rows: int, extra_headings: Sequence[str] = ()) -> None:
        """The first `rows` name no image. If one of them is the real header, then the first line is a title."""

        def count_headings(cells: Sequence[str]) -> int:
            usual = [cell for cell in cells if plain_name(cell) in (*_USUAL_HEADINGS, *extra_headings)]
            return len(usual) + len(patient_columns(cells))

        header = list(self.cells)
        for row in itertools.islice(zip(*self.cells.values(), strict=True), rows):
            if count_headings(row) > count_headings(header):
                raise _title_row_error(self._given, header[0])

    def _blank_rows_without_data(self, key: str) -> None:
        """A row of units, a row without a key and a repeated header must add no value to any column."""
        keys = self.cells[key]
        blank_rows = []
        if "" in keys or key in keys:
            blank_rows = [row for row, cell in enumerate(keys) if cell in ("", key)]
        if self._starts_with_units():
            blank_rows.append(0)
        for cells in self.cells.values():
            for row in blank_rows:
                cells[row] = ""

    def _starts_with_units(self) -> bool:
        if self._separator is None or (self.rows == 0).any():
            return False
        for name, cells in self.cells.items():
            lacks_key = name == self.key and not any(map(str.isalnum, cells[0]))
            if lacks_key or _is_unit(cells[0], cells[1 : _TOP_ROWS + 1]):
                return True
        return False


def _is_unit(cell: str, cells_below: list[str]) -> bool:
    """A unit stands in brackets, or is text above a column of numbers."""
    if cell.startswith(("(", "[")):
        return True
    values_below = [value for value in map(value_of, cells_below) if value]
    is_text = bool(value_of(cell)) and not _is_number(cell)
    return is_text and bool(values_below) and all(map(_is_number, values_below))


def _is_number(value: str) -> bool:
    return number_in(value.replace(",", ".")) is not None


def _title_row_error(given: str, title: str) -> UserError:
    return UserError(f"{given} starts with the title row {title!r}; delete the lines above its header")


def _read_csv(csv_file: CsvFile) -> dict[str, list[str]]:
    rows = [cells for _, cells in csv_file.rows(strict=True)]
    if len(rows) < 2:
        raise UserError(f"{csv_file.given} needs a header, and a row for each image, slide or scan")
    header = [name.strip() for name in rows[0]]
    _check_header(csv_file, header, rows[1:_TOP_ROWS])
    if set(map(len, rows)) != {len(header)}:
        _pad_rows(csv_file, rows, len(header))
    del rows[0]

    columns = {}
    for position, name in enumerate(header):
        if name:
            columns[name] = [cells[position].strip() for cells in rows]
        # A first column without a name is a row number, as pandas writes it.
        elif position > 0 and plain_name(rows[0][position]) in _USUAL_HEADINGS:
            raise _title_row_error(csv_file.given, header[0])
    return columns


def _pad_rows(csv_file: CsvFile, rows: list[list[str]], width: int) -> None:
    """Pads short rows, and refuses long ones unless their extra cells are harmless."""
    # Where only some rows end in a comma, a number such as 1,020 has moved their cells.
    is_shifted = csv_file.separator == "," and len(set(map(len, rows[1:]))) > 1
    for (line, _), cells in zip(csv_file.rows(strict=True), rows, strict=True):
        extra_cells = cells[width:]
        if extra_cells and (is_shifted or "".join(extra_cells).strip()):
            raise too_many_cells(csv_file.given, line, csv_file.separator)
        cells += [""] * (width - len(cells))


def _check_header(csv_file: CsvFile, header: list[str], first_rows: list[list[str]]) -> None:
    names = [name for name in header if name]
    if len(names) == 1 and header[0]:
        _check_single_heading(csv_file.given, header[0], first_rows)
    second_row = first_rows[0]
    is_wider_row_of_words = len(second_row) > len(header) and not any(map(_has_digit_or_dot, second_row))
    if len(first_rows) > 1 and is_wider_row_of_words:
        raise _title_row_error(csv_file.given, names[0])
    seen = set()
    for name in names:
        if name in seen:
            raise UserError(f"{csv_file.given} has several columns called {name!r}; rename all but one")
        seen.add(name)


def _check_single_heading(given: str, heading: str, first_rows: list[list[str]]) -> None:
    """A header of one cell may be a title, or a line that was split at the wrong separator."""
    if any(separator in heading and separator in first_rows[-1][0] for separator in SEPARATORS):
        raise UserError(f"the rows of {given} differ in their number of cells; {NAME_THE_SEPARATOR}")
    if any("".join(cells[1:]).strip() for cells in first_rows):
        raise _title_row_error(given, heading)
    for separator in ";\t":
        if all(separator in cells[0] for cells in first_rows[-2:]):
            raise _title_row_error(given, heading)


def _has_digit_or_dot(cell: str) -> bool:
    return any(character.isdigit() or character == "." for character in cell)


def _read_parquet(file: Path, given: str) -> dict[str, list[str]]:
    arrow = library("pyarrow", "parquet")
    try:
        table = library("pyarrow.parquet", "parquet").read_table(file)
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if arrow.types.is_timestamp(column.type) or arrow.types.is_date(column.type):
                column = column.cast(arrow.string())  # Python's dates end with the year 9999
            columns[name] = list(map(_cell_text, column.to_pylist()))
    except (ValueError, OverflowError) as error:
        raise UserError(f"cannot read {given}: {error}") from error
    if not table.num_rows:
        raise UserError(f"{given} needs a row for each image, slide or scan")
    return columns


def _cell_text(cell: Any) -> str:
    if isinstance(cell, list):
        return "|".join(map(_cell_text, cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell).strip()
