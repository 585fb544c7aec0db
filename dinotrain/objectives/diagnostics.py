"""Diagnostics of whether the teacher still tells images apart. Each is taken over the whole batch of all ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.special import entr

from dinotrain.distributed import all_reduce_sum
from dinotrain.kernels.prototypes import Chunking, target_probabilities
from dinotrain.objectives.targets import TeacherRows


def target_diagnostics(
    batch: Sequence[TeacherRows], temperature: Tensor, bias: Tensor, chunking: Chunking
) -> dict[str, Tensor]:
    """For one head, in nats: a target's mean entropy, and how far that lies below the entropy of the mean target.

    The latter is what a target says about its image. It falls to 0 in either kind of collapse, to uniform targets or
    to one prototype. `prototype_use` is the effective number of prototypes that come first in some target, as a share
    of the most there could be.
    """
    totals = bias.new_zeros(3, len(bias))
    mass, entropies, wins = totals
    for rows in batch:
        for part in chunking.slices(*rows.logits.shape):
            real = rows.real[part]
            targets = target_probabilities(rows.logits.rows(part), temperature, bias).mul_(real[:, None])
            mass += targets.sum((0, 1))
            entropies += entr(targets).sum((0, 1))
            wins.index_add_(0, targets.argmax(-1).flatten(), real.float().repeat(len(targets)))
    all_reduce_sum(totals)
    count = wins.sum().clamp_min(1)
    entropy = entropies.sum() / count
    return {
        "teacher_entropy": entropy,
        "target_information": entr(mass / count).sum() - entropy,
        "prototype_use": entr(wins / count).sum().exp() / count.clamp_max(len(bias)),
    }


def feature_rank(features: Tensor) -> Tensor:
    """How many directions `features` [rows, D] vary in: (Σλ)² / Σλ² over the eigenvalues of their covariance."""
    features = features.float()
    total = all_reduce_sum(torch.cat([features.sum(0), features.new_full([1], len(features))]))
    centred = features - total[:-1] / total[-1]
    covariance = all_reduce_sum(centred.T @ centred)
    shares = covariance / covariance.trace().clamp_min(1e-30)
    return shares.trace().square() / shares.square().sum().clamp_min(1e-30)
