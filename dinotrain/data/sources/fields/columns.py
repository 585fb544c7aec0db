"""What the arrays of HDF5 and Zarr and the columns of Parquet and Arrow have in common."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from dinotrain.data.sources.base import Column
from dinotrain.data.sources.cells import column_of, with_values

_MASK_WORDS = re.compile(r"(mask|label|lbl|seg|segmentation|annotation|target|thumbnail)s?|gt|truth|segmap")
_IMAGE_WORDS = {"image", "images", "img", "imgs", "raw"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def names_a_mask(name: str) -> bool:
    """Such as `mask`, `seg_map`, `train/labels` or `labels/nuclei`, but not `label_0/x` or `target_image`."""
    *groups, last = name.split("/")
    words = [word.lower() for word in _WORD.findall(last)]
    if _IMAGE_WORDS.intersection(words):
        return "mask" in words or "masks" in words
    return any(map(_MASK_WORDS.fullmatch, words)) or any(_MASK_WORDS.fullmatch(group.lower()) for group in groups)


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
