"""What the arrays of HDF5 and Zarr and the columns of Parquet and Arrow have in common."""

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
    return with_values(column, without_minus_one(column.values)) if are_classes else column


def without_minus_one(classes: Sequence[str]) -> list[str]:
    """An integer cannot be blank, so -1 stands for no label; but not on a scale from -2, or where 1 is its opposite."""
    names = set(classes) - {""}
    if names == {"-1", "1"} or any(name.startswith("-") for name in names - {"-1"}):
        return list(classes)
    return ["" if name == "-1" else name for name in classes]
