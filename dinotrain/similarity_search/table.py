"""The table that `search` writes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dinotrain.errors import UserError
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.utils.spreadsheets import key_cell

COLUMNS = ("query", "rank", "key", "similarity")
_HEADER = ",".join(COLUMNS).encode() + b"\r\n"
_KEYS_AT_ONCE = 1 << 17

Hit = tuple[str, int, str, str]


def table_path(out: str) -> Path:
    """Checks that a table at `out` would overwrite only one that `search` wrote."""
    path = Path(out).expanduser()
    if path.is_dir():
        raise UserError(f"out={out} is a folder; give a file, such as {path / 'hits.csv'}")
    if path.suffix.lower() != ".csv":
        raise UserError(f"out={out} must end in .csv")
    if os.path.lexists(path) and not _is_replaceable(path):
        raise UserError(f"out={out} exists, and is not a table that `search` wrote; delete it or choose another")
    return path


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) in (_HEADER, b"")


def hit_rows(
    query_keys: Sequence[str], pool: FinishedFeatures, similarities: np.ndarray, pool_rows: np.ndarray
) -> Iterator[Hit]:
    """Yields the rows of the table. `similarities` and `pool_rows` are [queries, k]."""
    queries_at_once = max(_KEYS_AT_ONCE // pool_rows.shape[1], 1)
    for start in range(0, len(query_keys), queries_at_once):
        part = slice(start, start + queries_at_once)
        keys = pool.look_up("keys", pool_rows[part]).tolist()
        cosines = similarities[part].clip(-1, 1).tolist()  # Rounding can take a cosine just past 1.
        for query, hit_keys, hit_cosines in zip(query_keys[part], keys, cosines, strict=True):
            query_cell = key_cell(query)
            for rank, (key, cosine) in enumerate(zip(hit_keys, hit_cosines, strict=True), 1):
                yield query_cell, rank, key_cell(key), f"{cosine:.6f}"
