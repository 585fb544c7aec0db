"""The choice of device and precision, which training and inference share, and on which all machines must agree."""

import os
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from dinotrain.distributed.collectives import World, on_all_ranks, process_group
from dinotrain.errors import UserError
from dinotrain.utils.host import host_name

TRITON_CAPABILITY, BF16_CAPABILITY, FLOAT8_CAPABILITY = (7, 0), (8, 0), (9, 0)
# CUDA's errors for a fabric manager that is not running, and for libraries that do not match the kernel's driver.
_BROKEN_DRIVER = re.compile(r"Error 80[234]\b")


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]


def count_gpus(key: str) -> int:
    """Refuses a machine whose GPUs PyTorch cannot use, where PyTorch itself would only warn and report none."""
    try:
        torch.cuda.init()
    except AssertionError:  # a build without CUDA
        return 0
    except RuntimeError as error:
        # Until CUDA has started, NVML counts the GPUs, and it works with a driver of any age.
        is_too_old = "too old" in str(error) and _shows_gpus()
        if torch.cuda.device_count() or is_too_old or _BROKEN_DRIVER.search(str(error)):
            raise _driver_error(str(error), key) from error
        return 0
    return torch.cuda.device_count()


def _shows_gpus() -> bool:
    """Without NVML, which a container may lack, and which PyTorch does not ask about MIG slices."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].startswith(("MIG-", "GPU-", *string.digits))
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _driver_error(cause: str, key: str) -> Exception:
    if found := re.search(r"too old \(found version (\d+)", cause):
        major, minor = divmod(int(found[1]) // 10, 100)
        return UserError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, but torch {torch.__version__} needs CUDA "
            f"{torch.version.cuda}; update the driver, or install torch and torchvision built for CUDA {major} "
            f"(see pytorch.org/get-started), or set {key}=cpu"
        )
    error_type = OSError if _is_launched_with_gpus() else UserError  # the job is then requeued without this node
    return error_type(
        f"PyTorch cannot use this machine's GPUs ({cause.splitlines()[0]}); repair the NVIDIA driver, or in a "
        f"container set NVIDIA_DRIVER_CAPABILITIES=compute,utility, or set {key}=cpu"
    )


def _is_launched_with_gpus() -> bool:
    return "SLURM_PROCID" in os.environ and "SLURM_JOB_GPUS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


def gpu_for(device: str, world: World, key: str) -> GpuInfo | None:
    """This rank's GPU, or None for the CPU. `device` is the value of the setting `key`."""
    if device == "cpu":
        return None
    count = count_gpus(key)
    if device == "auto" and not count:
        return None
    if world.local_size > count:
        if _is_launched_with_gpus():
            raise OSError(f"this node shows {count} GPUs for its {world.local_size} ranks")  # a requeue may cure it
        raise UserError(f"this node has {count} GPUs for {world.local_size} processes; start fewer, or set {key}=cpu")
    return GpuInfo(torch.cuda.get_device_name(world.local_rank), torch.cuda.get_device_capability(world.local_rank))


@contextmanager
def checked_together(world: World, timeout_s: float) -> Iterator[dict[str, str]]:
    """For checks before the process group exists. Every rank enters it, and a UserError within stops all machines.

    It yields a table for what must be the same on all of them: what this machine has, by the remedy for a difference.
    """
    must_match: dict[str, str] = {}
    if world.local_size == world.size:  # its launcher ends the other ranks
        yield must_match
        return
    refusal = None
    try:
        yield must_match
    except UserError as error:
        refusal = str(error)
    with process_group(world, torch.device("cpu"), timeout_s):
        reports = on_all_ranks(lambda: (f"{host_name()} (rank {world.rank})", must_match, refusal))
    machines, tables, refusals = zip(*reports, strict=True)
    for remedy, first in tables[0].items():
        for machine, table in zip(machines, tables, strict=True):
            if table.get(remedy, first) != first:
                difference = f"{machines[0]} has {first}, and {machine} has {table[remedy]}"
                raise UserError(f"the machines differ: {difference}; {remedy}")
    for machine, cause in zip(machines, refusals, strict=True):
        if cause:
            raise UserError(cause if len(set(refusals)) == 1 else f"on the machine {machine}: {cause}")


def agreed_gpu(device: str, world: World, key: str, timeout_s: float) -> GpuInfo | None:
    """`gpu_for`, which every rank calls. All machines stop if one refuses, or if only some have GPUs."""
    with checked_together(world, timeout_s) as must_match:
        gpu = gpu_for(device, world, key)
        must_match[f"give each a GPU, or set {key}=cpu"] = "a GPU" if gpu else "no GPU"
    return gpu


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
