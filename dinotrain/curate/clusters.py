"""One level of k-means over a set of any size, and drawing members from its clusters."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dinotrain.curate.kmeans import assign, ranks_within, resampled_kmeans
from dinotrain.curate.vectors import Vectors, as_rows, partition
from dinotrain.curate.work import Work, loaded


@dataclass(frozen=True)
class Level:
    """Its centroids stay on the disk, by coarse cluster, so that no rank holds all of them."""

    size: int
    centroids: Vectors
    members: list[Path]  # [2, points]: ids and their clusters, for each coarse cluster

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Members in each cluster; or the sum of their `weights`, which are by id."""
        counts = np.zeros(self.size, np.int64)
        for ids, clusters in loaded(self.members):
            np.add.at(counts, clusters, 1 if weights is None else weights[ids])
        return counts

    def all_members(self) -> np.ndarray:
        """[2, points] in one piece, so only for a level that is small."""
        return np.concatenate(list(loaded(self.members)), axis=1)

    def families(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each cluster that has members, and their ids."""
        for ids, clusters in loaded(self.members):
            order = clusters.argsort(kind="stable")
            names, starts = np.unique(clusters[order], return_index=True)
            yield from zip(names.tolist(), np.split(ids[order], starts[1:]), strict=True)

    def draw(self, quotas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """[2, drawn]: so many members of each cluster at random, and their clusters."""
        parts = []
        for ids, clusters in loaded(self.members):
            is_drawn = ranks_within(clusters, rng.random(len(ids))) < quotas[clusters]
            parts.append(np.stack([ids[is_drawn], clusters[is_drawn]]))
        return np.concatenate(parts, axis=1)


def cluster(work: Work, points: Vectors, size: int, split_size: int, resamplings: int) -> Level:
    """Every rank calls it. Over `split_size` points are first split into coarse clusters, each then clustered alone."""
    cells = partition(work.within("coarse"), points, split_size)
    shares = _shares(size, np.array(cells.table["count"]))
    firsts = np.cumsum([0, *shares])

    def find_centroids(cell: int) -> np.ndarray:
        vectors = torch.from_numpy(cells.read(cell)["vector"].copy()).to(work.device)
        centroids = resampled_kmeans(vectors, int(shares[cell]), resamplings, work.rng(1, size, cell))
        return as_rows(np.arange(firsts[cell], firsts[cell + 1]), centroids.cpu().numpy())

    files = work.units("k-means", len(cells), find_centroids)

    def find_members(cell: int) -> np.ndarray:
        rows, centroids = cells.read(cell), torch.from_numpy(np.load(files[cell])["vector"].astype(np.float64))
        owners, _ = assign(torch.from_numpy(rows["vector"].copy()), centroids.to(work.device))
        return np.stack([rows["id"], firsts[cell] + owners.cpu().numpy()])

    centroids = Vectors(len(files), lambda cell: np.load(files[cell]), int(firsts[-1]))
    return Level(centroids.count, centroids, work.units("members", len(cells), find_members))


def share_out(budget: int, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same for each, as far as its size allows, and the remainder one each to some at random."""
    rising = np.sort(sizes)
    if budget >= rising.sum():
        return sizes.copy()
    below, left = np.cumsum(rising) - rising, np.arange(len(sizes), 0, -1)
    first = np.argmax(below + rising * left > budget)  # the smallest that cannot be taken whole
    quotas = np.minimum(sizes, (budget - below[first]) // left[first])
    quotas[rng.choice(np.flatnonzero(sizes > quotas), budget - quotas.sum(), replace=False)] += 1
    return quotas


def _shares(size: int, counts: np.ndarray) -> np.ndarray:
    """Clusters for each coarse one: by the root of its count, so that a crowded one does not get all; at least one."""
    low, high, roots = 0.0, float(counts.max()), np.sqrt(counts)
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(np.floor(middle * roots), 1, counts).sum() <= size else (low, middle)
    shares = np.clip(np.floor(low * roots), 1, counts).astype(np.int64)
    shares[np.flatnonzero(shares < counts)[: max(size - shares.sum(), 0)]] += 1
    return shares
