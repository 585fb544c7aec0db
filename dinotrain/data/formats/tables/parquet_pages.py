"""Reads one page of a Parquet column. pyarrow can start only at the first page of a row group.

A column's pages follow each other, each behind a header in Thrift's compact protocol. Only those headers are parsed
here. pyarrow then decodes the page, from a view of the file that leaves out the pages before it.
"""

import io
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

# From parquet.thrift: the fields of PageHeader, and those of the headers within it.
_PAGE_TYPE, _COMPRESSED_SIZE, _DICTIONARY_HEADER, _VALUES = 1, 3, 7, 1
_DICTIONARY_PAGE = 2
_DATA_HEADER_AND_ENCODING = {0: (5, 2), 3: (8, 4)}  # by the page's type: version 1 and version 2
_DICTIONARY_ENCODINGS = (2, 8)
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12  # the compact protocol's types
_BUFFER_BYTES = 1 << 16
_ROWS_AT_ONCE = 16


class Page(NamedTuple):
    rows: int
    start: int  # in the file
    skipped_from: int  # what lies between here and `start` is not needed to decode it
    repeats: bool  # whether it has more rows than its dictionary has values


class Pages:
    """Of one column without lists, in one row group."""

    def __init__(self, path: Path, metadata: Any, group: int, column: int) -> None:
        self._path = path
        self._group = group
        self._name = metadata.schema.column(column).path
        self._pages = _find_pages(path, metadata.row_group(group).column(column))
        self.starts = np.cumsum([0, *(page.rows for page in self._pages)])  # in rows
        self.nbytes = 256 * len(self._pages)  # roughly, for a cache

    def cells(self, number: int, metadata: Any) -> Any:
        """A page as an Arrow array. `metadata` is the file's, which is too large to keep here."""
        page = self._pages[number]
        with self._batches(page, page.rows, metadata) as batches:
            return next(batches).column(0)

    def cell(self, number: int, row: int, metadata: Any) -> Any:
        """One value of a page, without copying all the others."""
        page = self._pages[number]
        rows = _ROWS_AT_ONCE
        while (row // rows + 1) * rows > page.rows:  # the row's batch must end within the page
            rows -= 1
        batch, place = divmod(row, rows)
        with self._batches(page, rows, metadata) as batches:
            return next(itertools.islice(batches, batch, None)).column(0)[place].as_py()

    @contextmanager
    def _batches(self, page: Page, rows: int, metadata: Any) -> Iterator[Iterator[Any]]:
        """pyarrow takes the page for the group's first, and would go on past the column's end."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pa.OSFile(str(self._path)) as file:
            reader = pq.ParquetFile(
                file if page.skipped_from == page.start else _WithoutStretch(file, page.skipped_from, page.start),
                metadata=metadata,
                read_dictionary=[self._name] if page.repeats else None,  # or each row would get its own copy
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
            )
            yield reader.iter_batches(rows, [self._group], [self._name], use_threads=False)


class _WithoutStretch(io.RawIOBase):
    """A view of an Arrow file whose bytes from `start` on are those from `end` on."""

    def __init__(self, file: Any, start: int, end: int) -> None:
        self._file = file
        self._start = start
        self._shift = end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        """pyarrow always gives a size. It takes its own buffers too, whose memory it reuses."""
        size_before = min(max(self._start - self._position, 0), size)
        before = self._read_at(self._position, size_before)
        after = self._read_at(self._position + size_before + self._shift, size - size_before)
        self._position += len(before) + len(after)
        return b"".join((before, after)) if len(before) and len(after) else max(before, after, key=len)

    def _read_at(self, position: int, size: int) -> Any:
        self._file.seek(position)
        return self._file.read_buffer(size)


def _find_pages(path: Path, chunk: Any) -> list[Page]:
    first = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < first:
        first = chunk.dictionary_page_offset
    pages = []
    position = dictionary_end = first
    dictionary_values = 0
    rows_left = chunk.num_values
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError, RecursionError):
        while rows_left > 0:
            file.seek(position)
            header = _read_struct(file)
            end = file.tell() + max(header[_COMPRESSED_SIZE], 0)
            if header[_PAGE_TYPE] == _DICTIONARY_PAGE:
                dictionary_values = header[_DICTIONARY_HEADER][_VALUES]
                dictionary_end = end
            else:
                inner, encoding = _DATA_HEADER_AND_ENCODING[header[_PAGE_TYPE]]
                rows = min(max(header[inner][_VALUES], 0), rows_left)
                if header[inner][encoding] in _DICTIONARY_ENCODINGS:
                    pages.append(Page(rows, position, dictionary_end, repeats=rows > dictionary_values))
                else:
                    pages.append(Page(rows, position, first, repeats=False))
                rows_left -= rows
            position = end
    if rows_left > 0:  # pyarrow either understands that header, or names the damage
        pages.append(Page(rows_left, position, dictionary_end, repeats=False))
    return pages


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """Its integers and structs, by the numbers of their fields."""
    fields: dict[int, Any] = {}
    field = 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        field = field + step if step else _read_signed(file)
        if kind in _INTEGERS:
            fields[field] = _read_signed(file)
        elif kind == _STRUCT:
            fields[field] = _read_struct(file)
        elif kind == _BINARY:
            file.seek(_read_unsigned(file), os.SEEK_CUR)
        elif kind not in _BOOLEANS:
            raise ValueError(f"a page header has a field of the type {kind}")
    return fields


def _read_unsigned(file: BinaryIO) -> int:
    """Seven bits a byte, from the lowest. A page header's numbers have 32 bits, or are counts of its rows."""
    number = 0
    for shift in range(0, 35, 7):
        is_continued, bits = divmod(file.read(1)[0], 128)
        number |= bits << shift
        if not is_continued:
            return number
    raise ValueError("a page header has a number that is too long")


def _read_signed(file: BinaryIO) -> int:
    """Zigzag: 0, -1, 1, -2 and so on."""
    half, is_negative = divmod(_read_unsigned(file), 2)
    return -half - 1 if is_negative else half
