"""Sets of feature vectors that stay on the disk and are read one part at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dinotrain.inference.embeddings.folder import Embeddings


def row_type(dim: int) -> np.dtype:
    return np.dtype([("id", np.int64), ("vector", np.float32, dim)])


def as_rows(ids: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    rows = np.empty(len(ids), row_type(vectors.shape[1]))
    rows["id"] = ids
    rows["vector"] = vectors
    return rows


def at_unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


@dataclass(frozen=True)
class Vectors:
    """Rows with an `id` and a `vector`. `read(part)` returns one part of them as a structured array."""

    parts: int
    read: Callable[[int], np.ndarray]
    count: int  # the number of rows, or an upper bound that is close to it

    @classmethod
    def of(cls, embeddings: Embeddings, kind: str = "cls", without: np.ndarray | None = None) -> "Vectors":
        """Read stored features at unit length. An image with several views has a row for each view.

        `without` holds the sorted ids of images to leave out.
        """
        left_out = np.zeros(0, np.int64) if without is None else without
        shape = np.load(embeddings.path(kind, 0), mmap_mode="r").shape
        views = shape[1] if len(shape) == 3 else 1

        def read(shard: int) -> np.ndarray:
            ids = embeddings.read("index", shard)
            is_kept = ~is_in_sorted(ids, left_out)
            vectors = embeddings.read(kind, shard)[is_kept].reshape(-1, shape[-1])
            vectors = np.nan_to_num(vectors.astype(np.float32, copy=False))
            return as_rows(ids[is_kept].repeat(views), at_unit_length(vectors))

        images = embeddings.total_count() - len(left_out)
        return cls(embeddings.shards, read, images * views)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read, range(self.parts))


def is_in_sorted(ids: np.ndarray, sorted_ids: np.ndarray) -> np.ndarray:
    """Compute `np.isin(ids, sorted_ids)` without sorting the large second array again."""
    if not len(sorted_ids):
        return np.zeros(len(ids), bool)
    positions = sorted_ids.searchsorted(ids).clip(max=len(sorted_ids) - 1)
    return sorted_ids[positions] == ids
