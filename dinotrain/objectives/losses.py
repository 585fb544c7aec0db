"""The loss terms of one micro-batch of B images. Crops are view-major: row v · B + b is view v of image b."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.kernels.prototypes import Chunking, Targets, cross_entropy
from dinotrain.kernels.similarities import similarities
from dinotrain.models.resize import resize
from dinotrain.plugins.base import Loss

TERMS = ("dino", "ibot", "match_cls", "match_patches", "koleo", "kde", "sigreg", "gram")


def dino_loss(
    bottleneck: Tensor,
    prototypes: Tensor,
    targets: Targets,
    temperature: float,
    local_weight: float,
    chunking: Chunking,
) -> dict[str, Tensor]:
    """Each crop predicts the targets of its image's other global crops. `bottleneck` is [(2 + L) · B, bottleneck]."""
    images = targets.logits.shape[1]
    bottleneck = bottleneck.unflatten(0, (-1, images))
    local_count = len(bottleneck) - 2
    # Cross-entropy is linear in the target, so a local crop meets the mean of its two targets once.
    crossed = 1 - torch.eye(2, device=bottleneck.device)
    pairing = torch.cat([crossed, crossed.new_full((local_count, 2), 0.5)])
    weights = crossed.new_full(bottleneck.shape[:2], local_weight)
    weights[:2].fill_(0.5)
    weights /= (1 + local_count) * images
    loss, entropies = cross_entropy(bottleneck, prototypes, temperature, targets, pairing, weights, chunking)
    terms = {"dino": loss, "dino_global": entropies[:2].mean()}
    if local_count:
        terms["dino_local"] = entropies[2:].mean()
    return terms


def ibot_loss(
    bottleneck: Tensor, prototypes: Tensor, targets: Targets, temperature: float, weights: Tensor, chunking: Chunking
) -> Tensor:
    """Each masked patch predicts the target of the same patch, unmasked. Padding has the weight 0."""
    return cross_entropy(bottleneck[None], prototypes, temperature, targets, None, weights[None], chunking)[0]


def matching_loss(predicted: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean squared error of features [rows, D]. `weights` are those of `ibot_loss`."""
    errors = (predicted.float() - target.float()).square().mean(1)
    return errors.mean() if weights is None else errors @ weights


def koleo_loss(cls: Tensor) -> Tensor:
    """Pushes each of `cls` [views, B, D] away from its nearest neighbour in the same view."""
    points = F.normalize(cls.float(), dim=-1, eps=1e-8)
    with torch.no_grad():
        # From differences: early on the dot products all round to 1, and rounding would choose the neighbour.
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        nearest = distances.argmin(-1, keepdim=True)
    gaps = torch.linalg.vector_norm(points - points.take_along_dim(nearest, dim=1) + 1e-8, dim=-1)
    return -(gaps + 1e-8).log().mean()


class KoLeo(Loss):
    def __call__(self, cls: Tensor) -> Tensor:
        return koleo_loss(cls)


def gram_loss(patches: Tensor, anchor: Tensor, reduction: str = "mean") -> Tensor:
    """Holds the similarities among a crop's `patches` [crops, P, D] to those of `anchor`, a square map of any size."""
    side, anchor_side = math.isqrt(patches.shape[1]), math.isqrt(anchor.shape[1])
    if anchor_side != side:
        anchor = resize(anchor.unflatten(1, (anchor_side, anchor_side)), (side, side), "bicubic").flatten(1, 2)
    allow_tf32 = patches.dtype == torch.bfloat16  # TF32 has three more bits than such features
    found = similarities(F.normalize(patches.float(), dim=-1), allow_tf32)
    wanted = similarities(F.normalize(anchor.float(), dim=-1), allow_tf32)
    return F.mse_loss(found, wanted) * (side**4 if reduction == "sum" else 1)
