"""A run's `.jsonl` files: a record on each line, in the order of their steps. They may have millions of lines."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from dinotrain.utils.files import naming, replacing

_TAIL_BYTES = 1 << 20  # holds many hundreds of records


def append_record(path: Path, record: dict[str, Any]) -> None:
    with naming(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def iter_records(path: Path) -> Iterator[dict[str, Any]]:
    """Without the lines that a kill or a crashed node has damaged, and those that a user has added."""
    if path.exists():
        with path.open("rb") as file:
            yield from _records(file)


def read_records(path: Path) -> list[dict[str, Any]]:
    return list(iter_records(path))


def last_records(path: Path, count: int) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return list(deque(_records(file), count))


def copy_records(source: Path, target: Path, last_step: int) -> None:
    """Leaves out later steps and damaged lines. A user's own lines stay."""
    with replacing(target.resolve()) as out, suppress(FileNotFoundError), source.open("rb") as file:
        for line in (line.strip(b"\0\r\n") for line in file):
            record = _parsed(line)
            is_damaged = record is None and (not line or line.startswith(b"{") or b"\0" in line)
            if not is_damaged and not (_is_record(record) and record["step"] > last_step):
                out.write(line + b"\n")


def _records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    return filter(_is_record, map(_parsed, file))


def _parsed(line: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line.lstrip(b"\0"))
    return None


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("step"), int)
