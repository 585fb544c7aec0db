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
_PAGE_TYPE = 1
_COMPRESSED_SIZE = 3
_DICTIONARY_HEADER = 7
_VALUES = 1
_DICTIONARY_PAGE = 2  # a page type
_DATA_HEADER_AND_ENCODING = {0: (5, 2), 3: (8, 4)}  # by the page's type: version 1 and version 2
_DICTIONARY_ENCODINGS = (2, 8)

# The types of the compact protocol.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_BINARY = 8
_STRUCT = 12

_BUFFER_BYTES = 1 << 16
_ROWS_AT_ONCE = 16


class ParquetPage(NamedTuple):
    rows: int
    start: int  # the page's offset in the file
    skipped_from: int  # the bytes from this offset to `start` are not needed to decode the page
    repeats: bool  # whether it has more rows than its dictionary has values


class ColumnPages:
    """The pages of one column without lists, in one row group."""

    def __init__(self, path: Path, metadata: Any, group: int, column: int) -> None:
        self._path = path
        self._group = group
        self._name = metadata.schema.column(column).path
        self._pages = _find_pages(path, metadata.row_group(group).column(column))
        self.starts = np.cumsum([0, *(page.rows for page in self._pages)])  # each page's first row
        self.nbytes = 256 * len(self._pages)  # an estimate, for the memory cache

    def cells(self, number: int, metadata: Any) -> Any:
        """Decode a page as an Arrow array. `metadata` is the file's, which is too large to keep in this object."""
        page = self._pages[number]
        with self._batches(page, page.rows, metadata) as batches:
            return next(batches).column(0)

    def cell(self, number: int, row: int, metadata: Any) -> Any:
        """Decode one value of a page, without copying all the others."""
        page = self._pages[number]
        rows = _ROWS_AT_ONCE
        while (row // rows + 1) * rows > page.rows:  # the row's batch must end within the page
            rows -= 1
        batch, offset = divmod(row, rows)
        with self._batches(page, rows, metadata) as batches:
            return next(itertools.islice(batches, batch, None)).column(0)[offset].as_py()

    @contextmanager
    def _batches(self, page: ParquetPage, rows: int, metadata: Any) -> Iterator[Iterator[Any]]:
        """Read batches from `page` on. The caller must stop within that page.

        pyarrow takes it for the group's first page, and would read past the column's end.
        """
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pa.OSFile(str(self._path)) as file:
            view = file if page.skipped_from == page.start else _FileWithoutRange(file, page.skipped_from, page.start)
            reader = pq.ParquetFile(
                view,
                metadata=metadata,
                read_dictionary=[self._name] if page.repeats else None,  # avoids a copy for each row
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
            )
            yield reader.iter_batches(rows, [self._group], [self._name], use_threads=False)


class _FileWithoutRange(io.RawIOBase):
    """A view of a pyarrow file that leaves out the bytes from `start` to `end`."""

    def __init__(self, file: Any, start: int, end: int) -> None:
        self._file = file
        self._start = start
        self._shift = end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size()}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> Any:
        """pyarrow always passes a size. Where possible it gets one of its buffers back, whose memory it reuses."""
        size_before = min(max(self._start - self._position, 0), size)
        before = self._read_at(self._position, size_before)
        after = self._read_at(self._position + size_before + self._shift, size - size_before)
        self._position += len(before) + len(after)
        if len(before) and len(after):
            return b"".join((before, after))
        return after if len(after) else before

    def _read_at(self, position: int, size: int) -> Any:
        self._file.seek(position)
        return self._file.read_buffer(size)


def _find_pages(path: Path, chunk: Any) -> list[ParquetPage]:
    """Walk the page headers of a column chunk, and return its data pages."""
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
                    pages.append(ParquetPage(rows, position, dictionary_end, repeats=rows > dictionary_values))
                else:
                    pages.append(ParquetPage(rows, position, first, repeats=False))
                rows_left -= rows
            position = end
    if rows_left > 0:  # a header could not be parsed; pyarrow will either understand it or report the damage
        pages.append(ParquetPage(rows_left, position, dictionary_end, repeats=False))
    return pages


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """Parse a Thrift struct, and return its integers and nested structs by their field numbers."""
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
    """Parse a varint, which has seven bits a byte, lowest first. The numbers of a page header fit into five bytes."""
    number = 0
    for shift in range(0, 35, 7):
        is_continued, bits = divmod(file.read(1)[0], 128)
        number |= bits << shift
        if not is_continued:
            return number
    raise ValueError("a page header has a number that is too long")


def _read_signed(file: BinaryIO) -> int:
    """Parse a varint in zigzag encoding, which counts 0, -1, 1, -2 and so on."""
    half, is_negative = divmod(_read_unsigned(file), 2)
    return -half - 1 if is_negative else half
