"""Interprets the text of a cell as a missing value, a number or a name. The columns of every format use this."""

import re
from collections.abc import Iterable

import numpy as np

from dinotrain.data.metadata.columns import UNLABELLED, Column, with_values
from dinotrain.errors import UserError

_MISSING = frozenset(("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null"))
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_NUMPY_FLOAT = re.compile(r"-?\d\.\d{6,}e\+0\d")
_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf)", re.IGNORECASE)
# For example 1,020.5 or 1 020 or 12 kg or 5% or <0.1
_FORMATTED_NUMBER = re.compile(
    r"[<>≤≥~$€£(]?\s?[-+−]?\d[\d.,'\u2019\s]*(?:[eE][-+]\d+)?(?:[%°$€£)]|\s[^\W\d]{1,5}[\w/²³]*)?"
)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#{3,}|Err:\d+")
_ROUNDED_ID = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d\d")


class DoubtfulCell(UserError):
    """A cell's value is ambiguous. This stops only the commands that use its column."""


def value_of(cell: str) -> str:
    """The normalised cell, or "" if it is missing. `1` and `1.0` are the same value, while `007` and `7` are not."""
    cell = cell.strip()
    if cell in _MISSING:
        return ""
    if "." not in cell:
        return cell
    if whole := _WHOLE_NUMBER.fullmatch(cell):
        return whole[1]
    if _NUMPY_FLOAT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return cell


def column_of(cells: Iterable[str]) -> Column:
    """A column of the normalised cells."""
    column = Column.of(cells)
    return with_values(column, list(map(value_of, column.values)))


def number_in(value: str) -> float | None:
    """The value as a number, or None. `true` and `yes` are 1, and `false` and `no` are 0."""
    return float(value) if _NUMBER.fullmatch(value) else _BOOLEANS.get(value.lower())


def numbers_of(column: Column, name: str) -> np.ndarray | None:
    """Each image's number, or NaN if it has none. Returns None for a column of names.

    A column that is mostly numbers is refused if any of its cells is not a plain number.
    """
    numbers = list(map(number_in, column.values))
    if None in numbers:
        counts = np.bincount(column.codes[column.codes != UNLABELLED], minlength=len(numbers)).tolist()
        if not _is_mostly_numeric(column.values, numbers, counts):
            return None
        for value, number, count in zip(column.values, numbers, counts, strict=True):
            if number is None and count:  # a row without an image does not count
                raise _not_a_number(name, value)
    return np.array([*numbers, np.nan], dtype=float)[column.codes]


def _is_mostly_numeric(values: list[str], numbers: list[float | None], counts: list[int]) -> bool:
    numeric_cells = 0
    named_cells = 0
    for value, number, count in zip(values, numbers, counts, strict=True):
        if number is not None or _FORMATTED_NUMBER.fullmatch(value):
            numeric_cells += count
        elif not _is_placeholder(value):
            named_cells += count
    return numeric_cells > 0 and numeric_cells >= named_cells


def required_numbers(column: Column, name: str) -> np.ndarray:
    """Like `numbers_of`, but refuses a column of names."""
    numbers = numbers_of(column, name)
    if numbers is None:
        raise _not_a_number(name, next(value for value in column.values if number_in(value) is None))
    return numbers


def _not_a_number(name: str, value: str) -> UserError:
    return UserError(
        f"the column {name!r} must hold numbers, and holds {value!r}; write each without a thousands mark, a decimal "
        "comma or a unit, and leave the cell empty where there is none"
    )


def _is_placeholder(value: str) -> bool:
    """Whether the value is something like `?`, `-` or `#DIV/0!`."""
    return _SPREADSHEET_ERROR.fullmatch(value) is not None or not any(map(str.isalnum, value))


def check_classes(classes: list[str], where: str) -> None:
    """Refuses a placeholder among the labels. `+` and `-` may be classes, but not a lone `?`, or `-` among numbers."""
    placeholders = [name for name in classes if _is_placeholder(name) or name == "None"]
    others = set(classes) - set(placeholders)
    are_numbers = bool(others) and all(number_in(name) is not None for name in others)
    for name in placeholders:
        means_missing = len(placeholders) == 1 and (are_numbers or name == "?")
        if means_missing or _SPREADSHEET_ERROR.fullmatch(name):
            raise DoubtfulCell(f"{where} holds the label {name!r}, which is no class; leave such cells empty")


def check_ids(ids: Iterable[str], where: str) -> None:
    """Refuses ids like `1.23E+15`."""
    for value in ids:
        if "+" in value and _ROUNDED_ID.fullmatch(value):
            raise DoubtfulCell(
                f"{where} holds {value!r}: a spreadsheet has turned its ids into scientific notation and dropped "
                "digits. Save that column as text"
            )
