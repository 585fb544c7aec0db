"""Reads CSV and TSV files, for lists of images and for tables of metadata."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dinotrain.data.metadata.cells import DoubtfulCell, value_of
from dinotrain.data.metadata.columns import Column, with_values
from dinotrain.errors import UserError

SEPARATORS = ",;\t|"
NAME_THE_SEPARATOR = "a first line like sep=; names the separator"
_STATED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # as Excel reads it
_LINES_SNIFFED = 10
_CHARACTERS_SNIFFED = 4096
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?\d+\.\d+")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_text(file: Path, given: str) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{given} is not UTF-8 text; save it in the encoding UTF-8, a spreadsheet as CSV") from error
    if "\0" in text:
        raise UserError(f"{given} holds NUL bytes; save it as text in the encoding UTF-8")
    return text


class CsvFile:
    """The text of a file and its separator. `given` names the file in messages."""

    def __init__(self, file: Path, given: str) -> None:
        self.given = given
        self._text = read_text(file, given)
        if stated := _STATED_SEPARATOR.match(self._text):
            self.separator = stated[1]
            self._text = self._text[stated.end() - 1 :]  # the line break stays, so that lines keep their numbers
        else:
            self.separator = _sniff_separator(self._text, file)

    def rows(self, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Yields the line number and the cells of each row that is not blank."""
        reader = csv.reader(io.StringIO(self._text), delimiter=self.separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.given}, line {line}: {error}; check its quotes") from error


def _sniff_separator(text: str, file: Path) -> str:
    lines = [line for line in text[:_CHARACTERS_SNIFFED].split("\n") if line.strip(SEPARATORS + " ")]
    if len(text) > _CHARACTERS_SNIFFED and len(lines) > 1:
        lines.pop()  # the last line is cut short
    try:
        return csv.Sniffer().sniff("\n".join(lines[:_LINES_SNIFFED]), SEPARATORS).delimiter
    except csv.Error:  # for example, the file has a single column
        return "\t" if file.suffix.lower() == ".tsv" else ","


def too_many_cells(given: str, line: int, separator: str | None) -> UserError:
    return UserError(
        f"{given} has more cells than its header in line {line}; a cell that holds the separator "
        f"{separator!r}, as a thousands mark or a decimal comma may be, needs quotes"
    )


def read_column(cells: Iterable[str], separator: str | None, all_cells: Iterable[str], where: str) -> Column:
    """A column of normalised cells. In a file with the separator `;`, a comma is the decimal mark.

    `all_cells` are those of the whole file. They show whether 1.020 or 1,020 has a decimal mark or a thousands mark.
    """
    column = Column.of(cells)
    values = column.values
    if separator:
        _check_thousands(values, separator, all_cells, where)
    if separator == ";":
        values = list(map(_with_decimal_point, values))
    return with_values(column, list(map(value_of, values)))


def _with_decimal_point(value: str) -> str:
    return value.replace(",", ".") if "," in value and _DECIMAL_COMMA.fullmatch(value) else value


def _check_thousands(values: list[str], separator: str, all_cells: Iterable[str], where: str) -> None:
    unclear = list(filter(_MAY_BE_THOUSANDS.fullmatch, values))
    if not unclear:
        return
    marks = _decimal_marks(values) or _decimal_marks(all_cells)
    if separator == "," and not marks and not _has_larger_whole_number(values, unclear):
        marks = {"."}
    for value in unclear:
        mark = value[-4]
        if marks != {mark}:
            raise DoubtfulCell(
                f"{where} holds {value!r}, whose {mark!r} may be a thousands mark or a decimal mark; "
                "write each without a thousands mark, and give decimals a fourth digit, as in 1.0200"
            )


def _has_larger_whole_number(values: list[str], unclear: list[str]) -> bool:
    """Whether a column has a value like 980 beside 1.020, which suggests a thousands mark."""
    largest = max(float(value.replace(",", ".")) for value in unclear)
    return any(len(value) == 3 and value.isdecimal() and int(value) > largest for value in values)


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell clearly uses for decimals."""
    marks = set()
    for cell in cells:
        if (_DECIMAL_COMMA.fullmatch(cell) or _DECIMAL_POINT.fullmatch(cell)) and not _MAY_BE_THOUSANDS.fullmatch(cell):
            marks.add("," if "," in cell else ".")
    return marks


def plain_name(name: str) -> str:
    """A heading in lower case and without punctuation, so that `Patient ID` equals `patient_id`."""
    return re.sub(r"[\W_]", "", name.lower())
