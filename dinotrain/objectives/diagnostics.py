"""Diagnostics of whether the teacher still tells images apart. Each is taken over the whole batch of all ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.special import entr

from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.kernels.compiled import compiled_if
from dinotrain.kernels.prototypes import Chunking, target_probabilities
from dinotrain.objectives.targets import TeacherRows, logit_chunks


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
    for logits, real in logit_chunks(batch, chunking):
        chunk_mass, chunk_entropies, firsts = compiled_if(chunking.compiled, _sums)(logits, real, temperature, bias)
        mass += chunk_mass
        entropies += chunk_entropies
        wins.index_add_(0, firsts.flatten(), real.float().repeat(len(logits)))
    all_reduce_sum(totals)
    count = wins.sum().clamp_min(1)
    entropy = entropies.sum() / count
    return {
        "teacher_entropy": entropy,
        "target_information": entr(mass / count).sum() - entropy,
        "prototype_use": entr(wins / count).sum().exp() / count.clamp_max(len(bias)),
    }


def _sums(logits: Tensor, real: Tensor, temperature: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each prototype, its mass and its part of the entropies; and for each target, its first prototype."""
    targets = target_probabilities(logits, temperature, bias).mul_(real[:, None])
    # A CPU computes `entr` without vector instructions, and so would take several times as long.
    plogp = targets.clamp_min(torch.finfo(targets.dtype).tiny).log_().mul_(targets)
    return targets.sum((0, 1)), -plogp.sum((0, 1)), targets.max(-1).indices


def feature_rank(*parts: Tensor) -> Tensor:
    """How many directions features [rows, D] vary in: (Σλ)² / Σλ² over the eigenvalues of their covariance."""
    features = torch.cat(parts).float()
    total = all_reduce_sum(torch.cat([features.sum(0), features.new_full([1], len(features))]))
    centred = features - total[:-1] / total[-1]
    covariance = all_reduce_sum(centred.T @ centred)
    shares = covariance / covariance.trace().clamp_min(1e-30)
    return shares.trace().square() / shares.square().sum().clamp_min(1e-30)
