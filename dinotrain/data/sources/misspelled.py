"""Ids in a table that would name images, but for their leading zeros, capitals or suffix."""

import re
from collections.abc import Iterable, Set

import numpy as np

from dinotrain.data.sources.image_names import Naming
from dinotrain.errors import UserError

_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_SUFFIX = re.compile(r"\.[a-z]\w*(?:\.gz)?$")


def refuse_misspelled(
    ids: Set[str], namings: Iterable[Naming], images: np.ndarray | slice, least: int, where: str
) -> None:
    """If `least` of these `ids`, which have no image, nearly name some of these `images`, which have no row."""
    if not ids:
        return
    by_loose_form = {_loosely(cell): cell for cell in ids}
    near: dict[str, str] = {}
    exact = set()
    for naming in namings:
        items = np.unique(naming.codes[images]).tolist()
        for name in (names[item] for names in naming.spellings for item in items):
            if name in ids:
                exact.add(name)
            elif name and (cell := by_loose_form.get(_loosely(name))):
                near.setdefault(cell, name)
    misspelled = near.keys() - exact
    if len(misspelled) >= least:
        cell = min(misspelled)
        raise UserError(f"{where} holds {cell!r} where the data has {near[cell]!r}: {_cause(cell, near[cell])}")


def _loosely(name: str) -> str:
    return _LEADING_ZEROS.sub("", _SUFFIX.sub("", name.lower()))


def _cause(cell: str, name: str) -> str:
    if _SUFFIX.sub("", cell.lower()) != _SUFFIX.sub("", name.lower()):
        return "leading zeros were lost, as a spreadsheet does to ids. Save that column as text, with its zeros"
    return "they differ in their capitals or their suffix. Write the names as the files have them"
