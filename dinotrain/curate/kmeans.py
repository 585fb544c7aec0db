"""k-means in float64, for points that fit on one device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

ITERATIONS = 50
_DISTANCES_AT_ONCE = 1 << 22
# For this many points, a table of all distances is kept. Fewer points gain little, and more take over 256 MiB.
_TABULATED = range(1024, 5793)

# Maps the indices of some points to their squared distances from all points.
Distances = Callable[[Tensor], Tensor]


def kmeans(
    points: Tensor,
    k: int,
    rng: np.random.Generator,
    iterations: int = ITERATIONS,
    point_distances: Distances | None = None,
) -> Tensor:
    """Return the centroids from greedy k-means++ and Lloyd's iterations. An empty cluster keeps its centroid."""
    points = points.double()
    centroids = _kmeans_plus_plus(points, k, rng, point_distances)
    labels, distances = nearest_centroids(points, centroids)
    for iteration in range(1, iterations + 1):
        counts = labels.bincount(minlength=k)[:, None]
        sums = torch.zeros_like(centroids)
        sums.index_put_((labels,), points, accumulate=True)  # this adds in a fixed order on a GPU too
        previous = centroids
        centroids = torch.where(counts > 0, sums / counts.clamp_min(1), previous)
        has_moved = (centroids != previous).any(1)
        if iteration == iterations or not has_moved.any():
            break
        labels, distances = _reassign(points, centroids, has_moved, labels, distances)
    return centroids


def resampled_kmeans(points: Tensor, k: int, rounds: int, rng: np.random.Generator) -> Tensor:
    """Run k-means, and then `rounds` more times on only the innermost points of each cluster.

    The centroids then cover the data's support evenly, where plain k-means would follow its density.
    """
    points = points.double()
    kept_per_cluster = round(len(points) / k / 2)
    if not rounds or kept_per_cluster <= 1:
        return kmeans(points, k, rng)
    # In each round, k-means++ asks for at least two rows of distances for each centroid.
    table = _distance_table(points, rows_needed=2 * k * (1 + rounds))
    centroids = kmeans(points, k, rng, point_distances=_table_lookup(table))
    for _ in range(rounds):
        labels, distances = nearest_centroids(points, centroids)
        ranks = ranks_within(labels.cpu().numpy(), distances.cpu().numpy())
        innermost = torch.from_numpy(np.flatnonzero(ranks < kept_per_cluster)).to(points.device)
        centroids = kmeans(points[innermost], k, rng, point_distances=_table_lookup(table, innermost))
    return centroids


def nearest_centroids(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each point's nearest centroid, and its squared distance from that centroid."""
    squared_lengths = centroids.square().sum(1)
    labels = []
    distances = []
    for part in points.split(max(_DISTANCES_AT_ONCE // len(centroids), 1)):
        part = part.to(centroids)
        nearest = torch.addmm(squared_lengths, part, centroids.T, alpha=-2).min(1)
        labels.append(nearest.indices)
        distances.append(nearest.values + part.square().sum(1))
    return torch.cat(labels), torch.cat(distances)


def ranks_within(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each item's position, from 0, when its group is sorted by `keys`."""
    order = np.lexsort((keys, groups))
    group_starts = groups[order].searchsorted(groups[order])
    ranks = np.empty(len(groups), dtype=np.int64)
    ranks[order] = np.arange(len(groups)) - group_starts
    return ranks


def distances_among(points: Tensor) -> Distances:
    squared_lengths = points.square().sum(1)

    def distances(rows: Tensor) -> Tensor:
        partial = torch.addmm(squared_lengths, points[rows], points.T, alpha=-2)
        return partial.add_(squared_lengths[rows, None]).clamp_min_(0)

    return distances


def _reassign(
    points: Tensor, centroids: Tensor, has_moved: Tensor, labels: Tensor, distances: Tensor
) -> tuple[Tensor, Tensor]:
    """Update the last result of `nearest_centroids`.

    A point whose centroid has stayed can only go to one that has moved.
    """
    moved = has_moved.nonzero()[:, 0]
    if 2 * len(moved) > len(centroids):
        return nearest_centroids(points, centroids)
    nearest_moved, moved_distances = nearest_centroids(points, centroids[moved])
    rivals = moved[nearest_moved]
    switches = (moved_distances < distances) | ((moved_distances == distances) & (rivals < labels))
    # If a point's centroid has moved off and no moved centroid is nearer than it was, any centroid may be nearest.
    undecided = (has_moved[labels] & ~switches).nonzero()[:, 0]
    labels = torch.where(switches, rivals, labels)
    distances = torch.where(switches, moved_distances, distances)
    labels[undecided], distances[undecided] = nearest_centroids(points[undecided], centroids)
    return labels, distances


def _distance_table(points: Tensor, rows_needed: int) -> Tensor | None:
    """Return all squared distances, or None if computing `rows_needed` rows on demand is cheaper.

    One large matrix product is several times as fast as the same rows computed a few at a time.
    """
    if len(points) not in _TABULATED or len(points) > rows_needed:
        return None
    return distances_among(points)(torch.arange(len(points), device=points.device))


def _table_lookup(table: Tensor | None, subset: Tensor | None = None) -> Distances | None:
    """Read distances from `table`, if there is one: those among all points, or among the points in `subset`."""
    if table is None:
        return None
    if subset is None:
        return lambda rows: table.index_select(0, rows)
    return lambda rows: table.index_select(0, subset[rows]).gather(1, subset.expand(len(rows), -1))


def _kmeans_plus_plus(points: Tensor, k: int, rng: np.random.Generator, distances: Distances | None) -> Tensor:
    """Choose initial centroids. Each step draws a few candidates, and keeps the one that lowers the inertia most."""
    candidates_per_step = 2 + int(math.log(k))
    if distances is None:
        table = _distance_table(points, rows_needed=k * candidates_per_step)
        distances = _table_lookup(table) or distances_among(points)
    chosen = [torch.tensor([rng.integers(len(points))], device=points.device)]
    nearest = distances(chosen[0])[0]  # each point's squared distance from the centroids chosen so far
    for draws in torch.from_numpy(rng.random((k - 1, candidates_per_step))).to(points.device):
        totals = nearest.cumsum(0)
        candidates = torch.searchsorted(totals, draws * totals[-1]).clamp_max_(len(points) - 1)
        nearest_by_candidate = distances(candidates).clamp_max_(nearest)
        best = nearest_by_candidate.sum(1).argmin(keepdim=True)
        chosen.append(candidates.index_select(0, best))
        nearest = nearest_by_candidate.index_select(0, best)[0]
    return points[torch.cat(chosen)]
