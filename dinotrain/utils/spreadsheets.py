"""Writes CSV files in which users' text stays text, because a spreadsheet runs a cell like `=cmd` as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dinotrain.utils.files import replacing

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def key_cell(key: str) -> str:
    """Puts `./` before an image's key that looks like a formula. That leaves it the same path."""
    return f"./{key}" if _FORMULA.match(key) else key


def name_cell(name: str) -> str:
    """Puts an apostrophe before a name that looks like a formula."""
    is_formula = _FORMULA.match(name) and not _NEGATIVE_NUMBER.fullmatch(name)
    return f"'{name}" if is_formula else name


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes UTF-8 atomically, row by row. Text in `rows` must have been through `key_cell` or `name_cell`."""
    with replacing(path) as file:
        # The name of a file need not be valid text.
        text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(name_cell, header))
        writer.writerows(rows)
        text.detach()
