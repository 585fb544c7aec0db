"""Kernel herding, which `balance.sampling=spread` uses to choose images that are unlike each other."""

import numpy as np
import torch
from torch import Tensor

from dinotrain.curate.kmeans import distances_among
from dinotrain.utils.terminal import progress

_BANDWIDTH = 0.25  # of the Gaussian kernel, as a share of the mean squared distance between two images
_SAMPLED = 256  # the number of images from which the kernel's mean is estimated


def kernel_herding(points: Tensor, top_clusters: Tensor, size: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `size` of `points` [N, D], and return their sorted indices.

    Each next point is the one least similar to those already taken. Similarity is a Gaussian kernel plus the number
    of hierarchies that put both points in one cluster. Each term is divided by its mean, so that they count the same.
    `top_clusters` [hierarchies, N] holds each point's cluster on the top level of each hierarchy.
    """
    count = len(points)
    if size == count:
        return np.arange(size)
    order = torch.from_numpy(rng.permutation(count)).to(points.device)  # chance decides the first point, and ties
    points = points[order].double()
    top_clusters = top_clusters[:, order]
    distances = distances_among(points)
    width = (2 * _BANDWIDTH * points.var(0, correction=0).sum()).clamp_min(1e-12)

    def kernel(rows: Tensor) -> Tensor:
        return distances(rows).div_(-width).exp_()

    mean_kernel = kernel(torch.arange(min(_SAMPLED, count), device=points.device)).mean()
    cluster_shares = [clusters.bincount().double() / count for clusters in top_clusters]
    mean_shared = torch.stack([shares.square().sum() for shares in cluster_shares]).sum()
    similarity = points.new_zeros(count)  # to the points taken so far; infinite for those points themselves
    for _ in progress(range(size), "balance: spreading", " images"):
        taken = similarity.argmin()[None]
        shared_clusters = (top_clusters == top_clusters[:, taken]).sum(0)
        similarity += kernel(taken)[0] / mean_kernel + shared_clusters / mean_shared
        similarity.index_fill_(0, taken, torch.inf)
    return np.sort(order[similarity.isinf()].cpu().numpy())
