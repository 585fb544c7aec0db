"""k-means in float64, on points that fit one device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

ITERATIONS = 50
_DISTANCES_AT_ONCE = 1 << 22
_TABULATED = range(1024, 5793)  # points whose distances are kept: fewer gain little, and more take over 256 MiB

Distances = Callable[[Tensor], Tensor]  # from the places of some points to their squared distances from all


def kmeans(
    points: Tensor, k: int, rng: np.random.Generator, iterations: int = ITERATIONS, among: Distances | None = None
) -> Tensor:
    """The centroids, by greedy k-means++ and Lloyd's iterations. An empty cluster keeps its centroid."""
    points = points.double()
    centroids = _seeds(points, k, rng, among)
    owners, distances = assign(points, centroids)
    for iteration in range(1, iterations + 1):
        counts = owners.bincount(minlength=k)[:, None]
        sums = torch.zeros_like(centroids)
        sums.index_put_((owners,), points, accumulate=True)  # in a fixed order on a GPU too
        before, centroids = centroids, torch.where(counts > 0, sums / counts.clamp_min(1), centroids)
        has_moved = (centroids != before).any(1)
        if iteration == iterations or not has_moved.any():
            break
        owners, distances = _reassign(points, centroids, has_moved, owners, distances)
    return centroids


def _reassign(
    points: Tensor, centroids: Tensor, has_moved: Tensor, owners: Tensor, distances: Tensor
) -> tuple[Tensor, Tensor]:
    """As `assign`, given its last result. A point whose centroid has stayed can only go to one that has moved."""
    moved = has_moved.nonzero()[:, 0]
    if 2 * len(moved) > len(centroids):
        return assign(points, centroids)
    places, to_moved = assign(points, centroids[moved])
    rivals = moved[places]
    leaves = (to_moved < distances) | ((to_moved == distances) & (rivals < owners))
    lost = (has_moved[owners] & ~leaves).nonzero()[:, 0]  # no centroid that has moved is nearer than theirs was
    owners, distances = torch.where(leaves, rivals, owners), torch.where(leaves, to_moved, distances)
    owners[lost], distances[lost] = assign(points[lost], centroids)
    return owners, distances


def resampled_kmeans(points: Tensor, k: int, rounds: int, rng: np.random.Generator) -> Tensor:
    """Clustering only each cluster's innermost points spreads centroids over the support, and not with the density."""
    points = points.double()
    kept = round(len(points) / k / 2)
    if not rounds or kept <= 1:
        return kmeans(points, k, rng)
    # Seeding asks for at least two rows for each centroid, in each round.
    pays_for_table = len(points) in _TABULATED and len(points) <= 2 * k * (1 + rounds)
    table = _distance_table(points) if pays_for_table else None
    centroids = kmeans(points, k, rng, among=None if table is None else _looked_up(table))
    for _ in range(rounds):
        owners, distances = (part.cpu().numpy() for part in assign(points, centroids))
        innermost = torch.from_numpy(np.flatnonzero(ranks_within(owners, distances) < kept)).to(points.device)
        centroids = kmeans(points[innermost], k, rng, among=None if table is None else _looked_up(table, innermost))
    return centroids


def assign(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's nearest centroid, and its squared distance from it."""
    lengths, found = centroids.square().sum(1), []
    for part in points.split(max(_DISTANCES_AT_ONCE // len(centroids), 1)):
        part = part.to(centroids)
        distances, owners = torch.addmm(lengths, part, centroids.T, alpha=-2).min(1)
        found.append((owners, distances + part.square().sum(1)))
    return torch.cat([owners for owners, _ in found]), torch.cat([distances for _, distances in found])


def ranks_within(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each item's place, from 0, when its group is sorted by `keys`."""
    order, ranks = np.lexsort((keys, groups)), np.empty(len(groups), dtype=np.int64)
    ranks[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return ranks


def distances_among(points: Tensor) -> Distances:
    lengths = points.square().sum(1)
    return lambda rows: torch.addmm(lengths, points[rows], points.T, alpha=-2).add_(lengths[rows, None]).clamp_min_(0)


def _distance_table(points: Tensor) -> Tensor:
    """One large product is several times as fast as the same rows, a few at a time."""
    return distances_among(points)(torch.arange(len(points), device=points.device))


def _looked_up(table: Tensor, subset: Tensor | None = None) -> Distances:
    if subset is None:
        return lambda rows: table.index_select(0, rows)
    return lambda rows: table.index_select(0, subset[rows]).gather(1, subset.expand(len(rows), -1))


def _seeds(points: Tensor, k: int, rng: np.random.Generator, distances: Distances | None) -> Tensor:
    trials = 2 + int(math.log(k))
    if distances is None:
        pays_for_table = len(points) in _TABULATED and len(points) <= k * trials
        distances = _looked_up(_distance_table(points)) if pays_for_table else distances_among(points)
    chosen = [torch.tensor([rng.integers(len(points))], device=points.device)]
    nearest = distances(chosen[0])[0]
    for draws in torch.from_numpy(rng.random((k - 1, trials))).to(points.device):
        totals = nearest.cumsum(0)
        candidates = torch.searchsorted(totals, draws * totals[-1]).clamp_max_(len(points) - 1)
        options = distances(candidates).clamp_max_(nearest)
        best = options.sum(1).argmin(keepdim=True)
        chosen.append(candidates.index_select(0, best))
        nearest = options.index_select(0, best)[0]
    return points[torch.cat(chosen)]
