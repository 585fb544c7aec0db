"""The kernels behind `rope.py`. A program takes some channels of a head's first half, and their partners."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels.sums_triton import plan_rows, sum_partials

_ROWS, _PAIRS = 16, 128


def forward(qkv: Tensor, tables: list[Tensor], crops: list[int]) -> Tensor:
    """The rotated [tokens, (q, k), heads, width]."""
    tokens, _, heads, width = qkv.shape
    out, sizes = qkv.new_empty(tokens, 2, heads, width), [n * len(t) for n, t in zip(crops, tables, strict=True)]
    for source, target, table in zip(qkv.contiguous()[:, :2].split(sizes), out.split(sizes), tables, strict=True):
        grid = triton.cdiv(len(source), _ROWS), triton.cdiv(heads * width, _PAIRS)
        _rope_forward[grid](
            source, target, table.contiguous(), len(source), len(table), heads, width // 2, _ROWS, _PAIRS, num_warps=8
        )
    return out


def backward(grads: list[Tensor], tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """From those of q, k and v for each crop size, the gradient of `qkv` and its sum over the tokens."""
    grads = [grad if grad.stride(-1) == 1 else grad.contiguous() for grad in grads]
    (heads, width), sizes = grads[0].shape[2:], [grad.shape[0] * grad.shape[1] for grad in grads[::3]]
    programs, steps = zip(*(plan_rows(size, _ROWS, 4) for size in sizes), strict=True)
    out = grads[0].new_empty(sum(sizes), 3, heads, width)
    partials = out.new_empty(sum(programs), 3, heads, width, dtype=torch.float32)
    for n, (target, sums, table) in enumerate(zip(out.split(sizes), partials.split(programs), tables, strict=True)):
        sources = [argument for grad in grads[3 * n : 3 * n + 3] for argument in (grad, grad.stride()[:3])]
        shape = len(target), len(table), heads, width // 2, _ROWS, _PAIRS, steps[n]
        grid = programs[n], triton.cdiv(heads * width // 2, _PAIRS), 3
        _rope_backward[grid](*sources, target, sums, table.contiguous(), *shape, num_warps=8)
    return out, sum_partials(partials, out.dtype)


@triton.jit
def _turn(
    source: tl.tensor, angles: tl.tensor, exists: tl.tensor, HALF: tl.constexpr, SIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, second = tl.load(source, exists, 0.0).to(tl.float32), tl.load(source + HALF, exists, 0.0).to(tl.float32)
    if SIGN != 0:
        cos, sin = tl.load(angles, exists, 0.0), SIGN * tl.load(angles + HALF, exists, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def _rope_forward(
    source: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    rows: int,
    length: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """The heads of k follow those of q, so it takes them as twice as many."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)[None, :]
    column, exists = pair // HALF * (2 * HALF) + pair % HALF, (row < rows) & (pair < 2 * HEADS * HALF)
    start, angles = row.to(tl.int64) * (2 * HEADS * HALF), table + row % length * (2 * HALF) + pair % HALF
    first, second = _turn(source + 3 * start + column, angles, exists, HALF, 1)
    tl.store(target + 2 * start + column, first, exists)
    tl.store(target + 2 * start + column + HALF, second, exists)


@triton.jit
def _rope_backward(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    out: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    rows: int,
    length: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    part = tl.program_id(2)
    out, sums = out + part * (2 * HEADS * HALF), sums + part * (2 * HEADS * HALF)
    if part == 0:
        _turn_back(q, q_strides, out, sums, table, rows, length, HEADS, HALF, ROWS, PAIRS, STEPS, -1)
    elif part == 1:
        _turn_back(k, k_strides, out, sums, table, rows, length, HEADS, HALF, ROWS, PAIRS, STEPS, -1)
    else:
        _turn_back(v, v_strides, out, sums, table, rows, length, HEADS, HALF, ROWS, PAIRS, STEPS, 0)


@triton.jit
def _turn_back(
    source: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    rows: int,
    length: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEPS: tl.constexpr,
    SIGN: tl.constexpr,
) -> None:
    program, pair = tl.program_id(0), tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)[None, :]
    head, channel, has_pair = pair // HALF, pair % HALF, pair < HEADS * HALF
    column = head * (2 * HALF) + channel
    first_sum, second_sum = tl.zeros((ROWS, PAIRS), tl.float32), tl.zeros((ROWS, PAIRS), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        crop, token, exists = (row // length).to(tl.int64), row % length, (row < rows) & has_pair
        at = crop * strides[0] + token * strides[1] + head * strides[2] + channel
        first, second = _turn(source + at, table + token * (2 * HALF) + channel, exists, HALF, SIGN)
        target = out + row.to(tl.int64) * (6 * HEADS * HALF) + column
        tl.store(target, first, exists)
        tl.store(target + HALF, second, exists)
        first_sum += first
        second_sum += second
    own = sums + program * (6 * HEADS * HALF) + column
    tl.store(own, tl.sum(first_sum, 0)[None, :], has_pair)
    tl.store(own + HALF, tl.sum(second_sum, 0)[None, :], has_pair)
