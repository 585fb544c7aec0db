"""Partitions a large set of vectors into cells: files of similar vectors, each small enough for memory."""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dinotrain.curate.kmeans import kmeans, nearest_centroids
from dinotrain.curate.vectors import Vectors, row_type
from dinotrain.curate.work import Stream, Work, load_parts
from dinotrain.errors import UserError
from dinotrain.utils.files import naming

_MAX_CHILDREN = 64  # of one split
_MAX_BLOCKS = 256  # of the input, which the ranks share out for the first split
_SAMPLE_PER_CHILD = 128
_SPLIT_ITERATIONS = 10
_ROWS_AT_ONCE = 16_384
_STUCK_SHARE = 0.99  # a split has failed if one child gets more than this share of the rows
_TABLE = "cells"  # the name of the file of `Cells.table`

CellEntry = tuple[str, int, np.ndarray]  # a row of `Cells.table`


@dataclass(frozen=True)
class Cells:
    folder: Path
    table: np.ndarray  # a structured array with the `path`, `count` and `centroid` of each cell

    @classmethod
    def open(cls, folder: Path) -> "Cells":
        """Open the cells that `partition` has finished in `folder`."""
        cells = cls(folder, np.lib.format.open_memmap(folder / f"{_TABLE}.npy", "r"))
        cells.check_complete()
        return cells

    def __len__(self) -> int:
        return len(self.table)

    def read(self, cell: int) -> np.ndarray:
        return np.fromfile(*self._complete_file(cell))

    def check_complete(self) -> None:
        for cell in range(len(self)):
            self._complete_file(cell)

    def _complete_file(self, cell: int) -> tuple[Path, np.dtype]:
        path = self.folder / str(self.table["path"][cell])
        dtype = row_type(self.table["centroid"].shape[1])
        _check_complete(self.folder, [path], dtype, int(self.table["count"][cell]))
        return path, dtype


@dataclass(frozen=True)
class _Node:
    """The rows that have reached one node of the tree of splits."""

    route: tuple[int, ...]  # the child taken at each split from the root
    files: list[Path]
    dtype: np.dtype
    count: int

    @property
    def name(self) -> str:
        return f"branch{self.route[0]}/{hash(self.route) % 2**60:x}"

    def read(self, rows_at_once: int) -> Iterator[np.ndarray]:
        for file in self.files:
            for start in range(0, file.stat().st_size, rows_at_once * self.dtype.itemsize):
                yield np.fromfile(file, self.dtype, rows_at_once, offset=start)


def partition(work: Work, vectors: Vectors, max_rows: int) -> Cells:
    """Split `vectors` by k-means, recursively, until no cell has more than `max_rows` rows.

    Every rank must call this. Ranks share out the first split by blocks of the input, and the later ones by branch.
    """
    dtype = vectors.read(0).dtype
    blocks = np.array_split(np.arange(vectors.parts), min(vectors.parts, _MAX_BLOCKS))
    block_folders = [work.folder / f"block{block}" for block in range(len(blocks))]
    centroids = work.compute_once("root", lambda: _fit_split(work, vectors, vectors.count, max_rows, route=()))
    table_type = [("path", "U64"), ("count", np.int64), ("centroid", np.float32, centroids.shape[1])]

    def scatter_block(block: int) -> np.ndarray:
        parts = map(vectors.read, blocks[block].tolist())
        return _scatter(work, parts, centroids, block_folders[block].name)

    counts_by_block = work.compute_parts("scatter", len(blocks), scatter_block)
    counts = np.sum(list(load_parts(counts_by_block)), axis=0)

    def grow_branch(child: int) -> np.ndarray:
        _empty_folder(work, f"branch{child}")
        files = [folder / str(child) for folder in block_folders if (folder / str(child)).exists()]
        node = _Node((child,), files, dtype, int(counts[child]))
        _check_complete(work.folder, files, dtype, node.count)
        return np.array(list(_split_into_cells(work, node, max_rows)), table_type)

    branches = work.compute_parts("branches", len(centroids), grow_branch)

    def join_branches() -> np.ndarray:
        for folder in block_folders:
            shutil.rmtree(folder, ignore_errors=True)
        return np.concatenate(list(load_parts(branches)))

    return Cells(work.folder, work.compute_once(_TABLE, join_branches))


def append_to_buckets(folder: Path, rows: np.ndarray, buckets: np.ndarray) -> None:
    """Append each row to the file in `folder` that is named after the row's bucket."""
    order = buckets.argsort(kind="stable")
    names, starts = np.unique(buckets[order], return_index=True)
    for name, bucket_rows in zip(names, np.split(rows[order], starts[1:]), strict=False):
        path = folder / str(name)
        with naming(path), path.open("ab") as file:
            file.write(bucket_rows.data)


def _split_into_cells(work: Work, node: _Node, max_rows: int) -> Iterator[CellEntry]:
    if node.count <= max_rows:
        yield from _write_cells(work, node, max_rows)
        return
    centroids = _fit_split(work, node.read(_ROWS_AT_ONCE), node.count, max_rows, node.route)
    counts = _scatter(work, node.read(_ROWS_AT_ONCE), centroids, node.name)
    for number, count in enumerate(counts.tolist()):
        child = _Node((*node.route, number), [work.folder / node.name / str(number)], node.dtype, count)
        if count > _STUCK_SHARE * node.count:  # k-means cannot tell these rows apart
            yield from _write_cells(work, child, max_rows)
        else:
            yield from _split_into_cells(work, child, max_rows)
    shutil.rmtree(work.folder / node.name)


def _write_cells(work: Work, node: _Node, max_rows: int) -> Iterator[CellEntry]:
    """Write a node as one cell. If it has too many rows for that, cut it up in the order of its rows."""
    if not node.count:
        return
    cells: Iterable[np.ndarray] = node.read(max_rows)
    if node.count <= max_rows:
        cells = [np.concatenate(list(cells))]
    for number, rows in enumerate(cells):
        name = f"{node.name}.{number}"
        path = work.folder / name
        with naming(path):
            path.write_bytes(rows.data)
        yield name, len(rows), rows["vector"].mean(0, np.float64)


def _fit_split(
    work: Work, parts: Iterable[np.ndarray], count: int, max_rows: int, route: tuple[int, ...]
) -> np.ndarray:
    """Return the centroids of a node's children, from k-means on a sample of its rows."""
    children = 1
    if count > max_rows:
        children = min(math.ceil(3 * count / (2 * max_rows)), _MAX_CHILDREN)  # cells come out two thirds full
    rng = work.rng(Stream.PARTITION, len(route), *route)
    share = max(children, 8) * _SAMPLE_PER_CHILD / max(count, 1)
    sample = np.concatenate([rows["vector"][rng.random(len(rows)) < share] for rows in parts])
    points = torch.from_numpy(sample).to(work.device)
    return kmeans(points, min(children, len(sample)), rng, _SPLIT_ITERATIONS).cpu().numpy()


def _scatter(work: Work, parts: Iterable[np.ndarray], centroids: np.ndarray, folder_name: str) -> np.ndarray:
    """Write each row to the file of its nearest centroid, and return the number of rows in each file."""
    folder = _empty_folder(work, folder_name)
    counts = np.zeros(len(centroids), np.int64)
    device_centroids = torch.tensor(centroids).to(work.device)
    for rows in parts:
        if not len(rows):
            continue
        nearest, _ = nearest_centroids(torch.from_numpy(rows["vector"].copy()), device_centroids)
        buckets = nearest.cpu().numpy()
        append_to_buckets(folder, rows, buckets)
        counts += np.bincount(buckets, minlength=len(counts))
    return counts


def _empty_folder(work: Work, name: str) -> Path:
    """Create a subfolder, without whatever an interrupted job left in it."""
    shutil.rmtree(work.folder / name, ignore_errors=True)
    return work.within(name).folder


def _check_complete(folder: Path, files: list[Path], dtype: np.dtype, count: int) -> None:
    """These files are not flushed one by one, so a machine's crash may have truncated them."""
    size = sum(path.stat().st_size for path in files if path.exists())
    if size != count * dtype.itemsize:
        raise UserError(f"files in {folder} are missing or cut short; delete that folder, and run the command again")
