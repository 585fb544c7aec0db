"""Reads and writes a run's `.jsonl` files. They hold one record per line, in step order, and may have millions."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from dinotrain.utils.files import naming, replacing

_TAIL_BYTES = 1 << 20  # enough for many hundreds of records


def append_record(path: Path, record: dict[str, Any]) -> None:
    with naming(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def iter_records(path: Path) -> Iterator[dict[str, Any]]:
    """Skips lines that a kill or a crashed node has damaged, and lines that a user has added."""
    if path.exists():
        with path.open("rb") as file:
            yield from _records_in(file)


def read_records(path: Path) -> list[dict[str, Any]]:
    return list(iter_records(path))


def last_records(path: Path, count: int) -> list[dict[str, Any]]:
    """Reads only the end of the file."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        return list(deque(_records_in(file), maxlen=count))


def copy_records(source: Path, target: Path, last_step: int) -> None:
    """Copies the records up to `last_step`. Damaged lines are dropped, and lines that a user has added are kept."""
    with replacing(target.resolve()) as copy, suppress(FileNotFoundError), source.open("rb") as file:
        for raw_line in file:
            line = raw_line.strip(b"\0\r\n")
            value = _parse(line)
            is_damaged = value is None and (not line or line.startswith(b"{") or b"\0" in line)
            is_later = _is_record(value) and value["step"] > last_step
            if not is_damaged and not is_later:
                copy.write(line + b"\n")


def _records_in(file: BinaryIO) -> Iterator[dict[str, Any]]:
    for line in file:
        value = _parse(line)
        if _is_record(value):
            yield value


def _parse(line: bytes) -> Any:
    """Returns None for a line that is not JSON."""
    try:
        return json.loads(line.lstrip(b"\0"))  # a crashed node can leave zero bytes before the next line
    except (ValueError, RecursionError):
        return None


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("step"), int)
