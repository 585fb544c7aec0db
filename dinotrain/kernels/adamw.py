"""Clipping, AdamW, the EMA and the casts to bf16 in one pass. Its reference is `optim/optimizer.py` and `ema.py`."""

import torch
from torch import Tensor


@torch.library.custom_op(
    "dinotrain::adamw_ema", mutates_args=("weights", "means", "squares", "averages", "weight_copies", "ema_copies")
)
def adamw_ema(
    weights: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    averages: list[Tensor],
    weight_copies: list[Tensor],  # in bf16; both lists may be empty
    ema_copies: list[Tensor],
    grads: list[Tensor],  # of the first weights; the others are frozen, and only their averages move
    steps: list[Tensor],  # this one included
    rates: list[float],
    decays: list[float],
    divisors: Tensor,  # [len(grads)]: they clip
    updates: Tensor,  # bool; if it is false, nothing moves
    betas: list[float],
    eps: float,
    ema_share: float,
) -> None:
    from dinotrain.kernels import adamw_triton

    columns = weights, means, squares, averages, weight_copies, ema_copies, grads, steps
    adamw_triton.update(columns, rates, decays, divisors, updates, betas, eps, ema_share)
