"""The result of kernel selection, as it is stored in a run's `fast_paths.json` and in the cache."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import metadata
from pathlib import Path

import torch

from dinotrain import kernels
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.errors import UserError
from dinotrain.train.infra.kernel_selection.messages import TIMED_OUT
from dinotrain.train.infra.kernel_selection.workloads import WorkloadShapes
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.cache import cache_root
from dinotrain.utils.files import read_manifest, write_manifest

FORMAT = 1
_PACKAGES = ("torch", "triton", "xformers", "torchao")

Machine = dict[str, str | None]  # the GPU's name, the libraries' versions, and a hash of our kernels' source


@dataclass(frozen=True)
class Choice:
    attention: str
    kernels: list[str]
    reasons: dict[str, str]  # for each fast path, why it is used or not
    machine: Machine
    key: str  # a hash of everything that the result depends on
    untried: list[str] = field(default_factory=list)  # fast paths for whose check time or memory ran out

    def applied_to(self, runtime: Runtime) -> Runtime:
        return replace(runtime, attention=self.attention, kernels=tuple(self.kernels))

    def save(self, path: Path) -> None:
        write_manifest(path, FORMAT, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Choice":
        stored = read_manifest(path, FORMAT)
        stored.setdefault("untried", [])
        try:
            selection = cls(**{entry.name: stored[entry.name] for entry in fields(cls)})
        except KeyError as error:
            raise UserError(f"{path} is damaged: it lacks {error}") from error
        # Earlier releases stored some timeouts as final results.
        timed_out = [name for name, reason in selection.reasons.items() if TIMED_OUT in reason]
        return replace(selection, untried=list(dict.fromkeys(selection.untried + timed_out)))


def read_from_cache(key: str) -> Choice | None:
    """Return the selection that an earlier job has cached, if it is readable and complete."""
    try:
        cached = Choice.read(_cache_path(key))
    except UserError:
        return None
    return None if cached.untried else cached


def write_to_cache(selection: Choice) -> None:
    path = _cache_path(selection.key)
    with suppress(OSError):  # Without a cache, the next job merely repeats the check.
        path.parent.mkdir(parents=True, exist_ok=True)
        selection.save(path)


def selection_key(settings: ComputeConfig, runtime: Runtime, shapes: WorkloadShapes, machine: Machine) -> str:
    requested = settings.attention, settings.kernels, settings.deterministic
    is_single_rank = runtime.world.size == 1
    execution = str(runtime.dtype), runtime.float8, runtime.compile, runtime.activation_checkpointing, is_single_rank
    is_sharded = runtime.shard_size > 1
    description = json.dumps([machine, asdict(shapes), requested, execution, is_sharded])
    return hashlib.sha256(description.encode()).hexdigest()[:24]


def describe_machine(device: torch.device) -> Machine:
    on_gpu = device.type == "cuda"
    kernel_files = sorted(Path(kernels.__file__).parent.glob("*.py"))
    kernel_source = b"".join(path.read_bytes() for path in kernel_files)
    return {
        "gpu": torch.cuda.get_device_name(device) if on_gpu else "the CPU",
        "cuda": torch.version.cuda,
        "cudnn": str(torch.backends.cudnn.version()) if on_gpu else None,
        **{package: _installed_version(package) for package in _PACKAGES},
        "kernels": hashlib.sha256(kernel_source).hexdigest()[:12],
    }


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cache_path(key: str) -> Path:
    return cache_root() / "first_contact" / f"{key}.json"
