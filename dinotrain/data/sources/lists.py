"""A text or CSV file of paths, with or without labels."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dinotrain.data.formats import FIRST_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, MissingData, is_image, is_stray
from dinotrain.data.sources.files import FileSource
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url

LIST_SUFFIXES = (".txt", ".lst", ".csv", ".tsv")
_PATH_COLUMNS = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target", "classid", "labels")
_PATH_THEN_LABEL = re.compile(rf"(.*(?:{'|'.join(map(re.escape, SUFFIXES))}))[\"']?[\s,;]+(.*)", re.IGNORECASE)
_ROWS_TO_JUDGE, _CHARACTERS_TO_JUDGE = 100, 100_000

Row = tuple[int, str, str]  # line, path, label


def read_list(file: Path, suffixes: tuple[str, ...] = SUFFIXES, tolerated: float | None = None) -> FileSource:
    """Relative paths start at the list's folder. `tolerated` is the share of them whose folders may be missing."""
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise UserError(f"{file} holds NUL bytes; save it as UTF-8 text, with a path on each line")
    keys, labels, notices, passed_over = [], [], list[str](), []
    rows = _table_rows(file, text, notices) if file.suffix.lower() in (".csv", ".tsv") else _text_rows(text)
    for line, path, label in rows:
        if is_url(path):  # the message leaves it out, since it may hold a token
            raise UserError(f"line {line} of {file} is a URL; a list names local files, so download them first")
        path = _with_slashes(path)
        if not is_image(path, suffixes):
            passed_over.append(line)
        elif not is_stray(path.rpartition("/")[2]):
            keys.append(os.fsdecode(path.removeprefix("./").encode()))
            labels.append(label)
    if not keys:
        raise UserError(f"{file} lists no images; looked for paths that end in {USUAL_SUFFIXES}")
    if passed_over:
        notices.append(
            f"{file}: {len(passed_over)} lines name no image and are left out, from line {passed_over[0]} on"
        )
    source = FileSource(file.parent, keys, labels)
    source.notices = notices
    _check_some_exist(file, source)
    source.note_absent_folders(str(file), tolerated)
    return source


def _with_slashes(path: str) -> str:
    return path if "/" in path else path.replace("\\", "/")


def _exists(file: Path, name: str) -> bool:
    return is_image(name) and os.path.isfile(file.parent / _with_slashes(name))  # noqa: PTH113 (never raises)


def _text_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip()) and not line.startswith("# "):
            labelled = None if is_image(line.strip("\"'")) else _PATH_THEN_LABEL.fullmatch(line)
            path, label = labelled.groups() if labelled else (line, "")
            yield number, _unquoted(path), _unquoted(label)


def _unquoted(cell: str) -> str:
    return cell.strip('"').removeprefix("'").removesuffix("'")


def _table_rows(file: Path, text: str, notices: list[str]) -> Iterator[Row]:
    def merit(delimiter: str) -> tuple[int, int, int]:
        """Names may hold any of the delimiters, so the right one is that which leaves names of real files."""
        rows = list(
            itertools.islice(
                csv.reader(io.StringIO(text[:_CHARACTERS_TO_JUDGE]), delimiter=delimiter, skipinitialspace=True),
                _ROWS_TO_JUDGE,
            )
        )
        names = [cell.strip() for cells in rows for cell in cells if is_image(cell.strip())]
        real = sum(_exists(file, name) for name in names)
        return real, len(names), sum(map(len, rows))

    rows, header = _cells(file, text, max(",;\t|", key=merit)), list[str]()
    for first in rows:
        if any(map(is_image, first[1])):
            break
        if any(map(_plain, first[1])):  # titles come before the header, and rules after it
            header = [_plain(cell) for cell in first[1]]
    else:
        return
    path, label = _choose_columns(file, header, first[1], notices)
    for line, cells in itertools.chain([first], rows):
        cells += [""] * (max(path, label or 0) + 1 - len(cells))
        yield line, cells[path], "" if label is None else cells[label]


def _cells(file: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(_exists(file, part.strip(' "')) for inner in _inner_lines(cells) for part in inner.split(delimiter)):
                raise csv.Error("a quote is not closed, and swallows the rows after it")
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {line}: {error}") from error


def _inner_lines(cells: list[str]) -> Iterator[str]:
    return (part for cell in cells if "\n" in cell for part in cell.split("\n")[1:])


def _plain(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _choose_columns(file: Path, header: list[str], first: list[str], notices: list[str]) -> tuple[int, int | None]:
    images = [column for column, cell in enumerate(first) if is_image(cell)]
    named = [header.index(name) for name in _PATH_COLUMNS if name in header and header.index(name) in images]
    usual = [column for column in images if is_image(first[column], FIRST_SUFFIXES)]
    images = usual or images  # beside a photograph, a .pfm or a .psd is something else
    if len(images) > 1 and not named:
        raise UserError(f"{file} has several columns of images; call one of them `path` in a header row")
    path = (named or images)[0]
    if labels := [name for name in _LABEL_COLUMNS if name in header]:
        if header.count(labels[0]) > 1:
            raise UserError(f"{file} has several columns called `{labels[0]}`; rename all but one")
        return path, header.index(labels[0])
    has_header = len(header) > 1
    # A column without a name is a row number, as pandas writes it.
    others = [column for column, cell in enumerate(header if has_header else first) if cell and column not in images]
    if len(others) > 1:
        notices.append(f"{file}: no column is called `label` or `class`, so the images have no labels")
    return path, others[0] if len(others) == 1 else None


def _check_some_exist(file: Path, source: FileSource) -> None:
    tried = [source.locate(index) for index in range(0, len(source), max(len(source) // _ROWS_TO_JUDGE, 1))]
    missing = [path for path in tried if not Path(path).is_file()]
    if 2 * len(missing) > len(tried):
        raise MissingData(
            f"{file} lists files that do not exist, such as {missing[0]}; relative paths start at the list's folder"
        )
