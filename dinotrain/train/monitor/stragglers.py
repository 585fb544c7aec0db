"""Names a host that is steadily slow.

Collectives give all ranks the same time for a step. So each rank times only what it does alone: getting its batch
ready before the step's first collective, and a fixed matrix product, which shows a throttled device.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from dinotrain.distributed.collectives import is_main, on_all_ranks
from dinotrain.errors import warning
from dinotrain.runs.records import append_record
from dinotrain.train.infra.runtime import Runtime

Item = TypeVar("Item")
READINGS = 10  # that are judged together
_STEADY = 0.9  # the share of them in which a rank must be slow
_LATE_BY = 0.15  # of a step
SLOWER_DEVICE = {"cuda": 1.25, "cpu": 2.0}  # the cores of a shared processor differ by more than GPUs do


class Reading(NamedTuple):
    step_s: float
    before_collectives_s: float
    product_s: float


def product_seconds(device: torch.device) -> float:
    """The best of a few. It waits for the device."""
    side, dtype = (4096, torch.float16) if device.type == "cuda" else (128, torch.float32)
    matrix, times = torch.ones(side, side, device=device, dtype=dtype), []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)


class Stragglers:
    """Every rank makes one, and calls its methods at the same steps."""

    def __init__(self, runtime: Runtime, hosts: Sequence[str], path: Path, say: Callable[[str], None]) -> None:
        self.runtime, self.hosts, self.path, self.say = runtime, hosts, path, say
        self._readings: list[Reading] = []
        self._steps: list[tuple[float, float]] = []
        self._named: set[str] = set()
        self._lists_hosts = True
        self._begun = self._ready = 0.0

    def timing(self, loader: Iterable[Item]) -> Iterator[Item]:
        """A step begins when its batch is asked for."""
        self._begun = time.perf_counter()
        for item in loader:
            yield item
            self._begun = time.perf_counter()

    def batch_is_ready(self) -> None:
        self._ready = time.perf_counter()

    def end_step(self) -> None:
        self._steps.append((time.perf_counter() - self._begun, self._ready - self._begun))

    def read(self, step: int, is_last: bool) -> None:
        """Call it where the loop has waited for the device anyway."""
        steps, self._steps = self._steps, []
        if len(self.hosts) == 1:
            return
        step_s, before_s = map(statistics.fmean, zip(*steps, strict=True))
        self._readings.append(Reading(step_s, before_s, product_seconds(self.runtime.device)))
        if len(self._readings) == READINGS or is_last:
            by_rank, self._readings = on_all_ranks(lambda: self._readings), []
            if is_main():
                self._log(step, by_rank)
                self._warn(slow_ranks(by_rank, SLOWER_DEVICE[self.runtime.device.type]))

    def _log(self, step: int, by_rank: list[list[Reading]]) -> None:
        medians = {
            name: [round(statistics.median(getattr(one, name) for one in own), 6) for own in by_rank]
            for name in ("before_collectives_s", "product_s")
        }
        append_record(self.path, {"step": step, **medians, **({"hosts": self.hosts} if self._lists_hosts else {})})
        self._lists_hosts = False

    def _warn(self, slow: dict[int, str]) -> None:
        for rank, how in slow.items():
            if (host := self.hosts[rank]) not in self._named:
                self._named.add(host)
                self.say(warning(f"{host} is steadily slow: rank {rank} {how}. See {self.path}"))


def slow_ranks(by_rank: Sequence[Sequence[Reading]], slower_device: float) -> dict[int, str]:
    """Each with what it is slow at. The yardstick is the lower median, so that one of two ranks can be named."""
    usual = [Reading(*map(statistics.median_low, zip(*row, strict=True))) for row in zip(*by_rank, strict=True)]
    slow = {}
    for rank, own in enumerate(by_rank):
        pairs = list(zip(own, usual, strict=True))
        late = [one.before_collectives_s - rest.before_collectives_s for one, rest in pairs]
        ratios = [one.product_s / rest.product_s for one, rest in pairs]
        if sum(by > _LATE_BY * rest.step_s for by, rest in zip(late, usual, strict=True)) >= _STEADY * READINGS:
            slow[rank] = f"has its batch ready {statistics.median(late):.3g} s after the others"
        elif sum(ratio > slower_device for ratio in ratios) >= _STEADY * READINGS:
            slow[rank] = f"takes {statistics.median(ratios):.1f} times as long for a matrix product"
    return slow
