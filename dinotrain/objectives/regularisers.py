"""KoLeo and its alternatives, which spread out the features of a group of images.

Each takes tensors of shape [views, images, width], and returns a mean over the two global views.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.models.head import l2_normalise
from dinotrain.plugins.base import Loss

SIGREG_DIRECTIONS = 1024  # random directions that the features are projected on
SIGREG_POINTS = 17  # points at which the characteristic functions are compared
SIGREG_REACH = 5.0  # those points lie within this distance of 0


def koleo_loss(cls: Tensor) -> Tensor:
    """Pushes each CLS feature away from its nearest neighbour in the same view."""
    points = l2_normalise(cls, eps=1e-8)
    with torch.no_grad():
        # Distances come from differences. Early on all dot products round to 1, and rounding would pick the neighbour.
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        nearest = distances.argmin(-1, keepdim=True)
    gaps = torch.linalg.vector_norm(points - points.take_along_dim(nearest, dim=1) + 1e-8, dim=-1)
    return -(gaps + 1e-8).log().mean()


class KoLeo(Loss):
    def __call__(self, cls: Tensor) -> Tensor:
        return koleo_loss(cls)


@dataclass
class KernelDensity(Loss):
    """The log of a kernel density estimate with a von Mises-Fisher kernel of concentration `kappa`.

    Unlike KoLeo, this term stays bounded where two images are alike, as tiles often are.
    """

    kappa: float

    def __call__(self, cls: Tensor) -> Tensor:
        points = F.normalize(cls, dim=-1)
        return (self.kappa * points @ points.mT).logsumexp(-1).mean()


class SIGReg(Loss):
    """The Epps-Pulley statistic against a standard normal, along random directions (Balestriero and LeCun, 2025)."""

    def __call__(self, bottleneck: Tensor, generator: torch.Generator) -> Tensor:
        device = bottleneck.device
        _, image_count, width = bottleneck.shape
        directions = F.normalize(torch.randn(width, SIGREG_DIRECTIONS, generator=generator, device=device), dim=0)
        t = torch.linspace(-SIGREG_REACH, SIGREG_REACH, SIGREG_POINTS, device=device)
        angles = (bottleneck @ directions)[..., None] * t  # [views, images, directions, points]
        normal = (-t.square() / 2).exp()  # the characteristic function of a standard normal
        errors = (angles.cos().mean(1) - normal).square() + angles.sin().mean(1).square()
        return image_count * torch.trapezoid(errors * normal, t).mean()
