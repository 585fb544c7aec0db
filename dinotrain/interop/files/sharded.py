"""Reads an official trainer's torch.distributed.checkpoint folder in one process, one tensor at a time."""

import io
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.interop.files.crc import check_crcs
from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.runs.dcp_metadata import ByteRange, DcpMetadata
from dinotrain.runs.index import INDEX


def is_sharded(path: Path) -> bool:
    """True also for a folder that has lost its index, so that the error can name that as the cause."""
    return (path / INDEX).is_file() or any(path.glob("__0_*.distcp"))


def newest_sharded(folder: Path) -> Path | None:
    """The newest checkpoint in an official output folder, or in its `ckpt/`. It may be incomplete."""
    candidates = [*(folder / "ckpt").glob("[0-9]*"), *folder.glob("[0-9]*")]
    checkpoints = [path for path in candidates if _is_checkpoint_folder(path)]
    # Of `N` and its copy `N_keep`, the shorter name wins.
    return max(checkpoints, key=lambda path: (_step_in_name(path), -len(path.name)), default=None)


def _is_checkpoint_folder(path: Path) -> bool:
    if not (re.fullmatch(r"[0-9]+(_keep)?", path.name) and path.is_dir()):
        return False
    return is_sharded(path) or (path.parent.name == "ckpt" and any(path.iterdir()))


def _step_in_name(path: Path) -> int:
    return int(re.findall("[0-9]+", path.name)[0])


def count_writing_ranks(folder: Path) -> int:
    """Each rank names its files `__RANK_N.distcp`. Returns 0 for anything but a sharded folder."""
    return len({file.name.split("_")[2] for file in folder.glob("__*_*.distcp")})


def read_sharded(folder: Path) -> Tensors:
    """The networks get the prefixes `student.`, `teacher.` (the EMA) and `frozen.` (a distillation's teacher)."""
    reader = _ShardedReader(folder)
    values = {}
    if "iteration" in reader.metadata.object_names:
        values["iteration"] = reader.read_object("iteration")
    tensors = Tensors(reader.metadata.shapes, reader.read_tensor, values)
    has_separate_ema = tensors.has_prefix("model.model_ema.")
    return tensors.rename(lambda name: _name_by_role(name, has_separate_ema))


def _name_by_role(name: str, has_separate_ema: bool) -> str:
    """DINOv3's `teacher` is the EMA, unless the run distils and so keeps the EMA as `model_ema`."""
    if not name.startswith("model."):
        return name
    name = name.removeprefix("model.")
    if name.startswith("model_ema."):
        return "teacher." + name.removeprefix("model_ema.")
    if name.startswith("teacher.") and has_separate_ema:
        return "frozen." + name.removeprefix("teacher.")
    if re.match(r"backbone\.|\w+_head\.", name):  # a checkpoint for evaluation holds only the EMA
        return "teacher." + name
    return name


class _ShardedReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata, file_sizes = _read_index(folder)
        _check_files(folder, file_sizes)

    def read_tensor(self, name: str) -> Tensor:
        incomplete = UserError(f"{self.folder} is incomplete: it lacks parts of {name}")
        try:
            chunks = {chunk.offsets: chunk for chunk in self.metadata.chunks(name)}  # replicas count once
        except LookupError as error:
            raise incomplete from error
        shape = self.metadata.shapes[name]
        if sum(chunk.sizes.numel() for chunk in chunks.values()) != math.prod(shape):
            raise incomplete

        tensor = torch.empty(shape, dtype=self.metadata.dtype(name))
        for offsets, sizes, location in chunks.values():
            part = self._load(name, location)
            block = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            if not isinstance(part, Tensor) or part.shape != tensor[block].shape:
                raise UserError(f"{self.folder} is damaged: a part of {name} does not fit its index")
            tensor[block].copy_(part)
        return tensor

    def read_object(self, name: str) -> Any:
        try:
            location = self.metadata.locate(name)
        except LookupError as error:
            raise UserError(f"{self.folder} is incomplete: {error}") from error
        return self._load(name, location)

    def _load(self, name: str, location: ByteRange) -> Any:
        path = self.folder / location.file
        with path.open("rb") as file:
            file.seek(location.offset)
            data = file.read(location.length)
        check_crcs(io.BytesIO(data), f"{name} in {path}")
        try:
            return torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception as error:  # on damaged bytes, torch.load raises almost any type
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{name} in {path} is damaged, or holds an object that only running code could load"
            ) from error


def _read_index(folder: Path) -> tuple[DcpMetadata, dict[str, int]]:
    """Returns the index, and the size that it expects of each file."""
    path = folder / INDEX
    if not path.is_file():
        raise UserError(f"{folder} is incomplete: its {INDEX} is missing ({_missing_index_hint(folder)})")
    try:
        with path.open("rb") as file:
            metadata = DcpMetadata(file)
        file_sizes = metadata.file_sizes()
        for name in file_sizes:
            if Path(name).name != name:
                raise ValueError(f"it points to {name}, which is not in its folder")
    except Exception as error:  # a pickle can fail in any way
        if is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0] if str(error) else repr(error)
        raise UserError(f"cannot read {path}: {cause}") from error
    return metadata, file_sizes


def _missing_index_hint(folder: Path) -> str:
    complete = sorted((index.parent for index in folder.parent.glob(f"[0-9]*/{INDEX}")), key=_step_in_name)
    if complete:
        return f"if its job was killed, name {complete[-1]}"
    return "a copy with `cp *` leaves that file out"


def _check_files(folder: Path, file_sizes: dict[str, int]) -> None:
    for name, expected in sorted(file_sizes.items()):
        if not (folder / name).is_file():
            raise UserError(f"{folder} is incomplete: the shard {name} is missing")
        size = (folder / name).stat().st_size
        if size < expected:
            raise UserError(f"{folder} is damaged: the shard {name} is cut short, at {size:,} of {expected:,} bytes")
