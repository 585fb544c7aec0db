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
    """Three measures of one head's targets.

    - `teacher_entropy` is the mean entropy of a target, in nats.
    - `target_information` is the entropy of the mean target minus that, which is what a target says about its image.
      It falls to 0 in both kinds of collapse: to uniform targets, and to one prototype.
    - `prototype_use` is the effective number of prototypes that are the top choice of some target, as a share of the
      most there could be.
    """
    totals = bias.new_zeros(3, len(bias))  # one tensor, so that one all-reduce serves
    mass, entropies, top_counts = totals
    chunk_sums = compiled_if(chunking.compiled, _sums)
    for logits, is_real in logit_chunks(batch, chunking):
        chunk_mass, chunk_entropies, top_prototypes = chunk_sums(logits, is_real, temperature, bias)
        mass += chunk_mass
        entropies += chunk_entropies
        top_counts.index_add_(0, top_prototypes.flatten(), is_real.float().repeat(len(logits)))
    all_reduce_sum(totals)

    target_count = top_counts.sum().clamp_min(1)
    entropy = entropies.sum() / target_count
    return {
        "teacher_entropy": entropy,
        "target_information": entr(mass / target_count).sum() - entropy,
        "prototype_use": entr(top_counts / target_count).sum().exp() / target_count.clamp_max(len(bias)),
    }


def _sums(logits: Tensor, is_real: Tensor, temperature: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each prototype's mass [K], each prototype's part of the entropies [K], and each target's top prototype."""
    targets = target_probabilities(logits, temperature, bias).mul_(is_real[:, None])
    # A CPU computes `entr` without vector instructions, so using it here would take several times as long.
    p_log_p = targets.clamp_min(torch.finfo(targets.dtype).tiny).log_().mul_(targets)
    return targets.sum((0, 1)), -p_log_p.sum((0, 1)), targets.max(-1).indices


def feature_rank(*parts: Tensor) -> Tensor:
    """How many directions features [rows, D] vary in: (Σλ)² / Σλ² over the eigenvalues λ of their covariance."""
    features = torch.cat(parts).float()
    sum_and_count = all_reduce_sum(torch.cat([features.sum(0), features.new_full([1], len(features))]))
    centred = features - sum_and_count[:-1] / sum_and_count[-1]
    covariance = all_reduce_sum(centred.T @ centred)
    # Σλ is the trace and Σλ² is the sum of the squared entries, so no eigenvalue has to be computed.
    normalised = covariance / covariance.trace().clamp_min(1e-30)
    return normalised.trace().square() / normalised.square().sum().clamp_min(1e-30)
