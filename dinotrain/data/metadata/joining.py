"""Finds the row of a table that belongs to each image. Unless the user names the key column, these rules choose it:

1. Plain numbers count only in a column of ids that fits nearly all images, or nearly all of its own rows.
2. Of the columns that match many rows, the one with the most reliable `MatchKind` is taken.
3. No column that is as reliable may give an image another row.

Whoever chose the column, each of its ids must mean one row and one file, and must be spelled as in the data.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from dinotrain.data.metadata.cells import check_ids, value_of
from dinotrain.data.metadata.columns import UNLABELLED
from dinotrain.data.metadata.csv_files import plain_name
from dinotrain.data.metadata.image_names import ImageNames, MatchKind, Naming
from dinotrain.data.metadata.patients import patient_columns
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError

_ID_HEADING = re.compile(
    r".*(?:ids?|name|file|path|key|stem)|(?:image|img|slide|scan|scene|study|series|exam|volume|tile|photo|sample|"
    r"frame|folder|accession)s?(?:no|nr|num|number)?"
)
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_SUFFIX = re.compile(r"\.[a-z]\w*(?:\.gz)?$")
_NEARLY_ALL = 0.9

Cells = Mapping[str, Sequence[str]]  # by column


class DoubtfulJoin(UserError):
    """The key column is unclear. Any of `columns` could be meant."""

    def __init__(self, message: str, columns: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = columns


class Join(NamedTuple):
    """The result of matching one column with one way to name the images."""

    column: str
    naming: Naming
    kind: MatchKind
    rows: np.ndarray  # each image's row, or UNLABELLED
    images_matched: int
    rows_matched: int
    problem: str | None  # why it cannot be used, as a clause for a message


def join(cells: Cells, source: Source, key: str | None, given: str) -> Join | None:
    """Matches the table's column `key`, or else its best column, with the images. None if no column names any."""
    names = ImageNames(source)
    ids_by_column = {column: _normalise_ids(values) for column, values in cells.items() if key in (None, column)}
    candidates, column_namings = _find_candidates(cells, ids_by_column, names)
    _refuse_missing_header(candidates, names, given)
    if key:
        chosen = _best(candidates)
    else:
        chosen = _best([candidate for candidate in candidates if _is_trusted(candidate, ids_by_column)])

    for column, ids in ids_by_column.items():
        if key or _may_be_the_key(column, ids, chosen):
            _check_spelling(column, ids, column_namings.get(column) or names.by_path(ids), chosen, given)
    if chosen and chosen.problem:
        raise UserError(f"the column {chosen.column!r} of {given} {chosen.problem}")
    if not key:
        _refuse_ambiguity(chosen, candidates, given)
    return chosen


def _find_candidates(
    cells: Cells, ids_by_column: dict[str, list[str]], names: ImageNames
) -> tuple[list[Join], dict[str, list[Naming]]]:
    """Every join that gives some image a row. Also returns the source's columns that had to be read for this."""
    joins = []
    for column, ids in ids_by_column.items():
        for naming in names.by_path(ids, names.kinds_among(ids)):
            joins.append(_match(column, ids, naming, cells))
    column_namings = {}
    matches_files = any(join.kind is MatchKind.FILE and join.images_matched for join in joins)
    if not matches_files:  # a source's columns are slow to read, so they are tried last
        for column, ids in ids_by_column.items():
            column_namings[column] = names.by_column(column)
            joins += [_match(column, ids, naming, cells) for naming in column_namings[column]]
    return [join for join in joins if join.images_matched], column_namings


def _match(column: str, ids: list[str], naming: Naming, cells: Cells) -> Join:
    row_of_id = dict(zip(ids, itertools.count()))
    row_of_id.pop("", None)
    rows_by_spelling = np.stack([_look_up(names, row_of_id) for names in naming.spellings])  # [spellings, items]
    first_match = (rows_by_spelling != UNLABELLED).argmax(0)
    item_rows = rows_by_spelling[first_match, np.arange(len(first_match))]
    rows = item_rows[naming.codes]
    matched = rows[rows != UNLABELLED]

    problem = None
    kind = naming.kind
    if len(matched):
        problem = _conflicting_rows(ids, row_of_id, cells) or _id_of_several_files(ids, naming.paths, item_rows)
        if kind is not MatchKind.COLUMN and _are_numbers(ids):
            kind = MatchKind.NUMBER
    if not problem and naming.kind is MatchKind.FOLDER:
        problem = _nested_folders(ids, rows_by_spelling, item_rows)
    rows_matched = int(np.count_nonzero(np.bincount(matched)))
    return Join(column, naming, kind, rows, len(matched), rows_matched, problem)


def _look_up(names: Sequence[str], row_of_id: dict[str, int]) -> np.ndarray:
    return np.fromiter(map(row_of_id.get, names, itertools.repeat(UNLABELLED)), np.int64)


def _conflicting_rows(ids: list[str], row_of_id: dict[str, int], cells: Cells) -> str | None:
    """An id may come again only in an identical row."""
    if len(row_of_id) + ids.count("") == len(ids):
        return None
    for row, name in enumerate(ids):
        last_row = row_of_id.get(name, row)
        if last_row != row and any(column[last_row] != column[row] for column in cells.values()):
            return f"has differing rows for {name!r}; keep one"
    return None


def _id_of_several_files(ids: list[str], paths: Sequence[str], file_rows: np.ndarray) -> str | None:
    """`1.png` cannot mean both `a/1.png` and `b/1.png`."""
    matched = np.flatnonzero(file_rows[: len(paths)] != UNLABELLED)
    shares_row = np.bincount(file_rows[matched])[file_rows[matched]] > 1
    first_paths: dict[int, str] = {}  # by row
    for file in matched[shares_row].tolist():
        row = int(file_rows[file])
        first = first_paths.setdefault(row, paths[file])
        if first.rpartition("/")[0] != paths[file].rpartition("/")[0]:
            return f"holds {ids[row]!r}, which fits both {first} and {paths[file]}; name each file with its folder"
    return None


def _nested_folders(ids: list[str], rows_by_spelling: np.ndarray, folder_rows: np.ndarray) -> str | None:
    """Ids of one depth cannot name both a folder and a folder within it."""
    depths = {name.count("/") for name in ids if name}
    has_two_rows = ((rows_by_spelling != folder_rows) & (rows_by_spelling != UNLABELLED)).any(0)
    if len(depths) != 1 or not has_two_rows.any():
        return None
    name = ids[folder_rows[has_two_rows.argmax()]]
    return f"names {name!r} and a folder within it; give each row its whole path"


def _refuse_missing_header(candidates: list[Join], names: ImageNames, given: str) -> None:
    for candidate in candidates:
        heading = candidate.column
        if re.search(r"[\d.]", heading) and "#" not in heading and names.kinds_among([heading]):
            raise UserError(f"{given} has no header: its first line names {heading!r}; add one")


def _is_trusted(candidate: Join, ids_by_column: Cells) -> bool:
    """Rule 1. If no column is called like an id, numbers count only if all rows and images pair up."""
    if candidate.kind is not MatchKind.NUMBER:
        return True
    ids = ids_by_column[candidate.column]
    if not any(map(_is_id_heading, ids_by_column)):
        return candidate.images_matched == len(candidate.rows) and candidate.rows_matched == len(ids)
    fits_images = candidate.images_matched >= _NEARLY_ALL * len(candidate.rows)
    fits_rows = candidate.rows_matched >= _NEARLY_ALL * len(set(filter(str.isdigit, ids)))
    return _is_id_heading(candidate.column) and (fits_images or fits_rows)


def _best(candidates: list[Join]) -> Join | None:
    """Rule 2."""

    def rank(candidate: Join) -> tuple[MatchKind, int, bool, int]:
        return candidate.kind, -candidate.rows_matched, bool(candidate.problem), -candidate.images_matched

    most_rows = max((candidate.rows_matched for candidate in candidates), default=0)
    rivals = [candidate for candidate in candidates if 2 * candidate.rows_matched >= most_rows]
    return min(rivals, key=rank, default=None)


def _refuse_ambiguity(chosen: Join | None, candidates: list[Join], given: str) -> None:
    """Refuses a table whose only matches failed rule 1, and applies rule 3."""
    remedy = "give the column that does as data.table_key="
    if chosen is None:
        if doubtful := _best(candidates):
            raise DoubtfulJoin(
                f"no column of {given} clearly names the images: the numbers in {doubtful.column!r} fit "
                f"{doubtful.images_matched:,} of {len(doubtful.rows):,}, which may be chance; {remedy}",
                [doubtful.column],
            )
        return
    for other in candidates:
        if other.column == chosen.column or other.problem:
            continue
        is_comparable = other.kind is chosen.kind and 2 * other.images_matched >= chosen.images_matched
        is_as_reliable = other.kind < chosen.kind or is_comparable
        disagrees = ((other.rows != chosen.rows) & (other.rows != UNLABELLED)).any()
        if is_as_reliable and disagrees:
            first, second = sorted((chosen.column, other.column))
            message = f"both {first!r} and {second!r} of {given} could name the images; {remedy}"
            raise DoubtfulJoin(message, [first, second])


def _may_be_the_key(column: str, ids: list[str], chosen: Join | None) -> bool:
    """Whether the user may have meant this column, even if misspelled ids keep it from matching."""
    if chosen and chosen.column == column:
        return True
    if chosen and chosen.kind is MatchKind.FILE:
        return False
    distinct = len(set(ids))
    if chosen and distinct < chosen.rows_matched:
        return False
    return _is_id_heading(column) or not _are_numbers(ids) or (chosen is None and distinct == len(ids))


def _check_spelling(column: str, ids: list[str], namings: Iterable[Naming], chosen: Join | None, given: str) -> None:
    where = f"the column {column!r} of {given}"
    if chosen is None or chosen.column != column:
        if _is_id_heading(column):
            check_ids(ids, where)
        # Another column is the true key only if, spelled rightly, it would match as many rows as the chosen one.
        min_misspelled = chosen.rows_matched if chosen else 1
        _refuse_misspelled(set(ids) - {""}, namings, slice(None), min_misspelled, where)
    elif chosen.images_matched < len(chosen.rows):
        lacks_row = chosen.rows == UNLABELLED
        matched_ids = {ids[row] for row in chosen.rows[~lacks_row].tolist()}
        unmatched_ids = set(ids) - matched_ids - {""}
        check_ids(unmatched_ids, where)
        _refuse_misspelled(unmatched_ids, [chosen.naming], lacks_row, 1, where)


def _refuse_misspelled(
    ids: Set[str], namings: Iterable[Naming], images: np.ndarray | slice, min_misspelled: int, where: str
) -> None:
    """Refuses `ids` that would name some of `images`, but for their leading zeros, capitals or suffix."""
    if not ids:
        return
    id_of_loose_form = {_loose_form(cell): cell for cell in ids}
    intended_names: dict[str, str] = {}  # by id
    exact = set()
    for naming in namings:
        for name in naming.names_of(images):
            if name in ids:
                exact.add(name)
            elif name and (cell := id_of_loose_form.get(_loose_form(name))):
                intended_names.setdefault(cell, name)
    misspelled = intended_names.keys() - exact
    if len(misspelled) >= min_misspelled:
        cell = min(misspelled)
        name = intended_names[cell]
        raise UserError(f"{where} holds {cell!r} where the data has {name!r}: {_explain_misspelling(cell, name)}")


def _loose_form(name: str) -> str:
    return _LEADING_ZEROS.sub("", _SUFFIX.sub("", name.lower()))


def _explain_misspelling(cell: str, name: str) -> str:
    if _SUFFIX.sub("", cell.lower()) != _SUFFIX.sub("", name.lower()):
        return "leading zeros were lost, as a spreadsheet does to ids. Save that column as text, with its zeros"
    return "they differ in their capitals or their suffix. Write the names as the files have them"


def _normalise_ids(cells: Sequence[str]) -> list[str]:
    text = "\n".join(cells) + "\n"  # one search of all cells shows whether any needs work
    ids = list(cells)
    if "\\" in text or "./" in text or "/\n" in text:
        ids = [cell.replace("\\", "/").removeprefix("./").removesuffix("/") for cell in ids]
    if ".0\n" in text:  # pandas writes whole numbers like this if one is missing
        ids = list(map(value_of, ids))
    return ids


def _are_numbers(ids: list[str]) -> bool:
    """Half of the ids are enough, since a table may have a row of units or of totals."""
    return 2 * sum(map(str.isdigit, ids)) >= len(ids) - ids.count("")


def _is_id_heading(name: str) -> bool:
    return _ID_HEADING.fullmatch(plain_name(name)) is not None or bool(patient_columns([name]))
