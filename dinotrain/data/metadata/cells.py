"""What the text in a cell means: a missing value, a number or a name. Every format's columns go through this."""

import re
from collections.abc import Iterable

import numpy as np

from dinotrain.data.sources.base import UNLABELLED, Column, number_classes
from dinotrain.errors import UserError

_MISSING = frozenset(("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null"))
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_AS_NUMPY_WRITES = re.compile(r"-?\d\.\d{6,}e\+0\d")
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf)", re.IGNORECASE)
# Such as 1,020.5 or 1 020 or 12 kg or 5% or <0.1
_FORMATTED_NUMBER = re.compile(
    r"[<>≤≥~$€£(]?\s?[-+−]?\d[\d.,'\u2019\s]*(?:[eE][-+]\d+)?(?:[%°$€£)]|\s[^\W\d]{1,5}[\w/²³]*)?"
)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#{3,}|Err:\d+")
_ROUNDED_ID = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d\d")


class DoubtfulCell(UserError):
    """A cell whose value cannot be told. It stops only what uses its column."""


def value_of(cell: str) -> str:
    """Empty for a missing value. `1` and `1.0` are the same value, while `007` and `7` are not."""
    cell = cell.strip()
    if cell in _MISSING:
        return ""
    if "." not in cell:
        return cell
    if whole := _WHOLE_NUMBER.fullmatch(cell):
        return whole[1]
    if _AS_NUMPY_WRITES.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return cell


def column_of(cells: Iterable[str]) -> Column:
    own = Column.of(cells)
    return with_values(own, list(map(value_of, own.values)))


def with_values(column: Column, values: list[str]) -> Column:
    """Each value is replaced by the one at its place. Equal ones join, and an empty one is missing."""
    if values == column.values:
        return column
    distinct, places = number_classes(values)
    return Column(distinct, np.append(places, np.int32(UNLABELLED))[column.codes])


def number_in(value: str) -> float | None:
    return float(value) if _NUMBER.fullmatch(value) else _TRUTHS.get(value.lower())


def numbers_of(column: Column, name: str) -> np.ndarray | None:
    """NaN where there is none. None for a column of names. One that is meant as numbers and is not is refused."""
    numbers = list(map(number_in, column.values))
    if None not in numbers:
        return np.array([*numbers, np.nan])[column.codes]
    counts = np.bincount(column.codes[column.codes != UNLABELLED], minlength=len(numbers)).tolist()
    odd = []
    numeric_cells = named_cells = 0
    for value, number, count in zip(column.values, numbers, counts, strict=True):
        if number is None and count:  # a row without an image does not count
            odd.append(value)
        if number is not None or _FORMATTED_NUMBER.fullmatch(value):
            numeric_cells += count
        elif not _is_no_name(value):
            named_cells += count
    if not numeric_cells or numeric_cells < named_cells:
        return None
    if odd:
        raise _not_a_number(name, odd[0])
    return np.array([*numbers, np.nan], dtype=float)[column.codes]


def required_numbers(column: Column, name: str) -> np.ndarray:
    numbers = numbers_of(column, name)
    if numbers is None:
        raise _not_a_number(name, next(value for value in column.values if number_in(value) is None))
    return numbers


def _not_a_number(name: str, value: str) -> UserError:
    return UserError(
        f"the column {name!r} must hold numbers, and holds {value!r}; write each without a thousands mark, a decimal "
        "comma or a unit, and leave the cell empty where there is none"
    )


def _is_no_name(value: str) -> bool:
    """Such as `?`, `-` or `#DIV/0!`."""
    return _SPREADSHEET_ERROR.fullmatch(value) is not None or not any(map(str.isalnum, value))


def check_classes(classes: list[str], where: str) -> None:
    """`+` and `-` may be classes, but a lone `?` is none, and neither is a `-` among numbers."""
    odd = [name for name in classes if _is_no_name(name) or name == "None"]
    are_numbers = len(odd) < len(classes) and all(number_in(name) is not None for name in set(classes) - set(odd))
    for name in odd:
        if _SPREADSHEET_ERROR.fullmatch(name) or (len(odd) == 1 and (are_numbers or name == "?")):
            raise DoubtfulCell(f"{where} holds the label {name!r}, which is no class; leave such cells empty")


def check_ids(ids: Iterable[str], where: str) -> None:
    for value in ids:
        if "+" in value and _ROUNDED_ID.fullmatch(value):
            raise DoubtfulCell(
                f"{where} holds {value!r}: a spreadsheet has turned its ids into scientific notation and dropped "
                "digits. Save that column as text"
            )
