"""Measures the time of each kernel in one step on a GPU, with PyTorch's profiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_KERNELS_LISTED = 40
_NAME_LENGTH = 100


def kernel_times(take_step: Callable[[], object]) -> dict[str, Any]:
    """A step that takes much longer than `kernel_s` waits for the host or the loader."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        take_step()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.key_averages() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda kernel: kernel.device_time_total, reverse=True)
    slowest = [
        f"{kernel.device_time_total / 1e3:.2f} ms in {kernel.count} calls: {kernel.key[:_NAME_LENGTH]}"
        for kernel in kernels[:_KERNELS_LISTED]
    ]
    return {
        "kernel_s": sum(kernel.device_time_total for kernel in kernels) / 1e6,
        "launches": sum(kernel.count for kernel in kernels),
        "slowest_kernels": slowest,
    }
