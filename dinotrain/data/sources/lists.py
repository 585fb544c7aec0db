"""A text or CSV file of paths, with or without labels."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.data.file_types import FIRST_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, MissingData, is_image, is_stray
from dinotrain.data.sources.base import Column, Names, UnusableColumn
from dinotrain.data.metadata.cells import DoubtfulCell, check_classes, column_of
from dinotrain.data.metadata.csv_files import (
    NAME_THE_SEPARATOR,
    Delimited,
    plain_name,
    read_column,
    read_text,
    too_many_cells,
)
from dinotrain.data.sources.files import FileSource
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url

LIST_SUFFIXES = (".txt", ".lst", ".csv", ".tsv")
_PATH_COLUMNS = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target", "classid", "labels")
_PATH_THEN_LABEL = re.compile(rf"(.*(?:{'|'.join(map(re.escape, SUFFIXES))}))[\"']?[\s,;]+(.*)", re.IGNORECASE)
_PATH_THEN_SEPARATOR = re.compile(rf"(?:{'|'.join(map(re.escape, SUFFIXES))})[\"' ]*[,;\t|]", re.IGNORECASE)
_ROWS_TO_JUDGE = 100
_OWN_COLUMNS = ("label", "file", "image")  # every source has these

Row = tuple[int, list[str]]  # its line, and its cells


class _Layout(NamedTuple):
    """The places of a list's columns."""

    path: int
    label: int | None
    others: Mapping[str, int]
    separator: str | None = None
    most_cells: int | None = None  # in a row; with more, its label may have moved


class ListSource(FileSource):
    """The other columns of a list with a header are the source's columns."""

    def __init__(
        self, file: Path, keys: Sequence[str], labels: Column, cells: Mapping[str, list[str]], separator: str | None
    ) -> None:
        names = [*labels.values, ""]
        super().__init__(file.parent, keys, [names[code] for code in labels.codes.tolist()])
        self._file, self._separator = file, separator
        self._cells = {name: Names(own) for name, own in cells.items()}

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


def read_list(file: Path, suffixes: tuple[str, ...] = SUFFIXES, tolerated: float | None = None) -> FileSource:
    """Relative paths start at the list's folder. In training, `tolerated` is the share whose folders may be missing."""
    if file.suffix.lower() in (".csv", ".tsv"):
        layout, rows = _table_rows(file)
    else:
        layout = _Layout(0, 1, {})
        rows = _text_rows(read_text(file, str(file)))
    keys = []
    labels = []
    passed_over = []
    doubt: UserError | None = None
    others: dict[str, list[str]] = {name: [] for name in layout.others}
    for line, cells in rows:
        if is_url(cells[layout.path]):  # the message leaves it out, since it may hold a token
            raise UserError(f"line {line} of {file} is a URL; a list names local files, so download them first")
        if layout.most_cells and any(cells[layout.most_cells :]):
            doubt = doubt or too_many_cells(str(file), line, layout.separator)
            if not is_image(cells[layout.path], suffixes):
                raise doubt
        path = _with_slashes(cells[layout.path])
        if not is_image(path, suffixes):
            _check_separator(file, line, path)
            passed_over.append(line)
        elif not is_stray(path.rpartition("/")[2]):
            keys.append(os.fsdecode(path.removeprefix("./").encode()))
            labels.append("" if layout.label is None else cells[layout.label])
            for name, place in layout.others.items():
                others[name].append(cells[place])
    if not keys:
        raise UserError(f"{file} lists no images; looked for paths that end in {USUAL_SUFFIXES}")

    try:
        classes = read_column(labels, layout.separator, labels, str(file))
        check_classes(classes.values, str(file))
    except DoubtfulCell as error:
        classes = column_of(labels)
        doubt = doubt or error
    if doubt and tolerated is None:  # training needs no labels
        raise doubt
    source = ListSource(file, keys, classes, others, layout.separator)
    source.label_doubt = str(doubt) if doubt else None
    if len(classes.values) < len(set(labels) - {""}):
        source.corrections = ["its missing labels were a class, or one class was two, such as 1 and 1.0"]
    if passed_over:
        source.notices = [
            f"{file}: {len(passed_over)} lines name no image and are left out, from line {passed_over[0]} on"
        ]
    _check_some_exist(file, source)
    source.note_absent_folders(str(file), tolerated)
    return source


def _check_separator(file: Path, line: int, cell: str) -> None:
    if _PATH_THEN_SEPARATOR.search(cell):
        raise UserError(
            f"{file}, line {line}: {cell!r} is not split into its cells. Give each row as many cells, delete any title "
            f"row, and use one separator; {NAME_THE_SEPARATOR}"
        )


def _with_slashes(path: str) -> str:
    return path if "/" in path else path.replace("\\", "/")


def _exists(file: Path, name: str) -> bool:
    return is_image(name) and os.path.isfile(file.parent / _with_slashes(name))  # noqa: PTH113 (never raises)


def _text_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip()) and not line.startswith("# "):
            labelled = None if is_image(line.strip("\"'")) else _PATH_THEN_LABEL.fullmatch(line)
            path, label = labelled.groups() if labelled else (line, "")
            yield number, [_unquoted(path), _unquoted(label)]


def _unquoted(cell: str) -> str:
    return cell.strip('"').removeprefix("'").removesuffix("'")


def _table_rows(file: Path) -> tuple[_Layout, Iterator[Row]]:
    text = Delimited(file, str(file))
    rows = _stripped_rows(file, text)
    header: list[str] = []
    for first in rows:
        line, cells = first
        if any(map(is_image, cells)):
            break
        _check_separator(file, line, cells[0])
        # Titles come before the header, and rules and units after it.
        if _is_header(cells) or (any(map(plain_name, cells)) and not _is_header(header)):
            header = cells
    else:
        return _Layout(0, None, {}), iter(())
    layout = _choose_columns(file, header, cells)._replace(separator=text.separator)
    width = max(layout.path, layout.label or 0, *layout.others.values()) + 1
    if len(header) > 1 and layout.label is not None:
        layout = layout._replace(most_cells=len(header))
    return layout, ((line, cells + [""] * (width - len(cells))) for line, cells in itertools.chain([first], rows))


def _is_header(cells: list[str]) -> bool:
    return any(plain_name(cell) in (*_PATH_COLUMNS, *_LABEL_COLUMNS) for cell in cells)


def _stripped_rows(file: Path, text: Delimited) -> Iterator[Row]:
    for line, cells in text.rows(strict=False):
        for inner in _inner_lines(cells):
            if any(_exists(file, part.strip(' "')) for part in inner.split(text.separator)):
                raise UserError(f"{file}, line {line}: a quote is not closed, and swallows the rows after it")
        yield line, [cell.strip() for cell in cells]


def _inner_lines(cells: list[str]) -> Iterator[str]:
    return (part for cell in cells if "\n" in cell for part in cell.split("\n")[1:])


def _choose_columns(file: Path, header: list[str], first: list[str]) -> _Layout:
    names = list(map(plain_name, header))
    images = [column for column, cell in enumerate(first) if is_image(cell)]
    named = [names.index(name) for name in _PATH_COLUMNS if name in names and names.index(name) in images]
    usual = [column for column in images if is_image(first[column], FIRST_SUFFIXES)]
    images = usual or images  # beside a photograph, a .pfm or a .psd is something else
    if len(images) > 1 and not named:
        raise UserError(f"{file} has several columns of images; call one of them `path` in a header row")
    path = (named or images)[0]

    has_header = len(header) > 1
    # A column without a name is a row number, as pandas writes it.
    places = [column for column, cell in enumerate(names if has_header else first) if cell and column not in images]
    others = {header[place]: place for place in places if header[place] not in _OWN_COLUMNS} if has_header else {}
    for name in others:
        if header.count(name) > 1:
            raise UserError(f"{file} has several columns called `{name}`; rename all but one")
    if labels := [name for name in _LABEL_COLUMNS if name in names]:
        if names.count(labels[0]) > 1:
            raise UserError(f"{file} has several columns called `{labels[0]}`; rename all but one")
        return _Layout(path, names.index(labels[0]), others)
    return _Layout(path, places[0] if len(places) == 1 else None, others)


def _check_some_exist(file: Path, source: FileSource) -> None:
    tried = [source.locate(index) for index in range(0, len(source), max(len(source) // _ROWS_TO_JUDGE, 1))]
    missing = [path for path in tried if not Path(path).is_file()]
    if 2 * len(missing) > len(tried):
        raise MissingData(
            f"{file} lists files that do not exist, such as {missing[0]}; relative paths start at the list's folder"
        )
