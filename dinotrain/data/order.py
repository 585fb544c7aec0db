"""The endless stream of images: one shuffled pass after another, readable at any position without a table."""

import numpy as np

from dinotrain.data.randomness import Purpose, generator

_ROUNDS = 6


def stream_indices(seed: int, images: int, first: int, count: int) -> np.ndarray:
    """The images at positions `first` to `first + count - 1`."""
    passes, places = np.divmod(np.arange(first, first + count), images)
    for number in np.unique(passes):
        keys = generator(seed, Purpose.ORDER, int(number)).integers(2**64, size=_ROUNDS, dtype=np.uint64)
        places[passes == number] = _permute(places[passes == number], images, keys)
    return places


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
