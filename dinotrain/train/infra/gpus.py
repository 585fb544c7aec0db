"""The common GPUs, by NVIDIA's data sheets. Rates are dense, without sparsity."""

import re
from typing import NamedTuple


class GpuSpec(NamedTuple):
    gib: float  # as PyTorch reports it
    capability: tuple[int, int]
    bf16_tflops: float  # 0 where it has no bf16; float8, where it is used, has twice this rate
    float32_tflops: float
    memory_gb_s: float
    link_gb_s: float  # to the other GPUs of its node, one way
    network_gbit: float  # for each GPU, in the nodes that usually hold it


GPUS = {
    "H100 PCIe": GpuSpec(79.2, (9, 0), 756, 51, 2000, 64, 100),
    "H100 NVL": GpuSpec(93.1, (9, 0), 835, 60, 3900, 64, 100),
    "H200 NVL": GpuSpec(139.8, (9, 0), 835, 60, 4800, 64, 100),
    "A100": GpuSpec(79.2, (8, 0), 312, 19.5, 2039, 300, 200),
    "A100 40GB": GpuSpec(39.4, (8, 0), 312, 19.5, 1555, 300, 200),
    "H100": GpuSpec(79.6, (9, 0), 989, 67, 3350, 450, 400),
    "H200": GpuSpec(139.8, (9, 0), 989, 67, 4800, 450, 400),
    "B200": GpuSpec(178.4, (10, 0), 2250, 75, 7700, 900, 400),
    "L40S": GpuSpec(44.4, (8, 9), 362, 91.6, 864, 32, 25),
    "A6000": GpuSpec(47.4, (8, 6), 155, 38.7, 768, 32, 25),
    "RTX 4090": GpuSpec(23.5, (8, 9), 165, 82.6, 1008, 32, 10),
    "T4": GpuSpec(14.6, (7, 5), 0, 8.1, 320, 16, 10),
}


def known_gpu(name: str) -> str | None:
    """The entry for a name as the driver or a user gives it, such as `NVIDIA A100-SXM4-40GB` or `rtx4090`."""
    words = set(re.split(r"[^a-z0-9]+", name.lower().replace("rtx", "rtx ")))
    fitting = [known for known in GPUS if set(known.lower().split()) - {"rtx"} <= words]
    return max(fitting, key=len, default=None)
