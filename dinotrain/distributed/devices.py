"""Chooses this rank's device and precision, for training and inference alike."""

import os
import re
import string
from dataclasses import dataclass
from pathlib import Path

import torch

from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError

# The lowest compute capability that each needs.
TRITON_CAPABILITY = (7, 0)
BF16_CAPABILITY = (8, 0)
FLOAT8_CAPABILITY = (9, 0)

# CUDA's errors for a fabric manager that is not running, and for libraries that do not match the kernel's driver.
_BROKEN_DRIVER = re.compile(r"Error 80[234]\b")


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]
    memory_bytes: int | None = None  # the total, not what is free


def gpu_for(device: str, world: World, key: str) -> GpuInfo | None:
    """This rank's GPU, or None for the CPU. `device` is the value of the setting that messages name as `key`."""
    if device == "cpu":
        return None
    count = count_gpus(key)
    if device == "auto" and not count:
        return None
    if world.local_size > count:
        if _is_launched_with_gpus():
            raise OSError(f"this node shows {count} GPUs for its {world.local_size} ranks")  # a requeue may cure it
        raise UserError(f"this node has {count} GPUs for {world.local_size} processes; start fewer, or set {key}=cpu")
    gpu = torch.cuda.get_device_properties(world.local_rank)
    return GpuInfo(gpu.name, (gpu.major, gpu.minor), gpu.total_memory)


def count_gpus(key: str) -> int:
    """Count this machine's GPUs, and refuse ones that PyTorch cannot use. PyTorch would only warn and report none."""
    try:
        torch.cuda.init()
    except AssertionError:  # a build without CUDA
        return 0
    except RuntimeError as error:
        # Until CUDA has started, `device_count` asks NVML, which works with a driver of any age.
        is_too_old = "too old" in str(error) and _has_visible_gpus()
        if torch.cuda.device_count() or is_too_old or _BROKEN_DRIVER.search(str(error)):
            raise _driver_error(str(error), key) from error
        return 0
    return torch.cuda.device_count()


def device_for(gpu: GpuInfo | None, world: World) -> torch.device:
    return torch.device("cuda", world.local_rank) if gpu else torch.device("cpu")


def dtype_for(precision: str, gpu: GpuInfo | None) -> tuple[torch.dtype, list[str]]:
    """The dtype to compute in, and notices for the user."""
    if precision == "float32" or (precision == "auto" and gpu is None):
        return torch.float32, []
    if gpu and gpu.capability < BF16_CAPABILITY:
        notice = f"{gpu.name} has no bf16, so the run is in float32: slower, and with twice the activations"
        return torch.float32, [notice]
    return torch.bfloat16, []


def cpu_has_bf16() -> bool:
    """Whether this CPU has instructions that multiply bf16. Without them, bf16 is several times slower."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def onednn_suits(dtype: torch.dtype) -> bool:
    """Whether linear layers on this CPU should go through oneDNN."""
    if dtype == torch.bfloat16:
        return cpu_has_bf16()
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


def usual_attention(dtype: torch.dtype, gpu: GpuInfo | None) -> str:
    """The attention back end to use, unless the settings or the start-up check choose another."""
    if gpu is None and dtype == torch.bfloat16 and cpu_has_bf16():
        return "bmm"
    return "sdpa"


def _has_visible_gpus() -> bool:
    """Look for GPUs without NVML, which a container may lack, and which PyTorch does not ask about MIG slices."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].startswith(("MIG-", "GPU-", *string.digits))
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _driver_error(cause: str, key: str) -> Exception:
    old_driver = re.search(r"too old \(found version (\d+)", cause)
    if old_driver:
        major, minor = divmod(int(old_driver[1]) // 10, 100)  # 12040 stands for 12.4
        return UserError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, but torch {torch.__version__} needs CUDA "
            f"{torch.version.cuda}; update the driver, or install torch and torchvision built for CUDA {major} "
            f"(see pytorch.org/get-started), or set {key}=cpu"
        )
    # After an OSError, a job of `dinotrain launch` is requeued without this node.
    error_type = OSError if _is_launched_with_gpus() else UserError
    return error_type(
        f"PyTorch cannot use this machine's GPUs ({cause.splitlines()[0]}); repair the NVIDIA driver, or in a "
        f"container set NVIDIA_DRIVER_CAPABILITIES=compute,utility, or set {key}=cpu"
    )


def _is_launched_with_gpus() -> bool:
    """Whether SLURM, and not torchrun, started this rank, in a job that was given GPUs."""
    return "SLURM_PROCID" in os.environ and "SLURM_JOB_GPUS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
