"""Files of named tensors, read and written one tensor at a time. Reading them runs no code."""

import json
import mmap
import os
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dinotrain.errors import UserError, os_error_behind
from dinotrain.interop.files.crc import check_file_once
from dinotrain.interop.files.pickles import read_pickle
from dinotrain.utils.files import naming

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}
_MOST_MAPPED = 256 << 20
_MOST_MAPPED_SAFETENSORS = 16 << 20


class Tensors(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    get: Callable[[str], Tensor]
    values: Mapping[str, Any] = {}  # what else the file holds, such as a training run's arguments

    def renamed(self, rename: Callable[[str], str | None]) -> "Tensors":
        """Without those that get no name."""
        old = {new: name for name in self.shapes if (new := rename(name))}
        return Tensors({new: self.shapes[name] for new, name in old.items()}, lambda name: self.get(old[name]))


def read_tensors(paths: Iterable[Path]) -> Tensors:
    """In a `.pth`, the names of nested dictionaries are joined by dots."""
    shapes: dict[str, tuple[int, ...]] = {}
    getters: dict[str, Callable[[str], Tensor]] = {}
    values: dict[str, Any] = {}
    for path in paths:
        part = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
        shapes |= part.shapes
        values |= part.values
        getters |= dict.fromkeys(part.shapes, part.get)
    return Tensors(shapes, lambda name: getters[name](name), values)


def _read_safetensors(path: Path) -> Tensors:
    mapped: Any = None
    bytes_read = 0

    @contextmanager
    def naming_damage() -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is missing or damaged: {error}") from error

    def get(name: str) -> Tensor:
        nonlocal mapped, bytes_read
        with naming_damage():
            # Anew, so that what was read does not stay mapped; but not for each tensor, as it parses the whole header.
            if mapped is None or bytes_read > _MOST_MAPPED_SAFETENSORS:
                mapped, bytes_read = safe_open(path, framework="pt"), 0
            tensor = mapped.get_tensor(name)
        bytes_read += tensor.nbytes
        return tensor

    with naming_damage(), safe_open(path, framework="pt") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        values = file.metadata() or {}
    for name, text in values.items():
        with suppress(ValueError, RecursionError):
            values[name] = json.loads(text)
    return Tensors(shapes, get, values)


def _read_pickle(path: Path) -> Tensors:
    content = read_pickle(path)
    shapes = {name: tuple(value.shape) for name, value in content.items() if isinstance(value, Tensor)}
    values = {name: value for name, value in content.items() if name not in shapes}
    is_mapped, bytes_read = zipfile.is_zipfile(path), 0

    def get(name: str) -> Tensor:
        nonlocal content, bytes_read
        if not bytes_read:
            check_file_once(path)
        if is_mapped and bytes_read > _MOST_MAPPED:  # anew, so that what was read does not stay mapped
            content, bytes_read = read_pickle(path), 0
        bytes_read += content[name].nbytes
        return content[name].detach()

    return Tensors(shapes, get, values)


def write_tensors(
    path: Path,
    like: Mapping[str, Tensor],
    get: Callable[[str], Tensor],
    wrap: Callable[[dict[str, Tensor]], object] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`like` gives the shapes and types. Both libraries' writers want all tensors at once, which 7B cannot afford.

    `wrap` makes what a `.pth` holds from its tensors. Without it, that is a state dict whose attributes are the
    `metadata`, so that `load_state_dict` meets no unknown key.
    """
    flat = path.with_suffix(".safetensors")
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    names, end = sorted(like, key=lambda name: -like[name].itemsize), 0  # so that every tensor is aligned
    for name in names:
        offsets = [end, end := end + like[name].numel() * like[name].itemsize]
        header[name] = {"dtype": _TYPE_NAMES[like[name].dtype], "shape": like[name].shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with _writing(flat) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = get(name).to("cpu", like[name].dtype).reshape(-1).contiguous()
            if tensor.numel():
                file.write(tensor.view(torch.uint8).numpy().data)
    if path != flat:  # from the disk, through the page cache
        with flat.open("rb") as source:
            pages = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY)

        def mapped(name: str) -> Tensor:
            offset, one = 8 + len(text) + header[name]["data_offsets"][0], like[name]
            return torch.frombuffer(pages, dtype=one.dtype, count=one.numel(), offset=offset).view(one.shape)

        tensors = {name: mapped(name) for name in like}
        content = wrap(tensors) if wrap else _state_dict(tensors, metadata or {})
        with _writing(path) as file:  # given a path, torch.save reports no errno
            torch.save(content, cast(BinaryIO, _Unmapping(file, pages)))
        flat.unlink()


def _state_dict(tensors: dict[str, Tensor], attributes: Mapping[str, str]) -> OrderedDict[str, Tensor]:
    state = OrderedDict(tensors)
    vars(state).update(attributes)
    return state


class _Unmapping:
    """A file that lets go of the pages which `torch.save` has read, or they would all count as this process's."""

    def __init__(self, file: BinaryIO, pages: mmap.mmap) -> None:
        self._file, self._pages, self.flush = file, pages, file.flush

    def write(self, data: bytes) -> int:
        written = self._file.write(data)
        self._pages.madvise(mmap.MADV_DONTNEED)
        return written


@contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    """A failure keeps its errno, by which a job decides whether to requeue, and names the file."""
    with naming(path), path.open("wb") as file:
        try:
            yield file
        except RuntimeError as error:
            raise os_error_behind(error) or error from None
        file.flush()
        os.fsync(file.fileno())
