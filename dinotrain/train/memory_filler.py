"""Keeps the memory of the neighbour loss filled with the images that the next steps will draw.

A set that fits in the memory is embedded once. A larger set is taken in rounds. Before each round, the EMA model embeds
the images of that round's steps, so time and memory do not grow with the set.
"""

import hashlib
import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from dinotrain.data.loader import Workers
from dinotrain.data.sources.base import Slots, Source
from dinotrain.inference.in_run import SharedReading
from dinotrain.inference.views import Viewing
from dinotrain.train.infra.parallelize import in_eval_mode
from dinotrain.train.loggers.console import Console
from dinotrain.train.state import TrainState

_CROP_SHARE = 0.875  # of the shorter side


@dataclass
class MemoryFiller:
    """Every rank must call each method."""

    state: TrainState
    source: Source  # the one that the loader draws from
    console: Console
    _filled_round: range | None = field(default=None, init=False)

    def is_due(self, steps_done: int) -> bool:
        """Whether `fill` must come before the next step."""
        return self.state.memory is not None and self._round(steps_done) != self._filled_round

    @torch.no_grad()
    def fill(self, steps_done: int, workers: Workers) -> None:
        """Embed the round's images, unless a checkpoint has brought their features."""
        memory = self.state.memory
        assert memory is not None
        steps = self._round(steps_done)
        indices = self._images_of(steps)
        size = self._image_size()
        digest = hashlib.sha256(f"{self.source.fingerprint} at {size} px".encode() + indices.tobytes()).digest()
        stamp = memory.stamp.new_tensor(list(digest))
        if not torch.equal(memory.stamp, stamp):
            if self._filled_round is None:
                self.console.say(f"embedding {len(indices):,} images at {size} px, to find their neighbours")
            features = self._embed(indices, size, workers)
            memory.features.zero_()
            memory.features[: len(indices)] = features
            memory.stamp.copy_(stamp)
        memory.assign_rows(torch.from_numpy(indices))
        self._filled_round = steps

    def _round(self, steps_done: int) -> range:
        """The steps, counted from 0, that share the memory's images with the next one."""
        config = self.state.config
        assert config.run.steps is not None
        if self._holds_all_images():
            return range(config.run.steps)
        length = min(config.neighbours.memory_size // config.batch.size, config.run.steps)
        first = steps_done // length * length
        return range(first, first + length)

    def _holds_all_images(self) -> bool:
        return len(self.source) <= self.state.config.neighbours.memory_size

    def _images_of(self, steps: range) -> np.ndarray:
        """The images' indices in ascending order."""
        if self._holds_all_images():
            return np.arange(len(self.source))
        config = self.state.config
        batch_size = config.batch.size
        indices = []
        for step in steps:
            indices += self.source.draw(config.seed, Slots(config.init.first_step + step, batch_size, 0, batch_size))
        return np.unique(indices)

    def _embed(self, indices: np.ndarray, size: int, workers: Workers) -> torch.Tensor:
        """The EMA model's features [images, D]. They are zeros for an unreadable image."""
        config = self.state.config
        runtime = self.state.runtime
        # No `eval.*` setting may change what the run learns.
        viewing = replace(Viewing.of_run(config), size=size, share=_CROP_SHARE)
        # A batch has about as many pixels as the global crops of a micro-batch.
        batch_size = math.ceil(2 * config.batch.micro * (config.crops.global_size / size) ** 2)
        reading = SharedReading(viewing, batch_size, runtime.world, runtime.device, workers)
        with in_eval_mode(self.state.ema) as ema:
            features, is_readable = reading.embed(lambda views: ema.features(views).cls, self.source, indices)
        return features.where(is_readable[:, None], 0)

    def _image_size(self) -> int:
        """Weights tell images apart best at their usual size, and the small crops learn from those features."""
        config = self.state.config
        size = min(config.record.source_size or 0, config.neighbours.max_image_size or 0)
        whole_patches = size - size % config.model.patch_size
        return max(whole_patches, config.crops.global_size)
