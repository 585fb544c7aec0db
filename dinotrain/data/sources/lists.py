"""A source from a text or CSV file of paths, with or without labels."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.data.errors import MissingData
from dinotrain.data.file_types import FIRST_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, is_image, is_stray
from dinotrain.data.metadata.cells import DoubtfulCell, check_classes, column_of
from dinotrain.data.metadata.columns import Column, UnusableColumn
from dinotrain.data.metadata.csv_files import (
    NAME_THE_SEPARATOR,
    CsvFile,
    plain_name,
    read_column,
    read_text,
    too_many_cells,
)
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.keys import Names
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url

LIST_SUFFIXES = (".txt", ".lst", ".csv", ".tsv")
_PATH_HEADINGS = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_LABEL_HEADINGS = ("label", "class", "classname", "labelname", "category", "target", "classid", "labels")
_BUILT_IN_COLUMNS = ("label", "file", "image")  # every source has these
_ANY_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_PATH_THEN_LABEL = re.compile(rf"(.*(?:{_ANY_SUFFIX}))[\"']?[\s,;]+(.*)", re.IGNORECASE)
_PATH_THEN_SEPARATOR = re.compile(rf"(?:{_ANY_SUFFIX})[\"' ]*[,;\t|]", re.IGNORECASE)
_PATHS_CHECKED = 100

Row = tuple[int, list[str]]  # the line number and the cells


class _ListColumns(NamedTuple):
    """Which cell of a row holds what."""

    path: int
    label: int | None
    others: Mapping[str, int]
    separator: str | None = None
    max_cells: int | None = None  # in a row with more, the label may have moved to another cell


@dataclass
class _ListContents:
    """The cells of the rows that name an image."""

    other_cells: dict[str, list[str]]
    keys: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    skipped_lines: list[int] = field(default_factory=list)
    label_doubt: UserError | None = None


class ListSource(FileSource):
    """If the list has a header, its other columns become the source's columns."""

    def __init__(
        self, file: Path, keys: Sequence[str], labels: Column, cells: Mapping[str, list[str]], separator: str | None
    ) -> None:
        class_names = [*labels.values, ""]  # the last is for UNLABELLED
        super().__init__(file.parent, keys, [class_names[code] for code in labels.codes.tolist()])
        self._file = file
        self._separator = separator
        self._cells = {name: Names(column) for name, column in cells.items()}

    def column_names(self) -> list[str]:
        return [*self._cells, *super().column_names()]

    def metadata(self, index: int) -> dict[str, Any]:
        name = UnusableColumn.because("label", UserError(self.label_doubt)) if self.label_doubt else "label"
        return {name: self.label(index)}

    def column(self, name: str) -> Column:
        if name not in self._cells:
            return super().column(name)
        all_cells = itertools.chain.from_iterable(self._cells.values())
        return read_column(self._cells[name], self._separator, all_cells, f"the column {name!r} of {self._file}")


def read_list(file: Path, suffixes: tuple[str, ...] = SUFFIXES, max_missing_share: float | None = None) -> FileSource:
    """Relative paths start at the list's folder.

    Training gives `max_missing_share`, the share of the images whose folders may be missing.
    """
    if file.suffix.lower() in (".csv", ".tsv"):
        columns, rows = _csv_rows(file)
    else:
        columns = _ListColumns(path=0, label=1, others={})
        rows = _text_rows(read_text(file, str(file)))
    contents = _collect_rows(file, columns, rows, suffixes)
    if not contents.keys:
        raise UserError(f"{file} lists no images; looked for paths that end in {USUAL_SUFFIXES}")

    label_doubt = contents.label_doubt
    try:
        labels = read_column(contents.labels, columns.separator, contents.labels, str(file))
        check_classes(labels.values, str(file))
    except DoubtfulCell as error:
        labels = column_of(contents.labels)
        label_doubt = label_doubt or error
    is_training = max_missing_share is not None
    if label_doubt and not is_training:  # training needs no labels
        raise label_doubt

    source = ListSource(file, contents.keys, labels, contents.other_cells, columns.separator)
    source.label_doubt = str(label_doubt) if label_doubt else None
    if len(labels.values) < len(set(contents.labels) - {""}):
        source.corrections = ["its missing labels were a class, or one class was two, such as 1 and 1.0"]
    if skipped := contents.skipped_lines:
        source.notices = [f"{file}: {len(skipped)} lines name no image and are left out, from line {skipped[0]} on"]
    _check_most_exist(file, source)
    source.note_missing_folders(str(file), max_missing_share)
    return source


def _collect_rows(file: Path, columns: _ListColumns, rows: Iterable[Row], suffixes: tuple[str, ...]) -> _ListContents:
    contents = _ListContents(other_cells={name: [] for name in columns.others})
    for line, cells in rows:
        path = cells[columns.path]
        if is_url(path):  # the message leaves the URL out, since it may hold a token
            raise UserError(f"line {line} of {file} is a URL; a list names local files, so download them first")
        if columns.max_cells and any(cells[columns.max_cells :]):
            contents.label_doubt = contents.label_doubt or too_many_cells(str(file), line, columns.separator)
            if not is_image(path, suffixes):  # the path has moved too
                raise contents.label_doubt
        path = _with_slashes(path)
        if not is_image(path, suffixes):
            _refuse_unsplit_row(file, line, path)
            contents.skipped_lines.append(line)
        elif not is_stray(path.rpartition("/")[2]):
            contents.keys.append(os.fsdecode(path.removeprefix("./").encode()))
            contents.labels.append("" if columns.label is None else cells[columns.label])
            for name, position in columns.others.items():
                contents.other_cells[name].append(cells[position])
    return contents


def _refuse_unsplit_row(file: Path, line: int, cell: str) -> None:
    if _PATH_THEN_SEPARATOR.search(cell):
        raise UserError(
            f"{file}, line {line}: {cell!r} is not split into its cells. Give each row as many cells, delete any title "
            f"row, and use one separator; {NAME_THE_SEPARATOR}"
        )


def _with_slashes(path: str) -> str:
    """Converts a Windows path."""
    return path if "/" in path else path.replace("\\", "/")


def _check_most_exist(file: Path, source: FileSource) -> None:
    step = max(len(source) // _PATHS_CHECKED, 1)
    paths = [source.locate(index) for index in range(0, len(source), step)]
    missing = [path for path in paths if not Path(path).is_file()]
    if 2 * len(missing) > len(paths):
        raise MissingData(
            f"{file} lists files that do not exist, such as {missing[0]}; relative paths start at the list's folder"
        )


def _text_rows(text: str) -> Iterator[Row]:
    """Each line is a path, perhaps followed by a label."""
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if not line or line.startswith("# "):
            continue
        labelled = None if is_image(line.strip("\"'")) else _PATH_THEN_LABEL.fullmatch(line)
        path, label = labelled.groups() if labelled else (line, "")
        yield number, [_unquote(path), _unquote(label)]


def _unquote(cell: str) -> str:
    return cell.strip('"').removeprefix("'").removesuffix("'")


def _csv_rows(file: Path) -> tuple[_ListColumns, Iterator[Row]]:
    """The columns, and the rows from the first image on. Short rows are padded."""
    csv_file = CsvFile(file, str(file))
    rows = _stripped_rows(file, csv_file)
    header, first_row = _skip_to_first_image(file, rows)
    if first_row is None:
        return _ListColumns(path=0, label=None, others={}), iter(())
    columns = _choose_columns(file, header, first_row[1])._replace(separator=csv_file.separator)
    if len(header) > 1 and columns.label is not None:
        columns = columns._replace(max_cells=len(header))
    width = max(columns.path, columns.label or 0, *columns.others.values()) + 1
    all_rows = itertools.chain([first_row], rows)
    return columns, ((line, cells + [""] * (width - len(cells))) for line, cells in all_rows)


def _skip_to_first_image(file: Path, rows: Iterator[Row]) -> tuple[list[str], Row | None]:
    """Returns the header, which may be empty, and the first row that names an image."""
    header: list[str] = []
    for line, cells in rows:
        if any(map(is_image, cells)):
            return header, (line, cells)
        _refuse_unsplit_row(file, line, cells[0])
        # Titles come before the header, and ruled lines and units after it.
        has_text = any(map(plain_name, cells))
        if _has_known_heading(cells) or (has_text and not _has_known_heading(header)):
            header = cells
    return header, None


def _has_known_heading(cells: list[str]) -> bool:
    return any(plain_name(cell) in (*_PATH_HEADINGS, *_LABEL_HEADINGS) for cell in cells)


def _stripped_rows(file: Path, csv_file: CsvFile) -> Iterator[Row]:
    for line, cells in csv_file.rows(strict=False):
        for cell in cells:
            if "\n" in cell and _has_swallowed_rows(cell, file.parent, csv_file.separator):
                raise UserError(f"{file}, line {line}: a quote is not closed, and swallows the rows after it")
        yield line, [cell.strip() for cell in cells]


def _has_swallowed_rows(cell: str, folder: Path, separator: str) -> bool:
    """Whether a cell's later lines name existing images."""
    for line in cell.split("\n")[1:]:
        for part in line.split(separator):
            name = part.strip(' "')
            if is_image(name) and os.path.isfile(folder / _with_slashes(name)):  # noqa: PTH113 (never raises)
                return True
    return False


def _choose_columns(file: Path, header: list[str], first_row: list[str]) -> _ListColumns:
    headings = list(map(plain_name, header))
    path, image_columns = _find_path_column(file, headings, first_row)
    has_header = len(header) > 1
    # A column without a heading is a row number, as pandas writes it.
    filled = [position for position, cell in enumerate(headings if has_header else first_row) if cell]
    remaining = [position for position in filled if position not in image_columns]

    others = {}
    if has_header:
        others = {header[position]: position for position in remaining if header[position] not in _BUILT_IN_COLUMNS}
    for name in others:
        _refuse_repeated_heading(file, header, name)
    for name in _LABEL_HEADINGS:
        if name in headings:
            _refuse_repeated_heading(file, headings, name)
            return _ListColumns(path, headings.index(name), others)
    return _ListColumns(path, remaining[0] if len(remaining) == 1 else None, others)


def _find_path_column(file: Path, headings: list[str], first_row: list[str]) -> tuple[int, list[int]]:
    """The column of the paths, and all columns that name images."""
    candidates = [position for position, cell in enumerate(first_row) if is_image(cell)]
    # Beside a photograph, a .pfm or a .psd is something else.
    common_formats = [position for position in candidates if is_image(first_row[position], FIRST_SUFFIXES)]
    image_columns = common_formats or candidates
    for name in _PATH_HEADINGS:
        if name in headings and headings.index(name) in candidates:
            return headings.index(name), image_columns
    if len(image_columns) > 1:
        raise UserError(f"{file} has several columns of images; call one of them `path` in a header row")
    return image_columns[0], image_columns


def _refuse_repeated_heading(file: Path, headings: list[str], name: str) -> None:
    if headings.count(name) > 1:
        raise UserError(f"{file} has several columns called `{name}`; rename all but one")
