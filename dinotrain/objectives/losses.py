"""The formulas of the DINO, iBOT, Gram and feature-matching terms, for one micro-batch of B images.

Crops are view-major: row v * B + b is view v of image b. The two global views come before the L local views.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.kernels.prototypes import Chunking, Targets, cross_entropy
from dinotrain.kernels.similarities import similarities
from dinotrain.models.head import l2_normalise
from dinotrain.models.resize import resize


def dino_loss(
    bottleneck: Tensor,  # [(2 + L) * B, d]
    prototypes: Tensor,  # [K, d]
    targets: Targets,  # [2, B, K]
    temperature: float,
    local_weight: float,
    chunking: Chunking,
) -> dict[str, Tensor]:
    """Each crop predicts the targets of its image's other global crops.

    Returns the term as "dino", and for the log the mean cross-entropies of the global and of the local crops.
    """
    image_count = targets.logits.shape[1]
    bottleneck = bottleneck.unflatten(0, (-1, image_count))  # [2 + L, B, d]
    local_count = len(bottleneck) - 2

    # Row v of `pairing` mixes the teacher's two targets for view v. A global view gets the other view's target.
    # Cross-entropy is linear in the target, so a local view needs only one cross-entropy, with the mean of both.
    global_pairing = 1 - torch.eye(2, device=bottleneck.device)
    local_pairing = global_pairing.new_full((local_count, 2), 0.5)
    pairing = torch.cat([global_pairing, local_pairing])  # [2 + L, 2]

    weights = pairing.new_full(bottleneck.shape[:2], local_weight)  # [2 + L, B]
    weights[:2].fill_(0.5)
    weights /= (1 + local_count) * image_count

    loss, entropies = cross_entropy(bottleneck, prototypes, temperature, targets, pairing, weights, chunking)
    values = {"dino": loss, "dino_global": entropies[:2].mean()}
    if local_count:
        values["dino_local"] = entropies[2:].mean()
    return values


def ibot_loss(
    bottleneck: Tensor,  # [M, d]
    prototypes: Tensor,  # [K, d]
    targets: Targets,  # [1, M, K]
    temperature: float,
    weights: Tensor,  # [M]; 0 for padding
    chunking: Chunking,
) -> Tensor:
    """Each of the M masked patches predicts the target of the same patch, which the teacher saw unmasked."""
    loss, _ = cross_entropy(bottleneck[None], prototypes, temperature, targets, None, weights[None], chunking)
    return loss


def matching_loss(predicted: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean squared error of features [rows, D]. With `weights` [rows], the rows are weighted as in `ibot_loss`."""
    errors = (predicted.float() - target.float()).square().mean(1)
    return errors.mean() if weights is None else errors @ weights


def gram_loss(patches: Tensor, anchor: Tensor, reduction: str = "mean") -> Tensor:
    """Holds the cosine similarities among each crop's `patches` [crops, P, D] close to those among `anchor`.

    `anchor` holds the Gram teacher's patches. They may form a square of another size, which is then resized.
    """
    side = math.isqrt(patches.shape[1])
    anchor_side = math.isqrt(anchor.shape[1])
    if anchor_side != side:
        grid = anchor.unflatten(1, (anchor_side, anchor_side))
        anchor = resize(grid, (side, side), "bicubic").flatten(1, 2)
    allow_tf32 = patches.dtype == torch.bfloat16  # TF32 has three more bits than such features
    student_gram = similarities(l2_normalise(patches), allow_tf32)
    anchor_gram = similarities(l2_normalise(anchor), allow_tf32)
    scale = side**4 if reduction == "sum" else 1
    return F.mse_loss(student_gram, anchor_gram) * scale
