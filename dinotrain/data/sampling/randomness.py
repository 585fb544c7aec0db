"""Every random draw of a run comes from a generator that is keyed by its purpose and place."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """Changing a value would change the batches of every stored run."""

    ORDER = 1
    CROPS = 2
    COLOUR = 3
    MASKS = 4
    NOISE = 5
    REPLACEMENTS = 6
    SHARDS = 7
    MIXTURE = 8
    SIZES = 9
    CURATION = 10
    FIELD = 11
    STRATA = 12


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *place)))
