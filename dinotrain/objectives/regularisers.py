"""Terms that spread the features of a group of images. Each is a mean over the two global views."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.plugins.base import Loss

SIGREG_DIRECTIONS, SIGREG_POINTS, SIGREG_REACH = 1024, 17, 5.0


@dataclass
class KernelDensity(Loss):
    """With a von Mises-Fisher kernel. Unlike KoLeo it stays bounded where two images are alike, as tiles often are."""

    kappa: float

    def __call__(self, cls: Tensor) -> Tensor:
        points = F.normalize(cls, dim=-1)
        return (self.kappa * points @ points.mT).logsumexp(-1).mean()


class SIGReg(Loss):
    """The Epps-Pulley statistic against a standard normal, along random directions (Balestriero and LeCun, 2025)."""

    def __call__(self, bottleneck: Tensor, generator: torch.Generator) -> Tensor:
        device, (_, images, width) = bottleneck.device, bottleneck.shape
        directions = F.normalize(torch.randn(width, SIGREG_DIRECTIONS, generator=generator, device=device), dim=0)
        t = torch.linspace(-SIGREG_REACH, SIGREG_REACH, SIGREG_POINTS, device=device)
        angles, normal = (bottleneck @ directions)[..., None] * t, (-t.square() / 2).exp()
        errors = (angles.cos().mean(1) - normal).square() + angles.sin().mean(1).square()
        return images * torch.trapezoid(errors * normal, t).mean()
