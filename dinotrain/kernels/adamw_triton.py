"""The kernel behind `adamw.py`. It finds the tensors through a table of their addresses, so one launch serves all."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _STEPS = 1024, 8


def update(
    columns: Sequence[list[Tensor]],
    rates: list[float],
    decays: list[float],
    divisors: Tensor,
    updates: Tensor,
    betas: list[float],
    eps: float,
    ema_share: float,
) -> None:
    weights, device = columns[0], updates.device
    addresses = np.zeros((len(weights), len(columns)), np.int64)
    for number, tensors in enumerate(columns):
        dtype = torch.bfloat16 if number in (4, 5) else torch.float32  # the kernel gets only addresses
        for tensor, weight in zip(tensors, weights, strict=False):
            size = 1 if number == 7 else weight.numel()  # the last column counts steps
            assert tensor.is_contiguous() and (tensor.dtype, tensor.numel()) == (dtype, size)
        addresses[: len(tensors), number] = [tensor.data_ptr() for tensor in tensors]
    chunks = _chunks(tuple(weight.numel() for weight in weights), device)
    tables = _upload(addresses, device), _upload(np.array([rates, decays], np.float32).T.copy(), device), chunks
    log_betas = (math.log(max(beta, 1e-300)) for beta in betas)
    _adamw_ema[(len(chunks),)](
        *tables, divisors, updates, len(rates), ema_share, *betas, *log_betas, eps, bool(columns[4]), _TILE, _STEPS
    )


@functools.lru_cache(maxsize=4)
def _chunks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """For each program: its tensor, where in it to start, and the tensor's size."""
    rows = [(number, first, size) for number, size in enumerate(sizes) for first in range(0, size, _TILE * _STEPS)]
    return _upload(np.array(rows, np.int64), device)


def _upload(table: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(table)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@triton.jit
def _pointer(addresses: tl.tensor, column: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(addresses + column).to(tl.pointer_type(dtype))


@triton.jit(do_not_specialize=["trained"])
def _adamw_ema(
    table: tl.tensor,
    schedule: tl.tensor,
    chunks: tl.tensor,
    divisors: tl.tensor,
    updates: tl.tensor,
    trained: int,
    ema_share: float,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    EPS: tl.constexpr,
    HAS_COPIES: tl.constexpr,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    chunk = chunks + 3 * tl.program_id(0)
    tensor, first, size = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    row, is_updated = table + 8 * tensor, tl.load(updates) != 0
    weights, means, squares = _pointer(row, 0, tl.float32), _pointer(row, 1, tl.float32), _pointer(row, 2, tl.float32)
    averages, grads = _pointer(row, 3, tl.float32), _pointer(row, 6, tl.float32)
    learns = is_updated & (tensor < trained)
    rate, decay = tl.load(schedule + 2 * tensor, learns, 0.0), tl.load(schedule + 2 * tensor + 1, learns, 0.0)
    divisor = tl.load(divisors + tensor, learns, 1.0)
    step = tl.load(_pointer(row, 7, tl.float32), learns, 1.0).to(tl.float64)  # 1 - 0.999 loses digits in float32
    step_size = rate / (1 - tl.exp(step * LOG_BETA1)).to(tl.float32)
    correction = tl.sqrt((1 - tl.exp(step * LOG_BETA2)).to(tl.float32))
    end = tl.minimum(first + STEPS * TILE, size)
    while first < end:
        at = first + tl.arange(0, TILE)
        first += TILE
        exists, moves = at < size, (at < size) & learns
        weight, ema = tl.load(weights + at, exists, 0.0), tl.load(averages + at, exists, 0.0)
        grad = tl.load(grads + at, moves, 0.0) / divisor
        mean = BETA1 * tl.load(means + at, moves, 0.0) + (1 - BETA1) * grad
        square = BETA2 * tl.load(squares + at, moves, 0.0) + (1 - BETA2) * grad * grad
        stepped = weight - rate * decay * weight - step_size * mean / (tl.sqrt(square) / correction + EPS)
        weight = tl.where(moves, stepped, weight)
        gap = weight - ema
        moved = tl.where(ema_share < 0.5, ema + ema_share * gap, weight - (1 - ema_share) * gap)  # exact at both ends
        ema = tl.where(is_updated, moved, ema)
        tl.store(weights + at, weight, moves)
        tl.store(means + at, mean, moves)
        tl.store(squares + at, square, moves)
        tl.store(averages + at, ema, exists)
        if HAS_COPIES:
            tl.store(_pointer(row, 4, tl.bfloat16) + at, weight, exists)
            tl.store(_pointer(row, 5, tl.bfloat16) + at, ema, exists)
