"""k-means in float64, on points that fit one device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

ITERATIONS = 50
_DISTANCES_AT_ONCE = 1 << 22


def kmeans(points: Tensor, k: int, rng: np.random.Generator, iterations: int = ITERATIONS) -> Tensor:
    """The centroids, by greedy k-means++ and Lloyd's iterations. An empty cluster keeps its centroid."""
    points = points.double()
    centroids, before = _seeds(points, k, rng), None
    for _ in range(iterations):
        owners, _ = assign(points, centroids)
        if before is not None and torch.equal(owners, before):
            break
        counts, before = owners.bincount(minlength=k)[:, None], owners
        sums = torch.zeros_like(centroids).index_put_(
            (owners,), points, accumulate=True
        )  # in a fixed order on a GPU too
        centroids = torch.where(counts > 0, sums / counts.clamp_min(1), centroids)
    return centroids


def resampled_kmeans(points: Tensor, k: int, rounds: int, rng: np.random.Generator) -> Tensor:
    """Clustering only each cluster's innermost points spreads centroids over the support, and not with the density."""
    points = points.double()
    centroids, kept = kmeans(points, k, rng), round(len(points) / k / 2)
    for _ in range(rounds if kept > 1 else 0):
        owners, distances = (part.cpu().numpy() for part in assign(points, centroids))
        innermost = ranks_within(owners, distances) < kept
        centroids = kmeans(points[torch.from_numpy(innermost)], k, rng)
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


def distances_among(points: Tensor) -> Callable[[Tensor], Tensor]:
    """For the places of some of `points`, their squared distances from all."""
    lengths = points.square().sum(1)
    return lambda rows: torch.addmm(lengths, points[rows], points.T, alpha=-2).add_(lengths[rows, None]).clamp_min_(0)


def _seeds(points: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    distances = distances_among(points)
    chosen = [torch.tensor([rng.integers(len(points))], device=points.device)]
    nearest = distances(chosen[0])[0]
    for draws in torch.from_numpy(rng.random((k - 1, 2 + int(math.log(k))))).to(points.device):
        totals = nearest.cumsum(0)
        candidates = torch.searchsorted(totals, draws * totals[-1]).clamp_max_(len(points) - 1)
        options = torch.minimum(distances(candidates), nearest)
        best = options.sum(1).argmin(keepdim=True)
        chosen.append(candidates[best])
        nearest = options[best][0]
    return points[torch.cat(chosen)]
