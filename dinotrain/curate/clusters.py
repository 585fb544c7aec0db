"""Clusters a set of vectors of any size by k-means, and draws members from the clusters."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dinotrain.curate.cells import partition
from dinotrain.curate.kmeans import nearest_centroids, ranks_within, resampled_kmeans
from dinotrain.curate.vectors import Vectors, as_rows
from dinotrain.curate.work import Stream, Work, load_parts


@dataclass(frozen=True)
class Level:
    """One level of a hierarchy of clusters. It stays on the disk in parts, so no rank holds all of it."""

    size: int
    centroids: Vectors
    members: list[Path]  # for each cell, an array [2, points] of the members' ids and their clusters

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Count the members of each cluster. With `weights`, which are indexed by id, sum the members' weights."""
        counts = np.zeros(self.size, np.int64)
        for ids, clusters in load_parts(self.members):
            np.add.at(counts, clusters, 1 if weights is None else weights[ids])
        return counts

    def all_members(self) -> np.ndarray:
        """Load all ids and their clusters as one array [2, points]. Use this only for a small level."""
        return np.concatenate(list(load_parts(self.members)), axis=1)

    def members_by_cluster(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each cluster that has members, with their ids."""
        for ids, clusters in load_parts(self.members):
            order = clusters.argsort(kind="stable")
            nonempty, starts = np.unique(clusters[order], return_index=True)
            yield from zip(nonempty.tolist(), np.split(ids[order], starts[1:]), strict=True)

    def draw(self, quotas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw `quotas[cluster]` random members of each cluster. Return their ids and clusters as [2, drawn]."""
        parts = []
        for ids, clusters in load_parts(self.members):
            is_drawn = ranks_within(clusters, rng.random(len(ids))) < quotas[clusters]
            parts.append(np.stack([ids[is_drawn], clusters[is_drawn]]))
        return np.concatenate(parts, axis=1)


def cluster(work: Work, points: Vectors, size: int, split_size: int, resamplings: int) -> Level:
    """Group `points` into `size` clusters. Every rank must call this.

    More than `split_size` points are first partitioned into cells, and each cell is then clustered by itself.
    """
    cells = partition(work.within("coarse"), points, split_size)
    cluster_counts = _clusters_per_cell(size, np.array(cells.table["count"]))
    starts = np.cumsum([0, *cluster_counts])  # the number of each cell's first cluster

    def find_centroids(cell: int) -> np.ndarray:
        vectors = torch.from_numpy(cells.read(cell)["vector"].copy()).to(work.device)
        rng = work.rng(Stream.KMEANS, size, cell)
        centroids = resampled_kmeans(vectors, int(cluster_counts[cell]), resamplings, rng)
        return as_rows(np.arange(starts[cell], starts[cell + 1]), centroids.cpu().numpy())

    centroid_files = work.compute_parts("k-means", len(cells), find_centroids)
    all_centroids = Vectors(len(cells), lambda cell: np.load(centroid_files[cell]), int(starts[-1]))

    def find_members(cell: int) -> np.ndarray:
        rows = cells.read(cell)
        centroids = torch.from_numpy(all_centroids.read(cell)["vector"].astype(np.float64))
        labels, _ = nearest_centroids(torch.from_numpy(rows["vector"].copy()), centroids.to(work.device))
        return np.stack([rows["id"], starts[cell] + labels.cpu().numpy()])

    member_files = work.compute_parts("members", len(cells), find_members)
    return Level(all_centroids.count, all_centroids, member_files)


def share_out(budget: int, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Divide `budget` equally among clusters, as far as their `sizes` allow. Random clusters get the remainder."""
    sorted_sizes = np.sort(sizes)
    if budget >= sorted_sizes.sum():
        return sizes.copy()
    sum_of_smaller = np.cumsum(sorted_sizes) - sorted_sizes
    clusters_left = np.arange(len(sizes), 0, -1)
    first_capped = np.argmax(sum_of_smaller + sorted_sizes * clusters_left > budget)  # it cannot be taken whole
    cap = (budget - sum_of_smaller[first_capped]) // clusters_left[first_capped]
    quotas = np.minimum(sizes, cap)
    with_room = np.flatnonzero(sizes > quotas)
    quotas[rng.choice(with_room, budget - quotas.sum(), replace=False)] += 1
    return quotas


def _clusters_per_cell(size: int, counts: np.ndarray) -> np.ndarray:
    """Divide `size` clusters among cells with `counts` points. Each cell gets at least one.

    A cell's share grows with the square root of its count, so that a crowded cell does not get all clusters.
    """
    roots = np.sqrt(counts)

    def shares_at(scale: float) -> np.ndarray:
        return np.clip(np.floor(scale * roots), 1, counts)

    # Bisect for the largest scale whose shares do not exceed `size`.
    low = 0.0
    high = float(counts.max())
    for _ in range(64):
        middle = (low + high) / 2
        if shares_at(middle).sum() <= size:
            low = middle
        else:
            high = middle
    shares = shares_at(low).astype(np.int64)
    remainder = max(size - shares.sum(), 0)
    shares[np.flatnonzero(shares < counts)[:remainder]] += 1
    return shares
