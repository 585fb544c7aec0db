"""Which row of a table belongs to each image.

A cell names an image by its key, by the end of its file's path with or without the suffix, by one of its folders, or
by its value in a column that the source has too.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dinotrain.data.sources.base import LABEL_COLUMNS, UNLABELLED, Column, Source
from dinotrain.data.sources.cells import check_ids, value_of
from dinotrain.data.sources.delimited import plain_name
from dinotrain.data.sources.patients import patient_columns
from dinotrain.errors import UserError

_ID_COLUMN = re.compile(
    r".*(?:ids?|name|file|path|key|stem)|(?:image|img|slide|scan|scene|study|series|exam|volume|tile|photo|sample|"
    r"frame|folder|accession)s?(?:no|nr|num|number)?"
)
_GIVE_KEY = "give the column that does as data.table_key="
_NEARLY_ALL = 0.9
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_SUFFIX = re.compile(r"\.[a-z]\w*(?:\.gz)?$")


class _Way(IntEnum):
    """From the most telling. Plain numbers match the names of files by chance too easily to come earlier."""

    FILE = 0
    SHARED_COLUMN = 1
    FOLDER = 2
    NUMBER = 3


class Join(NamedTuple):
    column: str
    rows: np.ndarray  # of each image
    names_files: bool
    way: _Way
    problem: str | None = None

    @property
    def images(self) -> int:
        return int(np.count_nonzero(self.rows != UNLABELLED))

    @property
    def rows_used(self) -> int:
        return int(np.count_nonzero(np.bincount(self.rows[self.rows != UNLABELLED])))


def join(cells: Mapping[str, Sequence[str]], source: Source, key: str | None, given: str) -> Join | None:
    """By the column `key`, or else by the one that names the images without doubt. None if no column names any."""
    return _Joiner(cells, source, given).join(key)


class _Joiner:
    def __init__(self, cells: Mapping[str, Sequence[str]], source: Source, given: str) -> None:
        self.cells, self.source, self.given = cells, source, given
        self.files = source.column("file")
        paths = [path.rpartition("/") for path in self.files.values]
        self.file_folders = [folder for folder, _, _ in paths]
        self.file_names = [name for _, _, name in paths]
        self.stems = [name.rpartition(".")[0] or name for name in self.file_names]
        self.folders = set(self.file_folders)
        self._shared: dict[str, Column | None] = {}

    def join(self, key: str | None) -> Join | None:
        keys = {name: _as_keys(cells) for name, cells in self.cells.items() if key in (None, name)}
        numbered = {name for name, own in keys.items() if _are_numbers(own)}
        found = [one for name in keys if name not in numbered for one in self._by_path(name, keys[name], False)]
        if not any(one.way is _Way.FILE and one.images for one in found):
            found += [one for name in keys for one in self._by_shared_column(name, keys[name])]
            found += [one for name in keys if name in numbered for one in self._by_path(name, keys[name], True)]
        found = [one for one in found if one.images]
        self._refuse_missing_header(found)
        chosen = self._choose(found, key)

        suspects = [name for name in keys if key or name not in numbered or _is_id_column(name)]
        if chosen is not None:
            # Another column is the true key only if it names at least as many, which few columns could.
            rivals = [] if chosen.way is _Way.FILE else suspects
            rows_used = chosen.rows_used
            suspects = [chosen.column, *(name for name in rivals if len(set(keys[name])) >= rows_used)]
        for name in dict.fromkeys(suspects):
            self._refuse_altered_names(name, keys[name], chosen, key)
        if key is None:
            self._refuse_chance(chosen, found, keys)
        return chosen

    def _refuse_missing_header(self, found: list[Join]) -> None:
        for one in found:
            name = one.column.rpartition("/")[2]
            is_like_key = any(map(str.isdigit, name)) or "." in name
            if is_like_key and (name in self.file_names or name in self.stems or name in self.folder_names):
                raise UserError(f"{self.given} has no header: its first line names {one.column!r}; add one")

    def _choose(self, found: list[Join], key: str | None) -> Join | None:
        eligible = [one for one in found if key or one.way is not _Way.NUMBER or self._holds_ids(one)]
        if not eligible:
            return None
        way = min(one.way for one in eligible)
        columns = {one.column for one in eligible if one.way is way}
        rivals = [one for one in eligible if one.column in columns]
        sound = [one for one in rivals if not one.problem]
        chosen = max(sound, key=lambda one: one.images, default=None)
        for one in rivals:
            if one.problem and (chosen is None or (one.way is way and one.rows_used > chosen.rows_used)):
                raise UserError(one.problem)
        assert chosen is not None
        for other in found:
            is_rival = other.way is chosen.way and other.column != chosen.column and not other.problem
            if is_rival and 2 * other.images >= chosen.images and _contradict(chosen, other):
                first, second = sorted((chosen.column, other.column), key=list(self.cells).index)
                raise UserError(f"both {first!r} and {second!r} of {self.given} could name the images; {_GIVE_KEY}")
        return chosen

    def _holds_ids(self, found: Join) -> bool:
        """By its name; or, where no column has such a name, because its rows and the images all pair up."""
        if any(map(_is_id_column, self.cells)):
            return _is_id_column(found.column)
        return found.images == len(self.source) and found.rows_used == len(self.cells[found.column])

    def _refuse_chance(self, chosen: Join | None, found: list[Join], keys: dict[str, list[str]]) -> None:
        """Numbers name the images only in a column of ids, which fits nearly all images or nearly all its rows."""
        if chosen is None:
            doubtful = max((one for one in found if not one.problem), key=lambda one: one.images, default=None)
        elif chosen.way is _Way.NUMBER and chosen.images < _NEARLY_ALL * len(self.source):
            ids = set(filter(str.isdigit, keys[chosen.column]))
            doubtful = chosen if chosen.rows_used < _NEARLY_ALL * len(ids) else None
        else:
            doubtful = None
        if doubtful is not None:
            raise UserError(
                f"no column of {self.given} clearly names the images: the numbers in {doubtful.column!r} fit "
                f"{doubtful.images:,} of {len(self.source):,}, which may be chance; {_GIVE_KEY}"
            )

    def _by_path(self, name: str, keys: list[str], are_numbers: bool) -> Iterator[Join]:
        has_paths = "/" in (text := "".join(keys))
        ends = {key.rpartition("/")[2] for key in keys} if has_paths else set(keys)
        ends.discard("")
        forms = [own for own in (self.file_names, self.stems, self.short_stems) if not ends.isdisjoint(own)]
        names_folders = not ends.isdisjoint(self.folder_names)
        if not (forms or names_folders or "#" in text):
            return
        rows, problem = self._rows_by_key(name, keys)
        depths = sorted({key.count("/") for key in rows}, reverse=True) if has_paths else [0]
        file_way, folder_way = (_Way.NUMBER, _Way.NUMBER) if are_numbers else (_Way.FILE, _Way.FOLDER)
        shared = None
        if forms:
            of_files = self._rows_of_files(rows, forms, depths)
            shared = self._row_for_several_folders(name, keys, of_files)
            yield Join(name, of_files[self.files.codes], True, file_way, problem or shared)
        if "#" in text or shared:
            yield Join(name, _look_up(self.source.keys(), rows), True, file_way, problem)
        if names_folders:
            of_files, twice = self._rows_of_folders(name, rows, depths)
            yield Join(name, of_files[self.files.codes], False, folder_way, problem or twice)

    def _by_shared_column(self, name: str, keys: list[str]) -> Iterator[Join]:
        if column := self._shared_column(name):
            rows, problem = self._rows_by_key(name, keys)
            of_values = _look_up([*column.values, ""], rows)
            yield Join(name, of_values[column.codes], False, _Way.SHARED_COLUMN, problem)

    def _shared_column(self, name: str) -> Column | None:
        """Such as PatientID."""
        if name not in self._shared:
            self._shared[name] = None
            if name not in ("file", "image") and name.lower() not in LABEL_COLUMNS:
                with suppress(UserError):
                    self._shared[name] = self.source.column(name)
        return self._shared[name]

    def _rows_by_key(self, name: str, keys: list[str]) -> tuple[dict[str, int], str | None]:
        """And what is wrong, if two rows with one key differ."""
        rows = dict(zip(keys, itertools.count()))
        rows.pop("", None)
        if len(rows) + keys.count("") < len(keys):
            for row, key in enumerate(keys):
                last = rows.get(key, row)
                if last != row and any(cells[last] != cells[row] for cells in self.cells.values()):
                    return rows, f"{self.given} has differing rows for {key!r} in its column {name!r}; keep one"
        return rows, None

    def _rows_of_files(self, rows: dict[str, int], forms: list[list[str]], depths: list[int]) -> np.ndarray:
        """A longer path and a name with its suffix come first."""
        found = np.full(len(self.file_names), UNLABELLED)
        for depth in depths:
            for names in forms:
                ends = map(str.__add__, self._folder_ends(depth), names) if depth else names
                found = np.where(found == UNLABELLED, _look_up(ends, rows), found)
        return found

    def _folder_ends(self, depth: int) -> list[str]:
        """For each file, the last `depth` folders of its path, with their slashes."""
        ends = {}
        for folder in self.folders:
            parts = self._whole_folders[folder].split("/")
            ends[folder] = "/".join(parts[-depth:]) + "/"
        return [ends[folder] for folder in self.file_folders]

    @cached_property
    def _whole_folders(self) -> dict[str, str]:
        """Absolute, unless they lie within a shard."""
        whole: dict[str, str] = {}
        codes, firsts = np.unique(self.files.codes, return_index=True)
        for code, index in zip(codes.tolist(), firsts.tolist(), strict=True):
            file = self.files.values[code]
            folder = file.rpartition("/")[0]
            if folder not in whole:
                root, found, _ = self.source.locate(index).rpartition(file)
                is_local = found and ": " not in root
                whole[folder] = os.path.abspath(root + folder) if is_local else folder  # noqa: PTH100 (it keeps links)
        return {folder: whole.get(folder, folder) for folder in self.folders}

    def _row_for_several_folders(self, name: str, keys: list[str], of_files: np.ndarray) -> str | None:
        """`1.png` cannot mean both `a/1.png` and `b/1.png`."""
        matched = np.flatnonzero(of_files != UNLABELLED)
        is_shared = np.bincount(of_files[matched])[of_files[matched]] > 1
        firsts: dict[int, str] = {}
        for file in matched[is_shared].tolist():
            path, row = self.files.values[file], int(of_files[file])
            first = firsts.setdefault(row, path)
            if first.rpartition("/")[0] != path.rpartition("/")[0]:
                return (
                    f"{keys[row]!r} in the column {name!r} of {self.given} fits both {first} and {path}; "
                    "name each file there with its folder"
                )
        return None

    def _rows_of_folders(self, name: str, rows: dict[str, int], depths: list[int]) -> tuple[np.ndarray, str | None]:
        found = {}
        problem = None
        for folder in self.folders:
            parts = folder.split("/")
            names = [
                "/".join(parts[first : first + depth + 1]) for depth in depths for first in range(len(parts) - depth)
            ]
            known = [one for one in names if one in rows]
            found[folder] = rows[known[0]] if known else UNLABELLED
            if len(set(known)) > 1 and len(depths) == 1:
                problem = (
                    f"several rows of {self.given} name folders of {folder} in the column {name!r}; "
                    "give each row the path of its folder or file"
                )
        return _look_up(self.file_folders, found), problem

    def _refuse_altered_names(self, name: str, keys: list[str], chosen: Join | None, key: str | None) -> None:
        """Rows without an image that would fit images without a row, but for zeros, capitals or the suffix."""
        rows = chosen.rows if chosen and chosen.column == name else np.full(len(self.source), UNLABELLED)
        lacking = np.flatnonzero(rows == UNLABELLED)
        if not len(lacking):
            return
        is_spare = np.ones(len(keys), bool)
        is_spare[rows[rows != UNLABELLED]] = False
        spare = set(itertools.compress(keys, is_spare)) - {keys[row] for row in np.unique(rows) if row >= 0} - {""}
        where = f"the column {name!r} of {self.given}"
        if key or _is_id_column(name):
            check_ids(spare, where)
        if not spare:
            return
        by_loose_form = {_loosely(cell): cell for cell in spare}
        depths = {cell.count("/") for cell in by_loose_form}
        near = {}
        for own in self._names_of(name, lacking, depths):
            cell = by_loose_form.get(_loosely(own))
            if cell is not None and own not in spare and _SUFFIX.sub("", own) not in spare:
                near[cell] = own
        enough = chosen.rows_used if chosen and chosen.column != name else 1
        if len(near) >= enough:
            cell = min(near)
            raise UserError(f"{where} holds {cell!r} where the data has {near[cell]!r}: {_cause(cell, near[cell])}")

    def _names_of(self, column: str, indices: np.ndarray, depths: set[int]) -> Iterator[str]:
        if shared := self._shared.get(column):
            yield from (shared.values[code] for code in np.unique(shared.codes[indices]).tolist() if code >= 0)
            return
        folders: set[str] = set()
        for code in np.unique(self.files.codes[indices]).tolist():
            parts = self.files.values[code].split("/")
            folders.update(parts[:-1])
            for depth in depths:
                yield "/".join(parts[-depth - 1 :])
        yield from sorted(folders)

    @cached_property
    def short_stems(self) -> list[str]:
        """Of names like `a.nii.gz` and `a.ome.tif`. Empty if no name has two dots."""
        if "." not in "".join(self.stems):
            return []
        return [stem.partition(".")[0] or stem for stem in self.stems]

    @cached_property
    def folder_names(self) -> set[str]:
        return {name for folder in self.folders for name in folder.split("/")}


def _as_keys(cells: Sequence[str]) -> list[str]:
    text = "\n".join(cells) + "\n"
    keys = list(cells)
    if "\\" in text or "./" in text or "/\n" in text:
        keys = [key.replace("\\", "/").removeprefix("./").removesuffix("/") for key in keys]
    if ".0\n" in text:  # pandas writes whole numbers so if one is missing
        keys = list(map(value_of, keys))
    return keys


def _are_numbers(keys: list[str]) -> bool:
    """Most of them, since a table may have a row of units or of totals."""
    return 2 * sum(map(str.isdigit, keys)) >= len(keys) - keys.count("")


def _is_id_column(name: str) -> bool:
    return _ID_COLUMN.fullmatch(plain_name(name)) is not None or bool(patient_columns([name]))


def _look_up(keys: Iterable[str], rows: Mapping[str, int]) -> np.ndarray:
    return np.fromiter(map(rows.get, keys, itertools.repeat(UNLABELLED)), np.int64)


def _contradict(one: Join, other: Join) -> bool:
    return bool(((one.rows != other.rows) & (other.rows != UNLABELLED)).any())


def _loosely(name: str) -> str:
    return _LEADING_ZEROS.sub("", _SUFFIX.sub("", name.lower()))


def _cause(cell: str, name: str) -> str:
    if _SUFFIX.sub("", cell.lower()) != _SUFFIX.sub("", name.lower()):
        return "leading zeros were lost, as a spreadsheet does to ids. Save that column as text, with its zeros"
    return "they differ in their capitals or their suffix. Write the names as the files have them"
