"""A source without images, which has only the sizes of its shards."""

import numpy as np

from dinotrain.data.sources.base import Source


class Numbers(Source):
    key = label = fetch = None

    def __init__(self, shard_sizes):
        self.shard_starts, self.classes, self.fingerprint = np.cumsum([0, *shard_sizes]), [], ""

    def __len__(self):
        return int(self.shard_starts[-1])


def random_shards(rng):
    return Numbers([1, *rng.integers(0, 6, rng.choice([0, 2, 300, 700]))])
