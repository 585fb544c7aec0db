"""The Triton kernel of `adamw.py`. It finds the tensors in a table of addresses, so one launch updates them all."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024  # the elements that a program takes at once
_STEPS = 8  # the tiles that one program loops over
_BF16_COLUMNS = (4, 5)  # of the table of addresses: the bf16 copies of the weights and of the EMA
_STEP_COLUMN = 7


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
    """`columns` are the eight lists of tensors that `adamw.adamw_ema` takes, in its order."""
    device = updates.device
    chunks = _chunks(tuple(weight.numel() for weight in columns[0]), device)
    addresses = _upload(_address_table(columns), device)
    schedule = _upload(np.array([rates, decays], np.float32).T.copy(), device)
    log_betas = [math.log(max(beta, 1e-300)) for beta in betas]
    has_copies = bool(columns[_BF16_COLUMNS[0]])
    constants = *betas, *log_betas, eps, has_copies, _TILE, _STEPS
    _adamw_ema[(len(chunks),)](addresses, schedule, chunks, divisors, updates, len(rates), ema_share, *constants)


def _address_table(columns: Sequence[list[Tensor]]) -> np.ndarray:
    """Return a row of addresses for each weight. The kernel sees only those, so types and sizes are checked here."""
    weights = columns[0]
    addresses = np.zeros((len(weights), len(columns)), np.int64)
    for column, tensors in enumerate(columns):
        dtype = torch.bfloat16 if column in _BF16_COLUMNS else torch.float32
        for tensor, weight in zip(tensors, weights, strict=False):
            size = 1 if column == _STEP_COLUMN else weight.numel()
            assert tensor.is_contiguous() and (tensor.dtype, tensor.numel()) == (dtype, size)
        addresses[: len(tensors), column] = [tensor.data_ptr() for tensor in tensors]
    return addresses


@functools.lru_cache(maxsize=4)
def _chunks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a row for each program: the index of its tensor, its first element there, and the tensor's size."""
    rows = []
    for index, size in enumerate(sizes):
        rows += [(index, first, size) for first in range(0, size, _TILE * _STEPS)]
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
    tensor = tl.load(chunk)
    first = tl.load(chunk + 1)
    size = tl.load(chunk + 2)
    row = table + 8 * tensor
    is_updated = tl.load(updates) != 0
    weights = _pointer(row, 0, tl.float32)
    means = _pointer(row, 1, tl.float32)
    squares = _pointer(row, 2, tl.float32)
    averages = _pointer(row, 3, tl.float32)
    grads = _pointer(row, 6, tl.float32)
    learns = is_updated & (tensor < trained)
    rate = tl.load(schedule + 2 * tensor, learns, 0.0)
    decay = tl.load(schedule + 2 * tensor + 1, learns, 0.0)
    divisor = tl.load(divisors + tensor, learns, 1.0)
    step = tl.load(_pointer(row, 7, tl.float32), learns, 1.0).to(tl.float64)  # 1 - 0.999 loses digits in float32
    step_size = rate / (1 - tl.exp(step * LOG_BETA1)).to(tl.float32)
    correction = tl.sqrt((1 - tl.exp(step * LOG_BETA2)).to(tl.float32))
    end = tl.minimum(first + STEPS * TILE, size)
    while first < end:
        offsets = first + tl.arange(0, TILE)
        first += TILE
        exists = offsets < size
        moves = (offsets < size) & learns
        weight = tl.load(weights + offsets, exists, 0.0)
        ema = tl.load(averages + offsets, exists, 0.0)
        grad = tl.load(grads + offsets, moves, 0.0) / divisor
        mean = BETA1 * tl.load(means + offsets, moves, 0.0) + (1 - BETA1) * grad
        square = BETA2 * tl.load(squares + offsets, moves, 0.0) + (1 - BETA2) * grad * grad
        stepped = weight - rate * decay * weight - step_size * mean / (tl.sqrt(square) / correction + EPS)
        weight = tl.where(moves, stepped, weight)

        gap = weight - ema
        # Interpolating from the nearer end makes the result exact for a share of 0 and of 1.
        moved = tl.where(ema_share < 0.5, ema + ema_share * gap, weight - (1 - ema_share) * gap)
        ema = tl.where(is_updated, moved, ema)
        tl.store(weights + offsets, weight, moves)
        tl.store(means + offsets, mean, moves)
        tl.store(squares + offsets, square, moves)
        tl.store(averages + offsets, ema, exists)
        if HAS_COPIES:
            tl.store(_pointer(row, 4, tl.bfloat16) + offsets, weight, exists)
            tl.store(_pointer(row, 5, tl.bfloat16) + offsets, ema, exists)
