"""Measures the loop's speed: images per second, the wait for data, MFU and peak memory."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dinotrain.train.infra.flops import flops_per_image, peak_flops, peak_memory_mib
from dinotrain.train.state import TrainState

Item = TypeVar("Item")


class Throughput:
    """The speed over the steps since `restart`. On a GPU, call `read` only after a wait for the device."""

    def __init__(self, state: TrainState, teacher_share: float = 1) -> None:
        self._batch_size = state.config.batch.size
        self._device = state.runtime.device
        self._rank_count = state.runtime.world.size
        self._flops_per_image = flops_per_image(state.config, state.frozen_teacher, teacher_share)
        self._peak_flops = peak_flops(self._device, state.runtime.dtype)  # of one device; None if it is unknown
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self._steps = 0
        self._data_wait_s = 0.0

    def timed(self, loader: Iterable[Item]) -> Iterator[Item]:
        """Iterate over `loader`, counting the steps and the time spent waiting for it."""
        asked = time.perf_counter()
        for item in loader:
            self._steps += 1
            self._data_wait_s += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def read(self) -> dict[str, float]:
        images_per_s = self._steps * self._batch_size / (time.perf_counter() - self._started)
        metrics = {"images_per_s": images_per_s, "data_wait_s": self._data_wait_s / self._steps}
        if self._peak_flops:
            mfu = images_per_s * self._flops_per_image / (self._peak_flops * self._rank_count)
            metrics["share_of_peak"] = mfu
        metrics["peak_memory_mib"] = peak_memory_mib(self._device)
        return metrics
