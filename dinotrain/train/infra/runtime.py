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
_FORWARD_KERNELS = ("rope", "templates")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


@dataclass(frozen=True)
class Runtime:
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
    notices: tuple[str, ...]
    kernels: tuple[str, ...] = ()  # the fast paths in use, out of `KERNELS`
    float8_all_gather: bool = False
    cpu_paths: bool = False  # see `Block.use_cpu_paths`

    @property
    def numerics(self) -> str:
        return str(self.dtype).removeprefix("torch.") + (f" with {self.float8} float8" if self.float8 else "")

    @property
    def uses_fsdp(self) -> bool:
        """A lone rank in mixed precision may need it too, for a network too large to keep a bf16 copy of."""
        return self.world.size > 1 or self.dtype != torch.float32


def find_gpu(settings: ComputeConfig, world: World) -> GpuInfo | None:
    """This rank's GPU, or None for the CPU."""
    return gpu_for(settings.device, world, "compute.device")


def pci_addresses(world: World) -> list[str]:
    """Of the GPUs of this node's ranks. Asking opens no CUDA context."""
    gpus: list[Any] = [torch.cuda.get_device_properties(number) for number in range(world.local_size)]
    return [f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" for gpu in gpus]


def choose_runtime(config: Config, world: World, gpu: GpuInfo | None, here: bool = True) -> Runtime:
    """Unless the run is `here`, this machine's compiler and packages say nothing about the one that it will get."""
    check_world_size(config, world.size)
    settings = config.compute
    dtype, notices = _choose_dtype(config, gpu)
    bf16 = dtype == torch.bfloat16
    compiles = settings.wants_compiling(gpu is not None)
    if here and compiles and (obstacle := compiler_obstacle(gpu)):
        if settings.compile:
            raise UserError(f"compute.compile=true, but {obstacle}")
        compiles = False
        notices.append(f"the run is not compiled, and so slower, because {obstacle}")
    attention = usual_attention(dtype, gpu) if settings.attention == "auto" else settings.attention
    check_attention(attention, gpu is not None, bf16, here)
    float8 = None if settings.float8 == "none" else settings.float8
    if float8 and not bf16:
        float8 = None
        notices.append("float8 needs bf16 around it, so the linear maps are in float32")
    elif float8 and gpu is None and settings.precision == "auto":
        float8 = None
        notices.append("a CPU only emulates float8, so the linear maps are in bf16; compute.precision=bf16 emulates it")
    elif float8 and gpu and gpu.capability < FLOAT8_CAPABILITY:
        float8 = None
        notices.append(f"float8 needs an H100 or newer, so on {gpu.name} the linear maps are in bf16")
    elif float8 and not importlib.util.find_spec("torchao"):
        problem = f"compute.float8={float8} needs the package's `float8` extra; or set compute.float8=none"
        if here:
            raise UserError(problem)
        notices.append(warning(problem))

    shards = shard_size(settings, world.size, world.local_size)
    if settings.float8_all_gather and float8 and shards == 1:
        notices.append("the weights are not sharded here, so there is no all-gather to do in float8")

    is_eager_cpu = gpu is None and not compiles
    chunk_bytes = int((settings.loss_chunk_mib or (512 if gpu else 256)) * MIB)
    runtime = Runtime(
        world=world,
        device=device_for(gpu, world),
        dtype=dtype,
        float8=float8,
        attention=attention,
        packed=settings.packed,
        compile=compiles,
        activation_checkpointing=settings.recompute,
        shard_size=shards,
        keep_weights_bytes=int(settings.keep_weights_mib * MIB),
        chunking=Chunking(
            chunk_bytes, int(settings.keep_logits_mib * MIB), compiles, settings.chunked_loss, is_eager_cpu
        ),
        workers=usual_workers(config.data.workers, world, on_gpu=gpu is not None),
        notices=(),
        float8_all_gather=settings.float8_all_gather and float8 is not None and shards > 1,
        cpu_paths=is_eager_cpu and onednn_suits(dtype),
    )
    if here and (settings.kernels or settings.first_contact) and (obstacle := triton_obstacle(gpu)):
        raise UserError(f"compute.{'kernels' if settings.kernels else 'first_contact'} needs Triton, but {obstacle}")
    named, useful = settings.kernels or [], useful_kernels(config, runtime)
    notices += [f"this run has no work for the fast path {name!r}" for name in named if name not in useful]
    return replace(runtime, kernels=tuple(name for name in useful if name in named), notices=tuple(notices))


def _choose_dtype(config: Config, gpu: GpuInfo | None) -> tuple[torch.dtype, list[str]]:
    """Under `auto`, the one that the run has recorded, or else the device's fastest. Also returns notices."""
    if config.compute.precision != "auto":
        return dtype_for(config.compute.precision, gpu)
    fastest = "bf16" if gpu or cpu_has_bf16() else "float32"
    if not config.record.numerics:
        if gpu is None and fastest == "bf16" and active(config, Model):  # a layer of its own may need float32 inputs
            return torch.float32, ["with a Model plug-in a CPU stays in float32; compute.precision=bf16 is faster"]
        return dtype_for(fastest, gpu)
    kept = "float32" if config.record.numerics == "float32" else "bf16"
    dtype, notices = dtype_for(kept, gpu)
    if dtype != dtype_for(fastest, gpu)[0]:
        notices.append(f"the run stays in {kept}; compute.precision={fastest} would be faster on this machine")
    return dtype, notices


def useful_kernels(config: Config, runtime: Runtime, trains: bool = True) -> tuple[str, ...]:
    """The fast paths that this run has work for. Unless it `trains`, it has only forward passes."""
    model, is_vit = config.model, config.model.has_attention
    has_work = {
        "norm": is_vit,
        "gelu": is_vit and model.ffn == "mlp" and not runtime.float8,
        "rope": is_vit and model.position == "rope",
        "float8": is_vit and runtime.float8 == "rowwise",
        "float8_cublas": is_vit and runtime.float8 == "rowwise",
        "adamw": config.optim.name == "adamw" and not model.has_batch_norm,  # whose running statistics have an EMA too
        "templates": is_vit and runtime.compile and not config.compute.deterministic,  # timing chooses among them
    }
    return tuple(name for name in KERNELS if has_work[name] and (trains or name in _FORWARD_KERNELS))


def triton_obstacle(gpu: GpuInfo | None) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "it is not installed"
    if gpu:
        return compiler_obstacle(gpu)
    return None if os.environ.get("TRITON_INTERPRET") == "1" else "on a CPU it runs only with TRITON_INTERPRET=1"


def require_extras(settings: ComputeConfig, has_float8: bool) -> None:
    """A launched job runs in this environment, and would learn of their absence only after its wait in the queue."""
    needs = {"float8": ("torchao", has_float8 and settings.float8 != "none" and settings.precision != "float32")}
    for extra, (package, is_used) in (needs | {"xformers": ("xformers", settings.attention == "xformers")}).items():
        if is_used and not importlib.util.find_spec(package):
            raise UserError(f"these settings need {package}: install the package's `{extra}` extra")


def configure_torch(settings: ComputeConfig, device: torch.device, owns_process: bool = True) -> None:
    """Process-wide switches, to be set before the first kernel runs. The allocator's cannot be undone."""
    if device.type == "cpu" and owns_process:
        mallopt = ctypes.CDLL(None).mallopt
        if settings.recompute == "none":
            # glibc would hand large tensors back to the kernel, and faulting them in again takes a quarter of a step.
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, -1)
        else:  # memory matters more, and a heap with large tensors in it fragments
            mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        keep_varlen_from_cudnn()


def compiler_obstacle(gpu: GpuInfo | None) -> str | None:
    if gpu and gpu.capability < TRITON_CAPABILITY:
        return f"{gpu.name} is too old for Triton"
    variable, names = ("CC", ("gcc", "clang")) if gpu else ("CXX", ("g++", "clang++"))
    if not any(shutil.which(name) for name in (os.environ.get(variable, ""), *names)):
        return f"no compiler ({' or '.join(names)}) is installed"
    return None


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
