"""Arithmetic on the indices of images."""

import numpy as np


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` indices below `count`, at even steps."""
    if count <= most:
        return list(range(count))
    return [number * count // most for number in range(most)]


def part_of(starts: np.ndarray, index: int) -> tuple[int, int]:
    """For consecutive parts that begin at `starts`: the part that holds `index`, and the index within that part."""
    part = int(starts.searchsorted(index, "right")) - 1
    return part, index - int(starts[part])
