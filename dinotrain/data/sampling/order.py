"""The endless stream of images: one shuffled pass after another, readable at any position without a table."""

import functools
import math

import numpy as np

from dinotrain.data.sampling.randomness import Purpose, generator

WINDOW_SHARDS = 256
_ROUNDS = 6  # of the Feistel network


def stream_indices(
    seed: int, images: int, first: int, count: int, shard_starts: np.ndarray | None = None
) -> np.ndarray:
    """The images at positions `first` to `first + count - 1`. `shard_starts` gives each shard's first image."""
    passes, positions = np.divmod(np.arange(first, first + count), images)
    indices = np.empty_like(positions)
    for pass_number in np.unique(passes).tolist():
        in_pass = passes == pass_number
        if shard_starts is None or len(shard_starts) <= WINDOW_SHARDS + 1:
            indices[in_pass] = _permute(positions[in_pass], images, _round_keys(seed, pass_number))
        else:
            indices[in_pass] = _shuffle_within_windows(positions[in_pass], shard_starts, seed, pass_number)
    return indices


def _shuffle_within_windows(positions: np.ndarray, shard_starts: np.ndarray, seed: int, pass_number: int) -> np.ndarray:
    """Shuffles the shards, then the images within each window of shards, so that few shards are open at a time."""
    shard_order = _shuffled_shards(seed, pass_number, len(shard_starts) - 1)
    shard_ends = np.diff(shard_starts)[shard_order].cumsum()  # with the shards laid end to end in that order
    window_count = math.ceil(len(shard_order) / WINDOW_SHARDS)
    last_shards = np.arange(1, window_count + 1) * len(shard_order) // window_count - 1
    window_edges = np.append(0, shard_ends[last_shards])

    windows = window_edges.searchsorted(positions, "right") - 1
    shuffled = np.empty_like(positions)
    for window in np.unique(windows).tolist():
        in_window = windows == window
        start, end = window_edges[window : window + 2].tolist()
        keys = _round_keys(seed, pass_number, window)
        shuffled[in_window] = start + _permute(positions[in_window] - start, end - start, keys)

    # From a position among the reordered shards back to the source's index, counting from the shard's end.
    rank_in_order = shard_ends.searchsorted(shuffled, "right")
    distance_to_end = shard_ends[rank_in_order] - shuffled
    return shard_starts[shard_order[rank_in_order] + 1] - distance_to_end


@functools.lru_cache(16)
def _shuffled_shards(seed: int, pass_number: int, shards: int) -> np.ndarray:
    return _permute(np.arange(shards), shards, _round_keys(seed, pass_number, purpose=Purpose.SHARDS))


def _round_keys(seed: int, *place: int, purpose: Purpose = Purpose.ORDER) -> np.ndarray:
    return generator(seed, purpose, *place).integers(2**64, size=_ROUNDS, dtype=np.uint64)


def _permute(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a pseudo-random permutation of `range(size)` sends these positions.

    A Feistel network permutes a range of 4ⁿ values. It is applied again until a value falls below `size`.
    """
    half_bits = max(((size - 1).bit_length() + 1) // 2, 3)
    shift = np.uint64(half_bits)
    low_bits = np.uint64((1 << half_bits) - 1)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left = values[pending] >> shift
        right = values[pending] & low_bits
        for key in keys:
            left, right = right, left ^ (_scramble(right + key) & low_bits)
        values[pending] = (left << shift) | right
        pending = values >= size
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
