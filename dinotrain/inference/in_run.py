"""Test views and their features inside a training run, whose ranks share the images."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.data.device_transfer import to_device
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.loader_failures import read_together
from dinotrain.data.sources.base import Source
from dinotrain.distributed.collectives import all_gather
from dinotrain.distributed.ranks import World
from dinotrain.inference.views import Viewing


class SharedReading(NamedTuple):
    """How the ranks read test views together."""

    viewing: Viewing
    batch_size: int
    world: World
    device: torch.device
    workers: Workers

    def batches(self, source: Source, indices: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields this rank's normalised views, and which of them are readable images.

        The batches are padded, because sharded weights need the same number of forward passes on every rank, and
        compiled blocks need the same shape.
        """
        size = self.batch_size
        images_per_rank = math.ceil(len(indices) / (size * self.world.size)) * size
        starts = range(self.world.rank * images_per_rank, (self.world.rank + 1) * images_per_rank, size)
        batches = prefetch(
            lambda start: self.viewing.read(source, indices[start : start + size].tolist(), size), starts, self.workers
        )
        for views in read_together(batches):
            yield self.viewing.on_device(views.pixels, self.device), to_device(views.readable, self.device)

    def embed(self, encode: Callable[[Tensor], Tensor], source: Source, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns the features [images, D] of all ranks, and which images are readable. All ranks must call this."""
        rank_features = []
        rank_readable = []
        for views, readable in self.batches(source, indices):
            rank_features.append(encode(views).float())
            rank_readable.append(readable)
        features = all_gather(torch.cat(rank_features))
        is_readable = all_gather(torch.cat(rank_readable))
        return features[: len(indices)], is_readable[: len(indices)]
