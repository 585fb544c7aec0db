"""Clipping, AdamW, the EMA and the casts to bf16 in one Triton kernel. The reference is in `optim/`."""

import torch
from torch import Tensor


@torch.library.custom_op(
    "dinotrain::adamw_ema", mutates_args=("weights", "means", "squares", "averages", "weight_copies", "ema_copies")
)
def adamw_ema(
    weights: list[Tensor],
    means: list[Tensor],  # Adam's first moments
    squares: list[Tensor],  # Adam's second moments
    averages: list[Tensor],  # the EMA model's weights
    weight_copies: list[Tensor],  # in bf16; both lists may be empty
    ema_copies: list[Tensor],
    grads: list[Tensor],  # of the first weights; the other weights are frozen, and only their EMA moves
    steps: list[Tensor],  # each weight's count of updates, including this one
    rates: list[float],
    decays: list[float],
    divisors: Tensor,  # [len(grads)]: clipping divides each gradient by its entry
    updates: Tensor,  # bool; if it is false, nothing moves
    betas: list[float],
    eps: float,
    ema_share: float,  # 1 - the EMA's momentum
) -> None:
    from dinotrain.kernels import adamw_triton

    columns = weights, means, squares, averages, weight_copies, ema_copies, grads, steps
    adamw_triton.update(columns, rates, decays, divisors, updates, betas, eps, ema_share)
