"""Describes the machine that a measurement ran on, and times work on its device."""

import os
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

PACKAGES = ("torch", "torchvision", "triton", "xformers", "torchao", "pillow")


def describe() -> dict[str, Any]:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    processors = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "date": time.strftime("%Y-%m-%d"),
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "processor": processors[0].partition(": ")[2] if processors else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{name: installed.get(name) for name in PACKAGES},
        },
    }


class Stopwatch:
    """Times phases without waiting for the device: on a GPU its marks are events, which are read at the end."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._marks: list[tuple[str | None, Any]] = []

    def mark(self, phase: str | None = None) -> None:
        """End `phase`, which began at the previous mark. Without a phase, the time since that mark is not counted."""
        moment: Any = time.perf_counter()
        if self.on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        self._marks.append((phase, moment))

    def seconds(self) -> dict[str, list[float]]:
        """Return the durations of each phase."""
        if self.on_gpu:
            torch.cuda.synchronize()
        phases: dict[str, list[float]] = {}
        for (_, start), (phase, end) in zip(self._marks, self._marks[1:], strict=False):
            if phase:
                phases.setdefault(phase, []).append(start.elapsed_time(end) / 1000 if self.on_gpu else end - start)
        return phases


def product_rates(device: torch.device, dtype: torch.dtype, repeats: int) -> list[float]:
    """Return the FLOP/s of `repeats` large matrix products, after one that warms up."""
    side = 8192 if device.type == "cuda" else 2048
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    watch = Stopwatch(device)
    for repeat in range(1 + repeats):
        torch.mm(left, right.T, out=out)
        watch.mark("product" if repeat else None)
    return [2 * side**3 / seconds for seconds in watch.seconds()["product"]]
