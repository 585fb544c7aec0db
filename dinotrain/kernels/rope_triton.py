"""The Triton kernels of `rope.py`. Each program takes some channels of the heads' first halves, and their partners."""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dinotrain.kernels import tiles_triton as tiles
from dinotrain.kernels.rope import packed_shape
from dinotrain.kernels.tiles_triton import ROWS, emit, tile_indices

_FORWARD_ROWS = 16  # of a tile
_FORWARD_PAIRS = 128  # of channels in a tile
_BACKWARD_PAIRS = 32


class _Crops(NamedTuple):
    """The gradient [crops, tokens, heads, width] of q, k or v for one crop size."""

    grad: Tensor
    crop_stride: int
    token_stride: int
    head_stride: int
    table: Tensor
    length: int  # the tokens in a crop
    first_row: int  # among the packed tokens
    end_row: int


def forward(qkv: Tensor, tables: list[Tensor], crops: list[int]) -> Tensor:
    """Return the rotated [tokens, (q, k), heads, width]. There is one launch for each crop size."""
    tokens, _, heads, width = qkv.shape
    out = qkv.new_empty(tokens, 2, heads, width)
    row_counts = [count * len(table) for count, table in zip(crops, tables, strict=True)]
    sources = qkv.contiguous()[:, :2].split(row_counts)
    for source, target, table in zip(sources, out.split(row_counts), tables, strict=True):
        grid = triton.cdiv(len(source), _FORWARD_ROWS), triton.cdiv(heads * width, _FORWARD_PAIRS)
        shape = len(source), len(table), heads, width // 2, _FORWARD_ROWS, _FORWARD_PAIRS
        _rope_forward[grid](source, target, table.contiguous(), *shape, num_warps=8)
    return out


def backward(grads: list[Tensor], tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the gradient of `qkv` and its sum over the tokens. `grads` has those of q, k and v for each crop size."""
    return tiles.write_plain(partial(_launch_backward, grads, tables), grads[0], *packed_shape(grads))


def backward_in_float8(grads: list[Tensor], tables: list[Tensor], out: list[Tensor]) -> list[Tensor]:
    return tiles.write_float8(partial(_launch_backward, grads, tables), out)


def _launch_backward(grads: list[Tensor], tables: list[Tensor], target: tiles.Target) -> None:
    """One launch takes all crop sizes, because a transpose is written quickly only in aligned tiles."""
    heads, width = grads[0].shape[2:]
    q, k, v = (_describe_crops(grads[part::3], tables) for part in range(3))
    grid = *tiles.grid(target.height, heads * width // 2, _BACKWARD_PAIRS), 3
    _rope_backward[grid](q, k, v, target, heads, width // 2, _BACKWARD_PAIRS, num_warps=tiles.WARPS)


def _describe_crops(grads: list[Tensor], tables: list[Tensor]) -> tuple[_Crops, ...]:
    sizes = []
    first_row = 0
    for grad, table in zip(grads, tables, strict=True):
        if grad.stride(-1) != 1:
            grad = grad.contiguous()
        crops, length = grad.shape[:2]
        end_row = first_row + crops * length
        crop_stride, token_stride, head_stride, _ = grad.stride()
        sizes.append(
            _Crops(grad, crop_stride, token_stride, head_stride, table.contiguous(), length, first_row, end_row)
        )
        first_row = end_row
    return tuple(sizes)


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
    TILE_ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """The heads of k follow those of q, so the kernel treats both as one tensor with twice as many heads."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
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
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    target: tl.tuple,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row, pair = tile_indices(PAIRS)
    has_pair = pair < HEADS * HALF
    part = tl.program_id(2)
    if part == 0:
        first, second = _rotate_back(q, row, pair, has_pair, HALF, -1)
    elif part == 1:
        first, second = _rotate_back(k, row, pair, has_pair, HALF, -1)
    else:
        first, second = _rotate_back(v, row, pair, has_pair, HALF, 0)
    column = (part * HEADS + pair // HALF) * (2 * HALF) + pair % HALF
    emit(target, first, row, column, has_pair)
    emit(target, second, row, column + HALF, has_pair)


@triton.jit
def _rotate_back(
    sizes: tl.tuple, row: tl.tensor, pair: tl.tensor, has_pair: tl.tensor, HALF: tl.constexpr, SIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load each row of the tile from the crop size that it belongs to."""
    head = (pair // HALF)[None, :]
    channel = (pair % HALF)[None, :]
    first_row = tl.program_id(1) * ROWS
    first = tl.zeros((ROWS, pair.shape[0]), tl.float32)
    second = tl.zeros((ROWS, pair.shape[0]), tl.float32)
    for size in tl.static_range(len(sizes)):
        crops = sizes[size]
        if (first_row < crops.end_row) & (first_row + ROWS > crops.first_row):
            own_row = (row.to(tl.int32) - crops.first_row)[:, None]
            crop = (own_row // crops.length).to(tl.int64)
            token = own_row % crops.length
            exists = ((row >= crops.first_row) & (row < crops.end_row))[:, None] & has_pair[None, :]
            offsets = crop * crops.crop_stride + token * crops.token_stride + head * crops.head_stride + channel
            angles = crops.table + token * (2 * HALF) + channel
            own_first, own_second = _load_rotated(crops.grad + offsets, angles, exists, HALF, SIGN)
            first += own_first
            second += own_second
    return first, second
