"""The endless stream of images: one shuffled pass after another, readable at any position without a table."""

import functools

import numpy as np

from dinotrain.data.sampling.randomness import Purpose, generator

WINDOW_SHARDS = 256
_ROUNDS = 6


def stream_indices(
    seed: int, images: int, first: int, count: int, shard_starts: np.ndarray | None = None
) -> np.ndarray:
    """The images at positions `first` to `first + count - 1`."""
    passes, places = np.divmod(np.arange(first, first + count), images)
    for number in np.unique(passes).tolist():
        own = passes == number
        if shard_starts is None or len(shard_starts) <= WINDOW_SHARDS + 1:
            places[own] = _permute(places[own], images, _keys(seed, number))
        else:
            places[own] = _within_windows(places[own], shard_starts, seed, number)
    return places


def _within_windows(places: np.ndarray, shard_starts: np.ndarray, seed: int, number: int) -> np.ndarray:
    """Shuffles the shards, then the images within each window of them, so that few shards are open at a time."""
    shards = _shuffled_shards(seed, number, len(shard_starts) - 1)
    ends = np.diff(shard_starts)[shards].cumsum()
    windows = -(-len(shards) // WINDOW_SHARDS)
    edges = np.append(0, ends[np.arange(1, windows + 1) * len(shards) // windows - 1])
    owners = edges.searchsorted(places, "right") - 1
    for window in np.unique(owners).tolist():
        own, (low, high) = owners == window, edges[window : window + 2].tolist()
        places[own] = low + _permute(places[own] - low, high - low, _keys(seed, number, window))
    turns = ends.searchsorted(places, "right")
    return shard_starts[shards[turns] + 1] - (ends[turns] - places)


@functools.lru_cache(16)
def _shuffled_shards(seed: int, number: int, shards: int) -> np.ndarray:
    return _permute(np.arange(shards), shards, _keys(seed, number, purpose=Purpose.SHARDS))


def _keys(seed: int, *place: int, purpose: Purpose = Purpose.ORDER) -> np.ndarray:
    return generator(seed, purpose, *place).integers(2**64, size=_ROUNDS, dtype=np.uint64)


def _permute(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """A Feistel network permutes a range of 4ⁿ; applying it until a value falls below `size` permutes that range."""
    half_bits = max(((size - 1).bit_length() + 1) // 2, 3)
    shift, low_bits = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    values = places.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = values[pending] >> shift, values[pending] & low_bits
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
