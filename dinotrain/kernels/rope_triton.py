"""The Triton kernels of `rope.py`. Each program takes some channels of the heads' first halves, and their partners."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels.sums_triton import plan_rows, sum_partials

_ROWS = 16  # of a tile
_PAIRS = 128  # of channels in a tile


def forward(qkv: Tensor, tables: list[Tensor], crops: list[int]) -> Tensor:
    """Return the rotated [tokens, (q, k), heads, width]. There is one launch for each crop size."""
    tokens, _, heads, width = qkv.shape
    out = qkv.new_empty(tokens, 2, heads, width)
    row_counts = [count * len(table) for count, table in zip(crops, tables, strict=True)]
    sources = qkv.contiguous()[:, :2].split(row_counts)
    for source, target, table in zip(sources, out.split(row_counts), tables, strict=True):
        grid = triton.cdiv(len(source), _ROWS), triton.cdiv(heads * width, _PAIRS)
        _rope_forward[grid](
            source, target, table.contiguous(), len(source), len(table), heads, width // 2, _ROWS, _PAIRS, num_warps=8
        )
    return out


def backward(grads: list[Tensor], tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the gradient of `qkv` and its sum over the tokens. `grads` has those of q, k and v for each crop size."""
    grads = [grad if grad.stride(-1) == 1 else grad.contiguous() for grad in grads]
    heads, width = grads[0].shape[2:]
    row_counts = [grad.shape[0] * grad.shape[1] for grad in grads[::3]]
    programs, steps = zip(*(plan_rows(count, _ROWS, 4) for count in row_counts), strict=True)
    out = grads[0].new_empty(sum(row_counts), 3, heads, width)
    partials = out.new_empty(sum(programs), 3, heads, width, dtype=torch.float32)
    by_crop_size = zip(out.split(row_counts), partials.split(programs), tables, strict=True)
    for size, (target, sums, table) in enumerate(by_crop_size):
        q, k, v = grads[3 * size : 3 * size + 3]
        sources = q, q.stride()[:3], k, k.stride()[:3], v, v.stride()[:3]
        shape = len(target), len(table), heads, width // 2, _ROWS, _PAIRS, steps[size]
        grid = programs[size], triton.cdiv(heads * width // 2, _PAIRS), 3
        _rope_backward[grid](*sources, target, sums, table.contiguous(), *shape, num_warps=8)
    return out, sum_partials(partials, out.dtype)


@triton.jit
def _load_rotated(
    source: tl.tensor, angles: tl.tensor, exists: tl.tensor, HALF: tl.constexpr, SIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load pairs of channels and rotate them: forward for SIGN 1, back for -1, and not at all for 0."""
    first = tl.load(source, exists, 0.0).to(tl.float32)
    second = tl.load(source + HALF, exists, 0.0).to(tl.float32)
    if SIGN != 0:
        cos = tl.load(angles, exists, 0.0)
        sin = SIGN * tl.load(angles + HALF, exists, 0.0)
        rotated_first = first * cos - second * sin
        second = second * cos + first * sin
        first = rotated_first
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
    """The heads of k follow those of q, so the kernel treats both as one tensor with twice as many heads."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)[None, :]
    column = pair // HALF * (2 * HALF) + pair % HALF
    exists = (row < rows) & (pair < 2 * HEADS * HALF)
    start = row.to(tl.int64) * (2 * HEADS * HALF)
    angles = table + row % length * (2 * HALF) + pair % HALF
    first, second = _load_rotated(source + 3 * start + column, angles, exists, HALF, 1)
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
    out = out + part * (2 * HEADS * HALF)
    sums = sums + part * (2 * HEADS * HALF)
    if part == 0:
        _rotate_back(q, q_strides, out, sums, table, rows, length, HEADS, HALF, ROWS, PAIRS, STEPS, -1)
    elif part == 1:
        _rotate_back(k, k_strides, out, sums, table, rows, length, HEADS, HALF, ROWS, PAIRS, STEPS, -1)
    else:
        _rotate_back(v, v_strides, out, sums, table, rows, length, HEADS, HALF, ROWS, PAIRS, STEPS, 0)


@triton.jit
def _rotate_back(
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
    program = tl.program_id(0)
    pair = tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)[None, :]
    head = pair // HALF
    channel = pair % HALF
    has_pair = pair < HEADS * HALF
    column = head * (2 * HALF) + channel
    first_sum = tl.zeros((ROWS, PAIRS), tl.float32)
    second_sum = tl.zeros((ROWS, PAIRS), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        crop = (row // length).to(tl.int64)
        token = row % length
        exists = (row < rows) & has_pair
        offsets = crop * strides[0] + token * strides[1] + head * strides[2] + channel
        first, second = _load_rotated(source + offsets, table + token * (2 * HALF) + channel, exists, HALF, SIGN)
        target = out + row.to(tl.int64) * (6 * HEADS * HALF) + column
        tl.store(target, first, exists)
        tl.store(target + HALF, second, exists)
        first_sum += first
        second_sum += second
    partial_sums = sums + program * (6 * HEADS * HALF) + column
    tl.store(partial_sums, tl.sum(first_sum, 0)[None, :], has_pair)
    tl.store(partial_sums + HALF, tl.sum(second_sum, 0)[None, :], has_pair)
