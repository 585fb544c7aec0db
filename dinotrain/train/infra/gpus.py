"""The speed of the common GPUs: their peak rates from NVIDIA's data sheets, and the rates that an H100 sustains."""

import re
from typing import NamedTuple


class GpuSpec(NamedTuple):
    """A GPU's data sheet. The rates are for dense products, without sparsity."""

    gib: float  # as PyTorch reports it
    capability: tuple[int, int]
    bf16_tflops: float  # 0 if the GPU has no bf16; float8, where it is used, has twice this rate
    float32_tflops: float
    memory_gb_s: float
    link_gb_s: float  # to the other GPUs of its node, one way
    network_gbit: float  # for each GPU, in the nodes that usually hold it


class SustainedRates(NamedTuple):
    """What large operators reach in practice, in FLOP/s and bytes/s."""

    bf16: float
    float8: float
    attention: float
    attention_backward: float
    memory: float


# The cost model of `make gpu-compile` uses these rates. `dinotrain plan` assumes that other GPUs reach the same
# fractions of their data sheets.
H100_SUSTAINED = SustainedRates(bf16=650e12, float8=1200e12, attention=300e12, attention_backward=200e12, memory=2.6e12)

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
    """Return the key of `GPUS` for a name that a driver or a user gives, like `NVIDIA A100-SXM4-40GB` or `rtx4090`."""
    name_parts = set(re.split(r"[^a-z0-9]+", name.lower().replace("rtx", "rtx ")))
    matches = []
    for key in GPUS:
        required_parts = set(key.lower().split()) - {"rtx"}
        if required_parts <= name_parts:
            matches.append(key)
    return max(matches, key=len, default=None)  # `A100 40GB` is more specific than `A100`.
