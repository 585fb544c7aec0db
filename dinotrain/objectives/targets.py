"""Centering and Sinkhorn-Knopp. Both end in softmax(logits / τ + bias), with one bias per prototype."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.distributed.collectives import all_reduce_logsumexp, all_reduce_sum
from dinotrain.kernels.compiled import compiled_if
from dinotrain.kernels.prototypes import Chunking, TeacherLogits, target_probabilities

# Stands for log 0. It is finite so that a batch of nothing but padding gives no NaN.
_NOTHING = -1e30


class TeacherRows(NamedTuple):
    """What is left of one head's teacher pass over one micro-batch."""

    logits: TeacherLogits
    real: Tensor  # [rows]: False for padding
    mean_bottleneck: Tensor  # float32 [bottleneck]: the mean of the rows that the centre follows
    has_mean: Tensor  # False if there are no such rows


def teacher_rows(
    bottleneck: Tensor, prototypes: Tensor, real: Tensor | None = None, centre_bottleneck: Tensor | None = None
) -> TeacherRows:
    """`bottleneck` is [views, rows, bottleneck]. The centre follows the real ones, unless `centre_codes` are given."""
    if real is None:
        real = bottleneck.new_ones(bottleneck.shape[1], dtype=torch.bool)
    logits = TeacherLogits(bottleneck, prototypes)
    if centre_bottleneck is not None:
        return TeacherRows(logits, real, centre_bottleneck.float().mean(0), real.new_ones(()))
    total = torch.where(real[:, None], bottleneck.float(), 0).sum(1).mean(0)
    return TeacherRows(logits, real, total / real.sum().clamp_min(1), real.any())


def logit_chunks(batch: Sequence[TeacherRows], chunking: Chunking) -> Iterator[tuple[Tensor, Tensor]]:
    """All the teacher's logits, as [views, a few rows, K], and which of those rows are real."""
    for rows in batch:
        for part in chunking.slices(*rows.logits.shape):
            logits, real = rows.logits.rows(part), rows.real[part]
            for tile in chunking.tiles(*logits.shape):
                yield logits[:, tile], real[tile]


def centering_bias(centre: Tensor, temperature: Tensor) -> Tensor:
    return -centre / temperature


def moved_centre(centre: Tensor, batch: Sequence[TeacherRows], momentum: float) -> Tensor:
    """The centre after a step towards the mean of all micro-batches' mean logits.

    Logits are linear in the codes, so only the mean code crosses ranks.
    """
    totals = all_reduce_sum(
        torch.stack([torch.cat([rows.mean_bottleneck, rows.has_mean[None]]) for rows in batch]).sum(0)
    )
    bottleneck_sum, count = totals[:-1], totals[-1]
    mean_logits = batch[0].logits.prototypes.float() @ (bottleneck_sum / count.clamp_min(1))
    return torch.where(count > 0, centre.lerp(mean_logits, 1 - momentum), centre)


def sinkhorn_bias(batch: Sequence[TeacherRows], temperature: Tensor, rounds: int, chunking: Chunking) -> Tensor:
    """The bias under which the real rows of all ranks use the prototypes evenly.

    The first round stays in the log domain, where no logit overflows; later ones see only probabilities.
    """
    budget = chunking.keep_bytes
    for rows in batch:
        if rows.logits.nbytes <= budget:
            budget -= rows.logits.nbytes
            rows.logits.keep()

    log_columns = temperature.new_full([batch[0].logits.shape[-1]], _NOTHING)
    for logits, real in logit_chunks(batch, chunking):
        log_columns = log_columns.logaddexp(compiled_if(chunking.compiled, _log_column_sums)(logits, real, temperature))
    bias = -all_reduce_logsumexp(log_columns)
    for _ in range(rounds - 1):
        columns = torch.zeros_like(bias)
        for logits, real in logit_chunks(batch, chunking):
            columns += compiled_if(chunking.compiled, _column_sums)(logits, real, temperature, bias)
        bias = bias - all_reduce_sum(columns).clamp_min(torch.finfo(columns.dtype).tiny).log()
    return bias


def _log_column_sums(logits: Tensor, real: Tensor, temperature: Tensor) -> Tensor:
    padding = torch.where(real, 0, _NOTHING)[:, None]
    return torch.addcdiv(padding, logits, temperature).logsumexp((0, 1))


def _column_sums(logits: Tensor, real: Tensor, temperature: Tensor, bias: Tensor) -> Tensor:
    return target_probabilities(logits, temperature, bias).mul_(real[:, None]).sum((0, 1))
