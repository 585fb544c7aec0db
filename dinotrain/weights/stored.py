"""Finds the kept teacher in a run folder, a checkpoint or a `backbone/` folder, and writes the last of these."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from os import PathLike
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dinotrain.config.fields import from_dict
from dinotrain.config.network import ViTSpec
from dinotrain.config.schema import Config
from dinotrain.distributed import fill_from_whole, is_main, whole
from dinotrain.errors import UserError
from dinotrain.runs import checkpoint
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.files import fresh_staging_folder, publish_folder, read_manifest, staging_path, write_manifest
from dinotrain.runs.folder import RunFolder

FORMAT = 1
MANIFEST = "backbone.json"
FILE_BYTES = 2 << 30  # bounds the memory of the rank that writes


@dataclass(frozen=True)
class StoredBackbone:
    spec: ViTSpec
    mean: list[float]
    std: list[float]
    image_size: int
    step: int
    load_into: Callable[[nn.Module], None]  # takes a ViT of this shape, sharded or not
    checkpoint: Checkpoint | None = None  # where it lies in one; verify that before loading


def open_backbone(model: str | PathLike[str]) -> StoredBackbone:
    """Of a run folder, the newest weights."""
    path = Path(model).expanduser()
    if (path / MANIFEST).exists():
        return _from_folder(path)
    found = []
    if ((run := RunFolder(path)).backbone / MANIFEST).exists():
        found.append(_from_folder(run.backbone))
    if saved := find_checkpoint(path):
        config, load = saved.config, partial(load_teacher, saved, prefix="backbone.")
        stats = config.data.mean, config.data.std
        found.append(StoredBackbone(config.model, *stats, config.crops.global_size, saved.step, load, saved))
    if not found:
        problem = (
            "is not a backbone folder, a checkpoint or a run folder with one" if path.exists() else "does not exist"
        )
        raise UserError(f"{path} {problem}")
    return max(found, key=lambda stored: stored.step)


def find_checkpoint(path: Path) -> Checkpoint | None:
    """`path` itself, or the newest checkpoint of that run."""
    paths = [path] if (path / checkpoint.MANIFEST).exists() else RunFolder(path).checkpoint_paths()
    return Checkpoint.open(paths[-1]) if paths else None


def load_teacher(saved: Checkpoint, module: nn.Module, prefix: str = "") -> None:
    """Fill `module` with the checkpoint's moving average, or with the part of it below `prefix`."""
    saved.load_into({f"ema.{prefix}{name}": weight.detach() for name, weight in module.named_parameters()})


def write_backbone(folder: Path, backbone: nn.Module, config: Config, step: int, file_bytes: int = FILE_BYTES) -> None:
    """Every rank calls it, to gather one tensor after another; the main rank writes."""
    parts = list(_parts(backbone, file_bytes))
    files = ["model.safetensors"]
    if len(parts) > 1:
        files = [f"model-{number:05d}-of-{len(parts):05d}.safetensors" for number in range(1, len(parts) + 1)]
    if is_main():
        fresh_staging_folder(folder)
    for file, part in zip(files, parts, strict=True):
        gathered = ((name, whole(weight)) for name, weight in part.items())
        tensors = {name: weight.cpu().contiguous() for name, weight in gathered if is_main()}
        if is_main():
            save_file(tensors, staging_path(folder) / file, metadata={"format": "pt"})
    if is_main():
        settings: dict[str, object] = {"model": asdict(config.model), "mean": config.data.mean, "std": config.data.std}
        settings |= {"image_size": config.crops.global_size, "step": step, "files": files}
        write_manifest(staging_path(folder) / MANIFEST, FORMAT, settings)
        for file in files:  # safetensors ignores the umask, and would hide them from colleagues
            shutil.copymode(staging_path(folder) / MANIFEST, staging_path(folder) / file)
        publish_folder(folder)


def _parts(backbone: nn.Module, file_bytes: int) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, weight in backbone.named_parameters():
        weight_bytes = weight.numel() * weight.element_size()
        if part and size + weight_bytes > file_bytes:
            yield part
            part, size = {}, 0
        part[name] = weight
        size += weight_bytes
    yield part


def _from_folder(folder: Path) -> StoredBackbone:
    stored = read_manifest(folder / MANIFEST, FORMAT)
    load = partial(_load_files, [folder / name for name in stored["files"]])
    spec = from_dict(ViTSpec, stored["model"])
    return StoredBackbone(spec, stored["mean"], stored["std"], stored["image_size"], stored["step"], load)


def _load_files(paths: list[Path], backbone: nn.Module) -> None:
    waiting = dict(backbone.named_parameters())
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                    weight = file.get_tensor(name)
                    if name not in waiting or waiting[name].shape != weight.shape:
                        raise UserError(f"{path} holds {name} {list(weight.shape)}, which its settings do not describe")
                    fill_from_whole(waiting.pop(name), weight)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is missing or damaged: {error}") from error
    if waiting:
        raise UserError(f"{paths[0].parent} lacks {', '.join(waiting)}")
