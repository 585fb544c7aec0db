"""Files of named tensors, read and written one tensor at a time. Reading them runs no code."""

import argparse
import json
import os
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dinotrain.errors import UserError

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}
_SCALAR = np.float64(0).__reduce__()[0]
# Plain data that whole training checkpoints hold beside their tensors: arguments, and rates from NumPy.
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, _SCALAR]
_HARMLESS += [np.dtypes.Int64DType, (_SCALAR, "numpy.core.multiarray.scalar")]


class Tensors(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    get: Callable[[str], Tensor]

    def renamed(self, rename: Callable[[str], str | None]) -> "Tensors":
        """Without those that get no name."""
        old = {new: name for name in self.shapes if (new := rename(name))}
        return Tensors({new: self.shapes[name] for new, name in old.items()}, lambda name: self.get(old[name]))


def read_tensors(paths: Iterable[Path]) -> Tensors:
    """In a `.pth`, the names of nested dictionaries are joined by dots."""
    shapes: dict[str, tuple[int, ...]] = {}
    getters: dict[str, Callable[[str], Tensor]] = {}
    for path in paths:
        part = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
        shapes |= part.shapes
        getters |= dict.fromkeys(part.shapes, part.get)
    return Tensors(shapes, lambda name: getters[name](name))


def _read_safetensors(path: Path) -> Tensors:
    @contextmanager
    def opened() -> Any:  # anew for each tensor, so that what was read does not stay mapped
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is missing or damaged: {error}") from error

    def get(name: str) -> Tensor:
        with opened() as file:
            return file.get_tensor(name)

    with opened() as file:
        return Tensors({name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}, get)  # noqa: SIM118


def _read_pickle(path: Path) -> Tensors:
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is no file of weights, or holds objects that only running code could load") from error
    except Exception as error:  # on a damaged file, it raises almost any type
        raise UserError(f"{path} is damaged, or no file of weights ({str(error).partition('.')[0]})") from error
    tensors = _flattened(content, "", depth=3)
    return Tensors({name: tuple(tensor.shape) for name, tensor in tensors.items()}, lambda name: tensors[name].detach())


def _flattened(content: Any, prefix: str, depth: int) -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {prefix[:-1]: content}
    parts = content.items() if isinstance(content, dict) and depth else ()
    return {
        name: tensor for key, part in parts for name, tensor in _flattened(part, f"{prefix}{key}.", depth - 1).items()
    }


def write_tensors(path: Path, like: Mapping[str, Tensor], get: Callable[[str], Tensor]) -> None:
    """`like` gives the shapes and types. Both libraries' writers want all tensors at once, which 7B cannot afford."""
    flat = path.with_suffix(".safetensors")
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names, end = sorted(like, key=lambda name: -like[name].itemsize), 0  # so that every tensor is aligned
    for name in names:
        offsets = [end, end := end + like[name].numel() * like[name].itemsize]
        header[name] = {"dtype": _TYPE_NAMES[like[name].dtype], "shape": like[name].shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with flat.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = get(name).to("cpu", like[name].dtype).reshape(-1).contiguous()
            if tensor.numel():
                file.write(tensor.view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
    if path != flat:  # from the disk, through the page cache

        def mapped(name: str) -> Tensor:
            start, stop = header[name]["data_offsets"]
            data = np.memmap(flat, np.uint8, "c", 8 + len(text) + start, (stop - start,))
            return torch.from_numpy(data).view(like[name].dtype).view(like[name].shape)

        torch.save({name: mapped(name) for name in like}, path)
        flat.unlink()
