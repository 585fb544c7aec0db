"""Chooses how this machine computes the step, and refuses what it cannot do."""

import ctypes
import importlib.util
import os
import shutil
from dataclasses import dataclass, replace
from typing import Any

import torch

from dinotrain.config.ranks import check_world_size, shard_size
from dinotrain.config.schema.operation import KERNELS, ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.loader import Workers, usual_workers
from dinotrain.distributed.devices import (
    FLOAT8_CAPABILITY,
    TRITON_CAPABILITY,
    GpuInfo,
    cpu_has_bf16,
    device_for,
    dtype_for,
    gpu_for,
    onednn_suits,
    usual_attention,
)
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError, warning
from dinotrain.kernels.attention import import_xformers
from dinotrain.kernels.prototypes import Chunking
from dinotrain.plugins.base import Model
from dinotrain.plugins.selection import active
from dinotrain.utils.torch_internals import keep_varlen_from_cudnn

MIB = 1 << 20
_FORWARD_KERNELS = ("norm", "rope", "templates")  # the fast paths that speed up a forward pass
_WIDE_VIT = 1536  # the width of a ViT-g
# The options of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class Runtime:
    """The `compute.*` settings as they apply on this machine, with every `auto` resolved."""

    world: World
    device: torch.device
    dtype: torch.dtype
    float8: str | None  # torchao's name for the scaling
    attention: str
    packed: bool
    compile: bool
    activation_checkpointing: str
    shard_size: int  # ranks that together hold one copy of the weights
    keep_weights_bytes: int
    chunking: Chunking
    workers: Workers
    notices: tuple[str, ...]  # lines for the log, about settings that could not be applied in full
    kernels: tuple[str, ...] = ()  # the fast paths in use, out of `KERNELS`
    float8_all_gather: bool = False
    ranks_share_kernels: bool = True  # False for a teacher of several students, whose groups each choose their own
    cpu_paths: bool = False  # whether the blocks use oneDNN and the other fast paths of a CPU in eager mode

    @property
    def numerics(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        return f"{precision} with {self.float8} float8" if self.float8 else precision

    @property
    def saves_memory(self) -> bool:
        return self.activation_checkpointing != "none"

    @property
    def uses_fsdp(self) -> bool:
        """A single rank in mixed precision may need FSDP too, if its network is too large to keep a bf16 copy of."""
        return self.world.size > 1 or self.dtype != torch.float32


def find_gpu(settings: ComputeConfig, world: World) -> GpuInfo | None:
    """This rank's GPU, or None for the CPU."""
    return gpu_for(settings.device, world, "compute.device")


def pci_addresses(world: World) -> list[str]:
    """Return the PCI addresses of the GPUs of this node's ranks, without opening a CUDA context."""
    gpus: list[Any] = [torch.cuda.get_device_properties(number) for number in range(world.local_size)]
    return [f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" for gpu in gpus]


def choose_runtime(config: Config, world: World, gpu: GpuInfo | None, here: bool = True) -> Runtime:
    """Decide how the step is computed on `gpu`, or on the CPU if that is None.

    `here` is False when a job is planned for another machine, about which this one's compiler and packages say nothing.
    Before training, `fit_checkpointing` fits the result to the GPU's memory, for which it needs the frozen teacher.
    """
    check_world_size(config, world.size)
    settings = config.compute
    on_gpu = gpu is not None
    dtype, notices = _choose_dtype(config, gpu)
    compiles = _choose_compilation(settings, gpu, here, notices)
    attention = usual_attention(dtype, gpu) if settings.attention == "auto" else settings.attention
    check_attention(attention, on_gpu, dtype == torch.bfloat16, here)
    float8 = _choose_float8(settings, dtype, gpu, here, notices)

    shards = shard_size(settings, world.size, world.local_size)
    wants_float8_all_gather = settings.float8_all_gather and float8 is not None
    if wants_float8_all_gather and shards == 1:
        notices.append("the weights are not sharded here, so there is no all-gather to do in float8")

    runtime = Runtime(
        world=world,
        device=device_for(gpu, world),
        dtype=dtype,
        float8=float8,
        attention=attention,
        packed=settings.packed,
        compile=compiles,
        activation_checkpointing=_choose_checkpointing(config),
        shard_size=shards,
        keep_weights_bytes=int(settings.keep_weights_mib * MIB),
        chunking=_choose_chunking(settings, on_gpu, compiles),
        workers=usual_workers(config.data.workers, world, on_gpu=on_gpu),
        notices=(),
        float8_all_gather=wants_float8_all_gather and shards > 1,
        cpu_paths=not on_gpu and not compiles and onednn_suits(dtype),
    )
    if here:
        _require_triton(settings, gpu)
    kernels = _choose_listed_kernels(config, runtime, notices)
    return replace(runtime, kernels=kernels, notices=tuple(notices))


def _choose_dtype(config: Config, gpu: GpuInfo | None) -> tuple[torch.dtype, list[str]]:
    """Return the precision and notices. `auto` means the one that the run has recorded, or the device's fastest."""
    if config.compute.precision != "auto":
        return dtype_for(config.compute.precision, gpu)
    fastest = "bf16" if gpu or cpu_has_bf16() else "float32"
    if not config.record.numerics:
        if gpu is None and fastest == "bf16" and active(config, Model):  # The plug-in's layers may need float32 inputs.
            return torch.float32, ["with a Model plug-in a CPU stays in float32; compute.precision=bf16 is faster"]
        return dtype_for(fastest, gpu)
    recorded = "float32" if config.record.numerics == "float32" else "bf16"
    dtype, notices = dtype_for(recorded, gpu)
    fastest_dtype, _ = dtype_for(fastest, gpu)
    if dtype != fastest_dtype:
        notices.append(f"the run stays in {recorded}; compute.precision={fastest} would be faster on this machine")
    return dtype, notices


def _choose_compilation(settings: ComputeConfig, gpu: GpuInfo | None, here: bool, notices: list[str]) -> bool:
    if not settings.wants_compiling(gpu is not None):
        return False
    obstacle = compiler_obstacle(gpu) if here else None
    if obstacle is None:
        return True
    if settings.compile:
        raise UserError(f"compute.compile=true, but {obstacle}")
    notices.append(f"the run is not compiled, and so slower, because {obstacle}")
    return False


def _choose_float8(
    settings: ComputeConfig, dtype: torch.dtype, gpu: GpuInfo | None, here: bool, notices: list[str]
) -> str | None:
    """Return the float8 scaling to use, or None where the settings or the device rule it out."""
    if settings.float8 == "none":
        return None
    if dtype != torch.bfloat16:
        notices.append("float8 needs bf16 around it, so the linear maps are in float32")
        return None
    if gpu is None and settings.precision == "auto":
        notices.append("a CPU only emulates float8, so the linear maps are in bf16; compute.precision=bf16 emulates it")
        return None
    if gpu and gpu.capability < FLOAT8_CAPABILITY:
        notices.append(f"float8 needs an H100 or newer, so on {gpu.name} the linear maps are in bf16")
        return None
    if not importlib.util.find_spec("torchao"):
        problem = f"compute.float8={settings.float8} needs the package's `float8` extra; or set compute.float8=none"
        if here:
            raise UserError(problem)
        notices.append(warning(problem))
    return settings.float8


def _choose_checkpointing(config: Config) -> str:
    """Resolve `auto` for a device whose memory is unknown, such as a CPU, which shares it with other programs."""
    if config.compute.recompute != "auto":
        return config.compute.recompute
    is_wide_vit = config.model.has_attention and config.model.dim >= _WIDE_VIT
    return "full" if is_wide_vit else "none"


def _choose_chunking(settings: ComputeConfig, on_gpu: bool, compiles: bool) -> Chunking:
    default_chunk_mib = 512 if on_gpu else 256
    return Chunking(
        chunk_bytes=int((settings.loss_chunk_mib or default_chunk_mib) * MIB),
        keep_bytes=int(settings.keep_logits_mib * MIB),
        compiled=compiles,
        enabled=settings.chunked_loss,
        tiled=not on_gpu and not compiles,
    )


def _require_triton(settings: ComputeConfig, gpu: GpuInfo | None) -> None:
    if not (settings.kernels or settings.first_contact):
        return
    obstacle = triton_obstacle(gpu)
    if obstacle:
        key = "compute.kernels" if settings.kernels else "compute.first_contact"
        raise UserError(f"{key} needs Triton, but {obstacle}")


def _choose_listed_kernels(config: Config, runtime: Runtime, notices: list[str]) -> tuple[str, ...]:
    """Return the entries of `compute.kernels` that have work to do. If it is null, kernel selection decides later."""
    listed = config.compute.kernels or []
    useful = useful_kernels(config, runtime)
    for name in listed:
        if name not in useful:
            notices.append(f"this run has no work for the fast path {name!r}")
    return tuple(name for name in useful if name in listed)


def useful_kernels(config: Config, runtime: Runtime, trains: bool = True) -> tuple[str, ...]:
    """Return the fast paths that this run has work for. Unless it `trains`, it has only forward passes."""
    model = config.model
    # The AdamW kernel does not average BatchNorm's running statistics, which have an EMA too.
    has_work = {"adamw": config.optim.name == "adamw" and not model.has_batch_norm}
    if model.has_attention:
        has_work |= {
            "norm": True,
            "gelu": model.ffn == "mlp" and not runtime.float8,
            "rope": model.position == "rope",
            "float8": runtime.float8 == "rowwise",
            "float8_cublas": runtime.float8 == "rowwise",
            "templates": runtime.compile and not config.compute.deterministic,  # Inductor chooses them by timing.
        }
    return tuple(name for name in KERNELS if has_work.get(name) and (trains or name in _FORWARD_KERNELS))


def triton_obstacle(gpu: GpuInfo | None) -> str | None:
    """Return why Triton kernels cannot run here, or None if they can."""
    if not importlib.util.find_spec("triton"):
        return "it is not installed"
    if gpu:
        return compiler_obstacle(gpu)
    return None if os.environ.get("TRITON_INTERPRET") == "1" else "on a CPU it runs only with TRITON_INTERPRET=1"


def compiler_obstacle(gpu: GpuInfo | None) -> str | None:
    """Return why `torch.compile` cannot run here, or None if it can."""
    if gpu and gpu.capability < TRITON_CAPABILITY:
        return f"{gpu.name} is too old for Triton"
    variable = "CC" if gpu else "CXX"
    compilers = ("gcc", "clang") if gpu else ("g++", "clang++")
    if not any(shutil.which(name) for name in (os.environ.get(variable, ""), *compilers)):
        return f"no compiler ({' or '.join(compilers)}) is installed"
    return None


def require_extras(settings: ComputeConfig, has_float8: bool) -> None:
    """Refuse to launch a job that lacks a package, which it would otherwise notice only after waiting in the queue."""
    if has_float8 and settings.float8 != "none" and settings.precision != "float32":
        _require_package("torchao", extra="float8")
    if settings.attention == "xformers":
        _require_package("xformers", extra="xformers")


def _require_package(package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise UserError(f"these settings need {package}: install the package's `{extra}` extra")


def configure_torch(
    settings: ComputeConfig, device: torch.device, owns_process: bool = True, saves_memory: bool = False
) -> None:
    """Set the process-wide switches. Call this before the first kernel runs.

    With `saves_memory`, a CPU returns freed tensors to the operating system, which is slower.
    """
    if device.type == "cpu" and owns_process:  # The allocator's settings cannot be undone.
        _tune_allocator(saves_memory)
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        keep_varlen_from_cudnn()


def _tune_allocator(saves_memory: bool) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    if saves_memory:
        # A heap with large tensors in it fragments, so they are mapped separately.
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
    else:
        # glibc would hand large tensors back to the kernel, and faulting them in again takes a quarter of a step.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def check_attention(backend: str, on_gpu: bool, bf16: bool, here: bool = True) -> None:
    if backend in ("varlen", "xformers") and not on_gpu:
        raise UserError(f"compute.attention={backend} has no CPU kernel; use compute.attention=sdpa")
    if backend == "bmm" and on_gpu:
        raise UserError("compute.attention=bmm is for a CPU; use compute.attention=sdpa")
    if backend == "varlen" and not bf16:
        raise UserError("compute.attention=varlen needs bf16; use compute.attention=sdpa")
    if backend == "xformers" and here:
        try:
            import_xformers()
        except ImportError as error:
            raise UserError(f"compute.attention=xformers needs the package's `xformers` extra: {error}") from error
