"""The choice of device and precision, which training and inference share."""

import os
from dataclasses import dataclass

import torch

from dinotrain.distributed import World
from dinotrain.errors import UserError

TRITON_CAPABILITY, BF16_CAPABILITY, FLOAT8_CAPABILITY = (7, 0), (8, 0), (9, 0)


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]


def gpu_for(device: str, world: World, key: str) -> GpuInfo | None:
    """This rank's GPU, or None for the CPU. `device` is the value of the setting `key`."""
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return None
    if world.local_size > (count := torch.cuda.device_count()):
        if "SLURM_PROCID" in os.environ and "SLURM_JOB_GPUS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
            raise OSError(f"this node shows {count} GPUs for its {world.local_size} ranks")  # a requeue may cure it
        raise UserError(f"this node has {count} GPUs for {world.local_size} processes; start fewer, or set {key}=cpu")
    return GpuInfo(torch.cuda.get_device_name(world.local_rank), torch.cuda.get_device_capability(world.local_rank))


def device_for(gpu: GpuInfo | None, world: World) -> torch.device:
    return torch.device("cuda", world.local_rank) if gpu else torch.device("cpu")


def cpu_has_bf16() -> bool:
    """Whether it multiplies bf16 with instructions of its own. Without them, bf16 is several times slower."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def onednn_suits(dtype: torch.dtype) -> bool:
    """Whether this CPU's linear maps should go through oneDNN."""
    if dtype == torch.bfloat16:
        return cpu_has_bf16()
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


def usual_attention(dtype: torch.dtype, gpu: GpuInfo | None) -> str:
    """The back end, unless the settings or the start-up check choose another."""
    return "bmm" if gpu is None and dtype == torch.bfloat16 and cpu_has_bf16() else "sdpa"


def dtype_for(precision: str, gpu: GpuInfo | None) -> tuple[torch.dtype, list[str]]:
    """Also returns notices."""
    if precision == "float32" or (precision == "auto" and gpu is None):
        return torch.float32, []
    if gpu and gpu.capability < BF16_CAPABILITY:
        return torch.float32, [
            f"{gpu.name} has no bf16, so the run is in float32: slower, and with twice the activations"
        ]
    return torch.bfloat16, []
