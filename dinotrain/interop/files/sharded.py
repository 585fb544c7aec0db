"""Reads another trainer's torch.distributed.checkpoint folder in one process, a tensor at a time, running no code."""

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
from dinotrain.runs.index import INDEX, load_metadata

# DINOv3's EMA is its teacher, unless the run distils; a folder for evaluation holds only that.
_ROLES = {
    r"model\.model_ema\.": "teacher.",
    r"model\.teacher\.": "frozen.",
    r"model\.(?=backbone\.|\w+_head\.)": "teacher.",
    r"model\.": "",
}


def is_sharded(path: Path) -> bool:
    """Also where the index has been lost, so that the message can say so."""
    return (path / INDEX).is_file() or any(path.glob("__0_*.distcp"))


def newest_sharded(folder: Path) -> Path | None:
    """Of an official output folder, or of its `ckpt`."""
    names = (path for parent in (folder / "ckpt", folder) for path in parent.glob("[0-9]*"))
    found = [path for path in names if re.fullmatch(r"[0-9]+(_keep)?", path.name) and path.is_dir()]
    found = [path for path in found if is_sharded(path) or (path.parent.name == "ckpt" and any(path.iterdir()))]
    return max(found, key=lambda path: (_step(path), -len(path.name)), default=None)


def ranks_that_wrote(folder: Path) -> int:
    """Each names its files by its rank. 0 for anything but a sharded folder."""
    return len({file.name.split("_")[2] for file in folder.glob("__*_*.distcp")})


def _step(path: Path) -> int:
    return int(re.findall("[0-9]+", path.name)[0])


def read_sharded(folder: Path) -> Tensors:
    reader = _Reader(folder)
    shapes = {name: tuple(entry.size) for name, entry in reader.tensors.items()}
    values = {name: reader.load(name) for name in ("iteration",) if name in reader.others}
    has_ema = any(name.startswith("model.model_ema.") for name in shapes)

    def renamed(name: str) -> str:
        for pattern, role in _ROLES.items():
            if found := re.match(pattern, name):
                return ("teacher." if role == "frozen." and not has_ema else role) + name[found.end() :]
        return name

    return Tensors(shapes, reader.whole).renamed(renamed)._replace(values=values)


class _Reader:
    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint.metadata import TensorStorageMetadata  # slow, and seldom needed

        self.folder = folder
        if not (folder / INDEX).is_file():
            whole = sorted((one.parent for one in folder.parent.glob(f"[0-9]*/{INDEX}")), key=_step)
            cause = f"if its job was killed, name {whole[-1]}" if whole else "a copy with `cp *` leaves that file out"
            raise UserError(f"{folder} is incomplete: its {INDEX} is missing ({cause})")
        try:
            with (folder / INDEX).open("rb") as file:
                index = load_metadata(file)
            entries, self._places = index.state_dict_metadata, index.storage_data
            self.tensors = {name: one for name, one in entries.items() if isinstance(one, TensorStorageMetadata)}
            self.others, ends = entries.keys() - self.tensors.keys(), dict[str, int]()
            for place in self._places.values():
                ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
            if outside := [name for name in ends if Path(name).name != name]:
                raise ValueError(f"it points to {outside[0]}, which is not in its folder")
        except Exception as error:  # a pickle can fail in any way
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"cannot read {folder / INDEX}: {str(error).splitlines()[0] if str(error) else repr(error)}"
            ) from error
        for name, end in sorted(ends.items()):
            if not (folder / name).is_file():
                raise UserError(f"{folder} is incomplete: the shard {name} is missing")
            if (size := (folder / name).stat().st_size) < end:
                raise UserError(f"{folder} is damaged: the shard {name} is cut short, at {size:,} of {end:,} bytes")

    def whole(self, name: str) -> Tensor:
        entry = self.tensors[name]
        chunks = {tuple(chunk.offsets): chunk for chunk in entry.chunks if math.prod(chunk.sizes)}
        if sum(math.prod(chunk.sizes) for chunk in chunks.values()) != math.prod(entry.size):
            raise UserError(f"{self.folder} is incomplete: it lacks parts of {name}")
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        for chunk in chunks.values():
            part = self.load(name, chunk.offsets)
            target = tensor[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))]
            if not isinstance(part, Tensor) or part.shape != target.shape:
                raise UserError(f"{self.folder} is damaged: a part of {name} does not fit its index")
            target.copy_(part)
        return tensor

    def load(self, name: str, offsets: torch.Size | None = None) -> Any:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        if (place := self._places.get(MetadataIndex(name, offsets))) is None:
            raise UserError(f"{self.folder} is incomplete: it lacks parts of {name}")
        with (self.folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            data = file.read(place.length)
        check_crcs(io.BytesIO(data), f"{name} in {self.folder / place.relative_path}")
        try:
            return torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception as error:  # on damaged bytes, it raises almost any type
            if is_out_of_memory(error):
                raise
            problem = "is damaged, or holds an object that only running code could load"
            raise UserError(f"{name} in {self.folder / place.relative_path} {problem}") from error
