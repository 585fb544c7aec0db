"""Choosing images that are far apart, and even over the top clusters of several hierarchies at once."""

import numpy as np
import torch
from torch import Tensor

from dinotrain.curate.kmeans import distances_among
from dinotrain.utils.terminal import progress

_BANDWIDTH = 0.25  # of the Gaussian kernel, as a share of the mean squared distance between two images
_SAMPLED = 256  # images from which the kernel's mean is estimated


def spread(points: Tensor, tops: Tensor, size: int, rng: np.random.Generator) -> np.ndarray:
    """The places of `size` of `points` [N, D], rising. `tops` [hierarchies, N] has each point's top clusters.

    Kernel herding: each next point is the one least like those taken. Likeness is a Gaussian kernel plus the share
    of hierarchies that put both points in one cluster, each divided by its mean so that they count the same.
    """
    if size == len(points):
        return np.arange(size)
    order = torch.from_numpy(rng.permutation(len(points))).to(points.device)  # so chance decides the start, and ties
    points, tops = points[order].double(), tops[:, order]
    distances = distances_among(points)
    width = (2 * _BANDWIDTH * points.var(0, correction=0).sum()).clamp_min(1e-12)

    def kernel(rows: Tensor) -> Tensor:
        return distances(rows).div_(-width).exp_()

    mean_kernel = kernel(torch.arange(min(_SAMPLED, len(points)), device=points.device)).mean()
    mean_shared = torch.stack([(one.bincount().double() / len(points)).square().sum() for one in tops]).sum()
    likeness = points.new_zeros(len(points))
    for _ in progress(range(size), "balance: spreading", " images"):
        taken = likeness.argmin()[None]
        likeness += kernel(taken)[0] / mean_kernel + (tops == tops[:, taken]).sum(0) / mean_shared
        likeness.index_fill_(0, taken, torch.inf)
    return np.sort(order[likeness.isinf()].cpu().numpy())
