"""Whether two images show the same detail. No model takes part, so a weak one cannot make copies of strangers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 48  # of the thumbnails
_INNER = 0.8  # the share of each side that is compared, which leaves out borders and a tilted copy's corners
_ALIGNMENTS = ((12, 4), (24, 4), (SIDE, 2))  # the side, and Gauss-Newton steps at it
_MOST_DISTORTION = 0.35  # of each entry of the affine map, in which the image's side is 2
_LOCAL = 9  # pixels; what is smoother than this is layout, and not detail
_COARSE_SIDE = 12
_TINY = 1e-12


class Match(NamedTuple):
    """Correlations, one for each pair."""

    overall: Tensor  # of the brightness
    detail: Tensor
    coarse: Tensor  # of the brightness at a size that resizing and compression keep, and without aligning


def match(first: Tensor, second: Tensor, turns: bool) -> Match:
    """For pairs of thumbnails [pairs, C, SIDE, SIDE], once the second is turned, shifted and scaled onto the first."""
    are_equal = (first == second).flatten(1).all(1)  # even if they are blank
    first = _standardised(first)
    second = _standardised(second)
    if turns:
        second = _best_orientation(first, second)
    coarse = _cosine(_coarse(first), _coarse(second))
    second = _warped(second, _alignment(_brightness(first), _brightness(second)))
    first = _warped(first, _identity(first))
    overall = _cosine(_brightness(first), _brightness(second))
    detail = _cosine(_detail(first), _detail(second))
    return Match(overall.masked_fill(are_equal, 1), detail.masked_fill(are_equal, 1), coarse)


def _best_orientation(first: Tensor, second: Tensor) -> Tensor:
    options = torch.stack([second, second.flip(3), *(second.rot90(turns, (2, 3)) for turns in (1, 2, 3))])
    layout = _layout(first)
    best = torch.stack([_cosine(layout, _layout(option)) for option in options]).argmax(0)
    return options[best, torch.arange(len(first))]


def _alignment(fixed: Tensor, moving: Tensor) -> Tensor:
    """The affine maps [pairs, 2, 3], by the method of Lucas and Kanade from coarse to fine."""
    identity = affine = _identity(fixed)
    for side, steps in _ALIGNMENTS:
        target = _standardised(_warped(F.adaptive_avg_pool2d(fixed, side), identity))
        image = F.adaptive_avg_pool2d(moving, side)
        along = torch.linspace(-_INNER, _INNER, side)
        y, x = torch.meshgrid(along, along, indexing="ij")
        dy, dx = torch.gradient(target[:, 0], spacing=2 * _INNER / (side - 1), dim=(1, 2))
        jacobian = torch.stack([dx * x, dx * y, dx, dy * x, dy * y, dy], 1).flatten(2)
        hessian = jacobian @ jacobian.mT + torch.eye(6)  # stripes alone would leave it singular
        solver = torch.linalg.solve(hessian, jacobian)
        for _ in range(steps):
            error = (target - _standardised(_warped(image, affine))).flatten(1)
            affine = affine + (solver @ error[:, :, None]).view(-1, 2, 3)
            affine = identity + (affine - identity).clamp(-_MOST_DISTORTION, _MOST_DISTORTION)
    return affine


def _identity(images: Tensor) -> Tensor:
    return torch.eye(2, 3).expand(len(images), 2, 3)


def _warped(images: Tensor, affine: Tensor) -> Tensor:
    inner = affine * torch.tensor([_INNER, _INNER, 1])
    return F.grid_sample(images, F.affine_grid(inner, list(images.shape), False), "bilinear", "border", False)


def _standardised(images: Tensor) -> Tensor:
    centred = images - images.mean((2, 3), keepdim=True)
    return centred / (centred.square().mean((1, 2, 3), keepdim=True).sqrt() + _TINY)


def _brightness(images: Tensor) -> Tensor:
    return _standardised(images.mean(1, keepdim=True))


def _coarse(images: Tensor) -> Tensor:
    return _brightness(F.adaptive_avg_pool2d(images, _COARSE_SIDE))


def _layout(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images, 8)


def _detail(images: Tensor) -> Tensor:
    """With its contrast evened out, or one strong outline would outweigh all that differs within it."""
    detail = images - _smoothed(images)
    energy = _smoothed(detail.square().mean(1, keepdim=True))
    return detail / (energy + 0.1 * energy.mean((2, 3), keepdim=True) + _TINY).sqrt()


def _smoothed(images: Tensor) -> Tensor:
    """A box filter, as two matrix products."""
    places = torch.arange(SIDE)
    box = ((places[:, None] - places).abs() <= _LOCAL // 2).float()
    box /= box.sum(1, keepdim=True)
    return box @ images @ box.T


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return F.cosine_similarity(first.flatten(1), second.flatten(1))
