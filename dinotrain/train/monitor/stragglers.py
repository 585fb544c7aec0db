"""Names a host that is steadily slow.

Collectives give all ranks the same time for a step. So each rank times only what it does alone: getting its batch
ready before the step's first collective, and a fixed matrix product, which shows a throttled device.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import warning
from dinotrain.runs.records import append_record
from dinotrain.train.infra.runtime import Runtime

Item = TypeVar("Item")

TIMINGS_PER_VERDICT = 10
_STEADY_SHARE = 0.9  # of those timings, in which a rank must be slow
_LATE_SHARE_OF_STEP = 0.15  # a batch that is ready this much later than the others' is late
# A device is slow if its product takes this many times as long. A shared processor's cores differ more than GPUs do.
SLOWER_DEVICE = {"cuda": 1.25, "cpu": 2.0}


class RankTiming(NamedTuple):
    """One rank's mean times over the steps between two waits for the device."""

    step_s: float
    before_collectives_s: float
    product_s: float


def product_seconds(device: torch.device) -> float:
    """The shortest of a few timings of a fixed matrix product. This waits for the device."""
    if device.type == "cuda":
        matrix = torch.ones(4096, 4096, device=device, dtype=torch.float16)
    else:
        matrix = torch.ones(128, 128, device=device, dtype=torch.float32)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)


class Stragglers:
    """Every rank must call the same methods at the same steps."""

    def __init__(self, runtime: Runtime, hosts: Sequence[str], path: Path, say: Callable[[str], None]) -> None:
        self.runtime = runtime
        self.hosts = hosts
        self.path = path
        self.say = say
        self._step_began = 0.0
        self._batch_was_ready = 0.0
        self._step_times: list[float] = []
        self._batch_times: list[float] = []
        self._timings: list[RankTiming] = []
        self._reported_hosts: set[str] = set()
        self._has_logged_hosts = False

    def timed(self, loader: Iterable[Item]) -> Iterator[Item]:
        """Iterate over `loader`. A step begins when its batch is asked for."""
        self._step_began = time.perf_counter()
        for item in loader:
            yield item
            self._step_began = time.perf_counter()

    def batch_is_ready(self) -> None:
        self._batch_was_ready = time.perf_counter()

    def end_step(self) -> None:
        self._step_times.append(time.perf_counter() - self._step_began)
        self._batch_times.append(self._batch_was_ready - self._step_began)

    def measure(self, step: int, is_last: bool) -> None:
        """Take a timing, and compare the ranks once there are enough. Call this right after a wait for the device."""
        step_s = statistics.fmean(self._step_times)
        batch_s = statistics.fmean(self._batch_times)
        self._step_times.clear()
        self._batch_times.clear()
        if len(self.hosts) == 1:
            return

        self._timings.append(RankTiming(step_s, batch_s, product_seconds(self.runtime.device)))
        if len(self._timings) == TIMINGS_PER_VERDICT or is_last:
            by_rank = on_all_ranks(lambda: self._timings)
            self._timings = []
            if is_main():
                self._log(step, by_rank)
                self._warn(slow_ranks(by_rank, SLOWER_DEVICE[self.runtime.device.type]))

    def _log(self, step: int, by_rank: list[list[RankTiming]]) -> None:
        record: dict[str, Any] = {"step": step, "before_collectives_s": [], "product_s": []}
        for timings in by_rank:
            median = _combine(timings, statistics.median)
            record["before_collectives_s"].append(round(median.before_collectives_s, 6))
            record["product_s"].append(round(median.product_s, 6))
        if not self._has_logged_hosts:
            record["hosts"] = self.hosts
        append_record(self.path, record)
        self._has_logged_hosts = True

    def _warn(self, slow: dict[int, str]) -> None:
        for rank, symptom in slow.items():
            host = self.hosts[rank]
            if host not in self._reported_hosts:
                self._reported_hosts.add(host)
                self.say(warning(f"{host} is steadily slow: rank {rank} {symptom}. See {self.path}"))


def slow_ranks(by_rank: Sequence[Sequence[RankTiming]], slower_device: float) -> dict[int, str]:
    """The ranks that are steadily slow, each with a phrase that says how."""
    # Each moment's yardstick is the lower median over the ranks, so that one of only two ranks can be named.
    usual_timings = [_combine(same_moment, statistics.median_low) for same_moment in zip(*by_rank, strict=True)]
    steady_count = _STEADY_SHARE * TIMINGS_PER_VERDICT
    slow = {}
    for rank, timings in enumerate(by_rank):
        delays = []
        ratios = []
        late_count = 0
        for timing, usual in zip(timings, usual_timings, strict=True):
            delay = timing.before_collectives_s - usual.before_collectives_s
            if delay > _LATE_SHARE_OF_STEP * usual.step_s:
                late_count += 1
            delays.append(delay)
            ratios.append(timing.product_s / usual.product_s)

        if late_count >= steady_count:
            slow[rank] = f"has its batch ready {statistics.median(delays):.3g} s after the others"
        elif sum(ratio > slower_device for ratio in ratios) >= steady_count:
            slow[rank] = f"takes {statistics.median(ratios):.1f} times as long for a matrix product"
    return slow


def _combine(timings: Sequence[RankTiming], statistic: Callable[[list[float]], float]) -> RankTiming:
    return RankTiming(
        step_s=statistic([timing.step_s for timing in timings]),
        before_collectives_s=statistic([timing.before_collectives_s for timing in timings]),
        product_s=statistic([timing.product_s for timing in timings]),
    )
