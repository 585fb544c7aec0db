"""Sets of vectors that stay on the disk, and their division into cells of like ones that each fit in memory."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dinotrain.curate.kmeans import assign, kmeans
from dinotrain.curate.work import Work, loaded
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.utils.files import naming

_MOST_CHILDREN, _MOST_BLOCKS, _SAMPLE_PER_CHILD, _ROWS_AT_ONCE = 64, 256, 128, 16_384
_CELL = [("path", "U64"), ("count", np.int64)]


def row_type(dim: int) -> np.dtype:
    return np.dtype([("id", np.int64), ("vector", np.float32, dim)])


def as_rows(ids: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    rows = np.empty(len(ids), row_type(vectors.shape[1]))
    rows["id"], rows["vector"] = ids, vectors
    return rows


@dataclass(frozen=True)
class Vectors:
    """Rows with an `id` and a `vector`, in parts."""

    parts: int
    read: Callable[[int], np.ndarray]
    count: int  # or somewhat more

    @classmethod
    def of(cls, embeddings: Embeddings, kind: str = "cls", without: np.ndarray | None = None) -> "Vectors":
        """Of length 1. An image with several views has a row for each. `without` is sorted."""

        def read(shard: int) -> np.ndarray:
            ids, vectors = embeddings.read("index", shard), embeddings.read(kind, shard)
            kept = np.ones(len(ids), bool) if without is None else ~among(ids, without)
            views = vectors.shape[1] if vectors.ndim == 3 else 1
            vectors = np.nan_to_num(vectors[kept].reshape(-1, vectors.shape[-1]).astype(np.float32, copy=False))
            return as_rows(
                ids[kept].repeat(views), vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
            )

        shape = np.load(embeddings.path(kind, 0), mmap_mode="r").shape
        images = sum(map(embeddings.count, range(embeddings.shards))) - (0 if without is None else len(without))
        return cls(embeddings.shards, read, images * (shape[1] if len(shape) == 3 else 1))

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read, range(self.parts))


def among(ids: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """`np.isin`, without sorting the large side again."""
    return (
        rising[rising.searchsorted(ids).clip(max=len(rising) - 1)] == ids if len(rising) else np.zeros(len(ids), bool)
    )


@dataclass(frozen=True)
class Cells:
    folder: Path
    table: np.ndarray  # a path, count and centroid for each

    def __len__(self) -> int:
        return len(self.table)

    def read(self, cell: int) -> np.ndarray:
        path, kind = self.folder / str(self.table["path"][cell]), row_type(self.table["centroid"].shape[1])
        _check_count(self.folder, [path], kind, int(self.table["count"][cell]))
        return np.fromfile(path, kind)


def _check_count(folder: Path, files: list[Path], kind: np.dtype, count: int) -> None:
    """These files are not flushed one by one, so a node's crash may have cut them."""
    if sum(path.stat().st_size for path in files if path.exists()) != count * kind.itemsize:
        raise UserError(f"files in {folder} are missing or cut short; delete that folder, and run the command again")


def partition(work: Work, vectors: Vectors, most: int) -> Cells:
    """Splits by k-means, again and again, until no cell has over `most` rows. Every rank calls it.

    Ranks share out the first split by blocks of the input, and the later ones by branch.
    """
    kind, blocks = vectors.read(0).dtype, np.array_split(np.arange(vectors.parts), min(vectors.parts, _MOST_BLOCKS))
    centroids = work.once("root", lambda: _split_by(work, vectors, vectors.count, most, ()))

    def scatter_block(block: int) -> np.ndarray:
        return _scatter(work, map(vectors.read, blocks[block].tolist()), centroids, f"block{block}")

    counts = np.sum(list(loaded(work.units("scatter", len(blocks), scatter_block))), axis=0)

    def grow_branch(child: int) -> np.ndarray:
        shutil.rmtree(work.folder / f"branch{child}", ignore_errors=True)
        work.within(f"branch{child}")
        files = [path for block in range(len(blocks)) if (path := work.folder / f"block{block}/{child}").exists()]
        _check_count(work.folder, files, kind, int(counts[child]))
        cells = list(_cells(work, files, kind, int(counts[child]), most, (child,)))
        return np.array(cells, [*_CELL, ("centroid", np.float32, centroids.shape[1])])

    branches = work.units("branches", len(centroids), grow_branch)

    def finish() -> np.ndarray:
        for block in range(len(blocks)):
            shutil.rmtree(work.folder / f"block{block}", ignore_errors=True)
        return np.concatenate(list(loaded(branches)))

    return Cells(work.folder, work.once("cells", finish))


def _cells(
    work: Work, files: list[Path], kind: np.dtype, count: int, most: int, place: tuple[int, ...], is_stuck: bool = False
) -> Iterator[tuple[str, int, np.ndarray]]:
    def pieces(size: int) -> Iterator[np.ndarray]:
        for file in files:
            for start in range(0, file.stat().st_size, size * kind.itemsize):
                yield np.fromfile(file, kind, size, offset=start)

    name = f"branch{place[0]}/{hash(place) % 2**60:x}"
    if count <= most or is_stuck:  # rows that k-means cannot tell apart are cut up as they come
        for number, rows in enumerate(
            pieces(most) if count > most else [np.concatenate(list(pieces(most)))] if count else []
        ):
            with naming(path := work.folder / f"{name}.{number}"):
                path.write_bytes(rows.data)
            yield f"{name}.{number}", len(rows), rows["vector"].mean(0, np.float64)
        return
    centroids = _split_by(work, pieces(_ROWS_AT_ONCE), count, most, place)
    for child, own in enumerate(_scatter(work, pieces(_ROWS_AT_ONCE), centroids, name).tolist()):
        if own:
            yield from _cells(
                work, [work.folder / name / str(child)], kind, own, most, (*place, child), own > 0.99 * count
            )
    shutil.rmtree(work.folder / name)


def _split_by(work: Work, parts: Iterable[np.ndarray], count: int, most: int, place: tuple[int, ...]) -> np.ndarray:
    """Centroids, from a sample."""
    children, rng = (
        1 if count <= most else min(-(-3 * count // (2 * most)), _MOST_CHILDREN),
        work.rng(0, len(place), *place),
    )
    share = max(children, 8) * _SAMPLE_PER_CHILD / max(count, 1)
    sample = np.concatenate([rows["vector"][rng.random(len(rows)) < share] for rows in parts])
    return kmeans(torch.from_numpy(sample).to(work.device), min(children, len(sample)), rng, 10).cpu().numpy()


def _scatter(work: Work, parts: Iterable[np.ndarray], centroids: np.ndarray, name: str) -> np.ndarray:
    """Into a file for each centroid. Returns their counts."""
    shutil.rmtree(work.folder / name, ignore_errors=True)
    folder, counts, on_device = (
        work.within(name).folder,
        np.zeros(len(centroids), np.int64),
        torch.tensor(centroids).to(work.device),
    )
    for rows in filter(len, parts):
        owners = assign(torch.from_numpy(rows["vector"].copy()), on_device)[0].cpu().numpy()
        append_by_owner(folder, rows, owners)
        counts += np.bincount(owners, minlength=len(counts))
    return counts


def append_by_owner(folder: Path, rows: np.ndarray, owners: np.ndarray) -> None:
    order = owners.argsort(kind="stable")
    names, starts = np.unique(owners[order], return_index=True)
    for name, own in zip(names, np.split(rows[order], starts[1:]), strict=False):
        with naming(path := folder / str(name)), path.open("ab") as file:
            file.write(own.data)
