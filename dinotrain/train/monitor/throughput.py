"""Watching and steadying the loop's speed."""

import gc
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from torch.profiler import ProfilerActivity, profile

from dinotrain.train.infra.flops import flops_per_image, peak_flops, peak_memory_mib
from dinotrain.train.state import TrainState

Item = TypeVar("Item")
STEPS_BETWEEN_COLLECTIONS = 100


class Throughput:
    """Speed over the steps since `restart`. On a GPU, read it only after a wait for the device."""

    def __init__(self, state: TrainState, teacher_share: float = 1) -> None:
        self.images, self.device = state.config.batch.size, state.runtime.device
        self.flops_per_image = flops_per_image(state.config, state.frozen_teacher, teacher_share)
        peak = peak_flops(self.device, state.runtime.dtype)
        self.peak = peak and peak * state.runtime.world.size
        self.restart()

    def restart(self) -> None:
        self._started, self._steps, self._waited = time.perf_counter(), 0, 0.0

    def count(self, loader: Iterable[Item]) -> Iterator[Item]:
        asked = time.perf_counter()
        for item in loader:
            self._steps += 1
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def read(self) -> dict[str, float]:
        rate = self._steps * self.images / (time.perf_counter() - self._started)
        figures = {"images_per_s": rate, "data_wait_s": self._waited / self._steps}
        if self.peak:
            figures["share_of_peak"] = rate * self.flops_per_image / self.peak
        return figures | {"peak_memory_mib": peak_memory_mib(self.device)}


def collecting_in_step(steps: Iterable[Item]) -> Iterator[Item]:
    """Scan the whole heap on the same steps on all ranks; at moments of their own, each pause would stall them all.

    In between, the collector stays on for newer objects, since a decoded TIFF is only freed by it.
    """
    try:
        for number, item in enumerate(steps):
            if number % STEPS_BETWEEN_COLLECTIONS == 1:
                gc.unfreeze()
                gc.collect()
                gc.freeze()
            yield item
    finally:
        gc.unfreeze()


@contextmanager
def traced(path: Path, on_gpu: bool) -> Iterator[None]:
    """Write a trace that Perfetto or chrome://tracing opens."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        yield
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
