"""Turns the values stored in HDF5, Zarr, Parquet and Arrow files into columns of text."""

from collections.abc import Iterable, Sequence
from typing import Any

from dinotrain.data.metadata.cells import column_of
from dinotrain.data.metadata.columns import Column, with_values


def text_of(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell)


def stored_column(cells: Iterable[str], are_classes: bool) -> Column:
    column = column_of(cells)
    if are_classes:
        return with_values(column, without_minus_one(column.values))
    return column


def without_minus_one(classes: Sequence[str]) -> list[str]:
    """Blank out the class -1, which marks "no label" in a column of integers.

    -1 stays a class if the only other class is 1, or if there are other negative classes.
    """
    names = set(classes) - {""}
    if names == {"-1", "1"} or any(name.startswith("-") for name in names - {"-1"}):
        return list(classes)
    return ["" if name == "-1" else name for name in classes]
