"""Centering and Sinkhorn-Knopp, the two ways to balance the teacher's targets over the K prototypes.

Both give targets of the form softmax(logits / temperature + bias), so each only has to find a bias [K].
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.distributed.collectives import all_reduce_logsumexp, all_reduce_sum
from dinotrain.kernels.compiled import compiled_if
from dinotrain.kernels.prototypes import Chunking, TeacherLogits, target_probabilities

# This is finite so that a batch of nothing but padding gives no NaN.
_LOG_ZERO = -1e30


class TeacherRows(NamedTuple):
    """What is kept of one head's outputs for one micro-batch. A row is a CLS token or a masked patch."""

    logits: TeacherLogits  # [views, rows, K]
    is_real: Tensor  # [rows]; False for padding
    centre_mean: Tensor | None  # float32 [d]: the mean that the centre follows, if not that of the real rows


def teacher_rows(
    bottleneck: Tensor,  # [views, rows, d]
    prototypes: Tensor,  # [K, d]
    is_real: Tensor | None = None,  # [rows]; None if there is no padding
    centre_bottleneck: Tensor | None = None,  # [any, d]: the rows that the centre averages; None for the real rows
) -> TeacherRows:
    if is_real is None:
        is_real = bottleneck.new_ones(bottleneck.shape[1], dtype=torch.bool)
    centre_mean = None if centre_bottleneck is None else centre_bottleneck.float().mean(0)
    return TeacherRows(TeacherLogits(bottleneck, prototypes), is_real, centre_mean)


def logit_chunks(batch: Sequence[TeacherRows], chunking: Chunking) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield all the teacher's logits as chunks [views, a few rows, K], each with the `is_real` of its rows."""
    for rows in batch:
        for chunk in chunking.slices(*rows.logits.shape):
            logits = rows.logits.rows(chunk)
            is_real = rows.is_real[chunk]
            for tile in chunking.tiles(*logits.shape):
                yield logits[:, tile], is_real[tile]


def centering_bias(centre: Tensor, temperature: Tensor) -> Tensor:
    return -centre / temperature


def next_centre(centre: Tensor, batch: Sequence[TeacherRows], momentum: float) -> Tensor:
    """The centre after one step towards the mean logits of all ranks' micro-batches.

    Logits are linear in the bottleneck vectors, so only the mean bottleneck vector has to cross ranks.
    """
    means_and_counts = [_mean_and_count(rows) for rows in batch]
    totals = all_reduce_sum(torch.stack(means_and_counts).sum(0))
    bottleneck_sum = totals[:-1]
    count = totals[-1]
    mean_logits = batch[0].logits.prototypes.float() @ (bottleneck_sum / count.clamp_min(1))
    return torch.where(count > 0, centre.lerp(mean_logits, 1 - momentum), centre)


def _mean_and_count(rows: TeacherRows) -> Tensor:
    """Return the mean bottleneck vector [d] followed by 1, or zeros if there are no rows to average."""
    if rows.centre_mean is not None:
        return torch.cat([rows.centre_mean, rows.centre_mean.new_ones(1)])
    total = torch.where(rows.is_real[:, None], rows.logits.bottleneck.float(), 0).sum(1).mean(0)
    mean = total / rows.is_real.sum().clamp_min(1)
    return torch.cat([mean, rows.is_real.any()[None]])


def sinkhorn_bias(batch: Sequence[TeacherRows], temperature: Tensor, rounds: int, chunking: Chunking) -> Tensor:
    """The bias under which the real rows of all ranks use the prototypes evenly.

    The first round stays in the log domain, where no logit overflows. Later rounds see only probabilities.
    """
    _keep_logits(batch, chunking.keep_bytes)

    add_log_column_sums = compiled_if(chunking.compiled, _add_log_column_sums)
    log_columns = temperature.new_full([batch[0].logits.shape[-1]], _LOG_ZERO)
    for logits, is_real in logit_chunks(batch, chunking):
        log_columns = add_log_column_sums(log_columns, logits, is_real, temperature)
    bias = -all_reduce_logsumexp(log_columns)

    add_column_sums = compiled_if(chunking.compiled, _add_column_sums)
    for _ in range(rounds - 1):
        columns = torch.zeros_like(bias)
        for logits, is_real in logit_chunks(batch, chunking):
            columns = add_column_sums(columns, logits, is_real, temperature, bias)
        bias = bias - all_reduce_sum(columns).clamp_min(torch.finfo(columns.dtype).tiny).log()
    return bias


def _keep_logits(batch: Sequence[TeacherRows], budget_bytes: int) -> None:
    """Store as many logits as fit the budget. The others are computed again in each round, and for the loss."""
    for rows in batch:
        if rows.logits.nbytes <= budget_bytes:
            budget_bytes -= rows.logits.nbytes
            rows.logits.keep()


def _add_log_column_sums(log_columns: Tensor, logits: Tensor, is_real: Tensor, temperature: Tensor) -> Tensor:
    padding = torch.where(is_real, 0, _LOG_ZERO)[:, None]
    return log_columns.logaddexp(torch.addcdiv(padding, logits, temperature).logsumexp((0, 1)))


def _add_column_sums(columns: Tensor, logits: Tensor, is_real: Tensor, temperature: Tensor, bias: Tensor) -> Tensor:
    return columns + target_probabilities(logits, temperature, bias).mul_(is_real[:, None]).sum((0, 1))
