"""Which row of a table belongs to each image. Unless the user names the column, these rules choose it:

1. Plain numbers count only in a column of ids that fits nearly all images, or nearly all of its own rows.
2. Of the columns that give many rows to images, the most telling kind is taken.
3. No column that is as telling may give an image another row.

Whoever chose it, each name must mean one row and one file, and must be spelled as in the data.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dinotrain.data.sources.base import UNLABELLED, Source
from dinotrain.data.metadata.cells import check_ids, value_of
from dinotrain.data.metadata.csv_files import plain_name
from dinotrain.data.metadata.image_names import ImageNames, Kind, Naming
from dinotrain.data.sources.misspelled import refuse_misspelled
from dinotrain.data.metadata.patients import patient_columns
from dinotrain.errors import UserError

_ID_COLUMN = re.compile(
    r".*(?:ids?|name|file|path|key|stem)|(?:image|img|slide|scan|scene|study|series|exam|volume|tile|photo|sample|"
    r"frame|folder|accession)s?(?:no|nr|num|number)?"
)
_NEARLY_ALL = 0.9

Cells = Mapping[str, Sequence[str]]


class DoubtfulJoin(UserError):
    def __init__(self, message: str, columns: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = columns  # each could be meant


class Join(NamedTuple):
    column: str
    naming: Naming
    kind: Kind
    rows: np.ndarray  # of each image
    images: int  # that have a row
    rows_used: int
    problem: str | None


def join(cells: Cells, source: Source, key: str | None, given: str) -> Join | None:
    """None if no column names any image."""
    names = ImageNames(source)
    ids = {column: _as_ids(own) for column, own in cells.items() if key in (None, column)}
    found = []
    for column, own in ids.items():
        found += [_match(column, own, naming, cells) for naming in names.by_path(own, names.kinds_among(own))]
    shared = {}
    if not any(one.kind is Kind.FILE and one.images for one in found):  # a source's columns are slow to read
        shared = {column: list(names.by_column(column)) for column in ids}
        found += [_match(column, ids[column], naming, cells) for column in ids for naming in shared[column]]
    found = [one for one in found if one.images]

    for one in found:
        if re.search(r"[\d.]", one.column) and "#" not in one.column and names.kinds_among([one.column]):
            raise UserError(f"{given} has no header: its first line names {one.column!r}; add one")
    trusted = [one for one in found if key or one.kind is not Kind.NUMBER or _holds_ids(one, ids)]
    chosen = _best(trusted)
    for column, own in ids.items():
        if key or _may_be_the_key(column, own, chosen):
            _check_spelling(column, own, shared.get(column) or names.by_path(own), chosen, given)
    if chosen and chosen.problem:
        raise UserError(f"the column {chosen.column!r} of {given} {chosen.problem}")
    if not key:
        _refuse_doubt(chosen, found, given)
    return chosen


def _match(column: str, ids: list[str], naming: Naming, cells: Cells) -> Join:
    row_of = dict(zip(ids, itertools.count()))
    row_of.pop("", None)
    by_spelling = np.stack([_rows_of(names, row_of) for names in naming.spellings])
    of_items = by_spelling[(by_spelling != UNLABELLED).argmax(0), np.arange(by_spelling.shape[1])]
    rows = of_items[naming.codes]
    used = rows[rows != UNLABELLED]
    problem = None
    if len(used):
        problem = _differing_rows(ids, row_of, cells) or _several_files(ids, naming.paths, of_items)
    if naming.kind is Kind.FOLDER and len({name.count("/") for name in row_of}) == 1:
        for item in np.flatnonzero(((by_spelling != of_items) & (by_spelling != UNLABELLED)).any(0))[:1]:
            problem = problem or f"names {ids[of_items[item]]!r} and a folder within it; give each row its whole path"
    kind = Kind.NUMBER if naming.kind is not Kind.COLUMN and len(used) and _are_numbers(ids) else naming.kind
    return Join(column, naming, kind, rows, len(used), int(np.count_nonzero(np.bincount(used))), problem)


def _rows_of(names: Sequence[str], row_of: dict[str, int]) -> np.ndarray:
    return np.fromiter(map(row_of.get, names, itertools.repeat(UNLABELLED)), np.int64)


def _differing_rows(ids: list[str], row_of: dict[str, int], cells: Cells) -> str | None:
    if len(row_of) + ids.count("") == len(ids):
        return None
    for row, name in enumerate(ids):
        last = row_of.get(name, row)
        if last != row and any(own[last] != own[row] for own in cells.values()):
            return f"has differing rows for {name!r}; keep one"
    return None


def _several_files(ids: list[str], paths: Sequence[str], of_files: np.ndarray) -> str | None:
    """`1.png` cannot mean both `a/1.png` and `b/1.png`."""
    matched = np.flatnonzero(of_files[: len(paths)] != UNLABELLED)
    is_shared = np.bincount(of_files[matched])[of_files[matched]] > 1
    firsts: dict[int, str] = {}
    for file in matched[is_shared].tolist():
        row = int(of_files[file])
        first = firsts.setdefault(row, paths[file])
        if first.rpartition("/")[0] != paths[file].rpartition("/")[0]:
            return f"holds {ids[row]!r}, which fits both {first} and {paths[file]}; name each file with its folder"
    return None


def _holds_ids(found: Join, ids: Cells) -> bool:
    """Where no column is called like an id, all rows and images must pair up."""
    own = ids[found.column]
    if not any(map(_is_id_column, ids)):
        return found.images == len(found.rows) and found.rows_used == len(own)
    fits_images = found.images >= _NEARLY_ALL * len(found.rows)
    fits_rows = found.rows_used >= _NEARLY_ALL * len(set(filter(str.isdigit, own)))
    return _is_id_column(found.column) and (fits_images or fits_rows)


def _best(found: list[Join]) -> Join | None:
    most = max((one.rows_used for one in found), default=0)
    rivals = [one for one in found if 2 * one.rows_used >= most]
    return min(rivals, key=lambda one: (one.kind, -one.rows_used, bool(one.problem), -one.images), default=None)


def _refuse_doubt(chosen: Join | None, found: list[Join], given: str) -> None:
    remedy = "give the column that does as data.table_key="
    if chosen is None:
        if doubtful := _best(found):
            raise DoubtfulJoin(
                f"no column of {given} clearly names the images: the numbers in {doubtful.column!r} fit "
                f"{doubtful.images:,} of {len(doubtful.rows):,}, which may be chance; {remedy}",
                [doubtful.column],
            )
        return
    for other in found:
        is_as_telling = other.kind < chosen.kind or (other.kind is chosen.kind and 2 * other.images >= chosen.images)
        disagrees = ((other.rows != chosen.rows) & (other.rows != UNLABELLED)).any()
        if other.column != chosen.column and not other.problem and is_as_telling and disagrees:
            first, second = sorted((chosen.column, other.column))
            message = f"both {first!r} and {second!r} of {given} could name the images; {remedy}"
            raise DoubtfulJoin(message, [first, second])


def _may_be_the_key(column: str, ids: list[str], chosen: Join | None) -> bool:
    if chosen and (chosen.kind is Kind.FILE or chosen.column == column):
        return chosen.column == column
    distinct = len(set(ids))
    if chosen and distinct < chosen.rows_used:
        return False
    return _is_id_column(column) or not _are_numbers(ids) or (chosen is None and distinct == len(ids))


def _check_spelling(column: str, ids: list[str], namings: Iterable[Naming], chosen: Join | None, given: str) -> None:
    """A column that was not chosen is the true key only if it would name as many rows as the chosen one."""
    where = f"the column {column!r} of {given}"
    if chosen is None or chosen.column != column:
        if _is_id_column(column):
            check_ids(ids, where)
        refuse_misspelled(set(ids) - {""}, namings, slice(None), chosen.rows_used if chosen else 1, where)
    elif chosen.images < len(chosen.rows):
        lacks_row = chosen.rows == UNLABELLED
        spare = set(ids) - {ids[row] for row in chosen.rows[~lacks_row].tolist()} - {""}
        check_ids(spare, where)
        refuse_misspelled(spare, [chosen.naming], lacks_row, 1, where)


def _as_ids(cells: Sequence[str]) -> list[str]:
    text = "\n".join(cells) + "\n"
    ids = list(cells)
    if "\\" in text or "./" in text or "/\n" in text:
        ids = [cell.replace("\\", "/").removeprefix("./").removesuffix("/") for cell in ids]
    if ".0\n" in text:  # pandas writes whole numbers so if one is missing
        ids = list(map(value_of, ids))
    return ids


def _are_numbers(ids: list[str]) -> bool:
    """Most of them, since a table may have a row of units or of totals."""
    return 2 * sum(map(str.isdigit, ids)) >= len(ids) - ids.count("")


def _is_id_column(name: str) -> bool:
    return _ID_COLUMN.fullmatch(plain_name(name)) is not None or bool(patient_columns([name]))
