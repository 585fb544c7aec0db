"""Reads and writes `.safetensors` and `.pth` files one tensor at a time, so that a 7B model needs little memory."""

import json
import mmap
import os
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dinotrain.errors import UserError, os_error_behind
from dinotrain.interop.files.crc import check_file_once
from dinotrain.interop.files.pickles import read_pickle
from dinotrain.utils.files import naming

GetTensor = Callable[[str], Tensor]  # reads a whole tensor, given its name
Shapes = Mapping[str, tuple[int, ...]]  # by tensor name

_SAFETENSORS_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}
# Pages that were read stay mapped until their file is opened again, so a reader reopens it after this many bytes.
# Reopening for each tensor would be slow, because it parses the whole header.
_REOPEN_PICKLE_BYTES = 256 << 20
_REOPEN_SAFETENSORS_BYTES = 16 << 20


@dataclass(frozen=True)
class Tensors:
    """Named tensors whose shapes are known, and whose values are read on demand."""

    shapes: dict[str, tuple[int, ...]]
    get: GetTensor
    values: Mapping[str, Any] = field(default_factory=dict)  # the file's other entries, such as a run's arguments

    def rename(self, new_name: Callable[[str], str | None]) -> "Tensors":
        """Returns the same tensors under new names. A tensor is dropped if its new name is None."""
        old_names = {}
        for old in self.shapes:
            if new := new_name(old):
                old_names[new] = old
        shapes = {new: self.shapes[old] for new, old in old_names.items()}
        return Tensors(shapes, lambda name: self.get(old_names[name]), self.values)

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.shapes)


def read_tensors(paths: Iterable[Path]) -> Tensors:
    """Opens the files as one set of tensors. In a `.pth`, the keys of nested dictionaries are joined by dots."""
    shapes: dict[str, tuple[int, ...]] = {}
    getters: dict[str, GetTensor] = {}
    values: dict[str, Any] = {}
    for path in paths:
        part = _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
        shapes |= part.shapes
        values |= part.values
        getters |= dict.fromkeys(part.shapes, part.get)
    return Tensors(shapes, lambda name: getters[name](name), values)


def _open_safetensors(path: Path) -> Tensors:
    mapped_file: Any = None
    bytes_read = 0

    def get(name: str) -> Tensor:
        nonlocal mapped_file, bytes_read
        with _report_damage(path):
            if mapped_file is None or bytes_read > _REOPEN_SAFETENSORS_BYTES:
                mapped_file = safe_open(path, framework="pt")
                bytes_read = 0
            tensor = mapped_file.get_tensor(name)
        bytes_read += tensor.nbytes
        return tensor

    with _report_damage(path), safe_open(path, framework="pt") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        metadata = file.metadata() or {}
    for name, text in metadata.items():
        with suppress(ValueError, RecursionError):  # a value that is not JSON stays a string
            metadata[name] = json.loads(text)
    return Tensors(shapes, get, metadata)


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def _open_pickle(path: Path) -> Tensors:
    content = read_pickle(path)
    shapes = {name: tuple(value.shape) for name, value in content.items() if isinstance(value, Tensor)}
    values = {name: value for name, value in content.items() if name not in shapes}
    is_mapped = zipfile.is_zipfile(path)  # PyTorch's older format cannot be mapped
    bytes_read = 0

    def get(name: str) -> Tensor:
        nonlocal content, bytes_read
        if not bytes_read:
            check_file_once(path)
        if is_mapped and bytes_read > _REOPEN_PICKLE_BYTES:
            content = read_pickle(path)
            bytes_read = 0
        bytes_read += content[name].nbytes
        return content[name].detach()

    return Tensors(shapes, get, values)


def write_tensors(
    path: Path,
    templates: Mapping[str, Tensor],
    get: GetTensor,
    wrap: Callable[[dict[str, Tensor]], object] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes a `.safetensors` or a `.pth`. `templates` give the names, shapes and dtypes, and `get` gives the values.

    `wrap` builds the content of a `.pth` from its tensors. Without `wrap`, the content is a state dict that has the
    `metadata` as attributes, so that `load_state_dict` meets no unknown key.
    """
    safetensors_path = path.with_suffix(".safetensors")
    offsets = _write_safetensors(safetensors_path, templates, get, metadata or {})
    if path == safetensors_path:
        return

    # torch.save wants all tensors at once, so it gets views of the file that was just written.
    with safetensors_path.open("rb") as source:
        pages = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY)
    tensors = {}
    for name, template in templates.items():
        flat = torch.frombuffer(pages, dtype=template.dtype, count=template.numel(), offset=offsets[name])
        tensors[name] = flat.view(template.shape)
    content = wrap(tensors) if wrap else _state_dict(tensors, metadata or {})
    with _open_for_writing(path) as file:  # given a path, torch.save reports no errno
        torch.save(content, cast(BinaryIO, _PageReleasingFile(file, pages)))
    safetensors_path.unlink()


def _write_safetensors(
    path: Path, templates: Mapping[str, Tensor], get: GetTensor, metadata: Mapping[str, str]
) -> dict[str, int]:
    """Returns each tensor's offset in the file. The library's own writer wants all tensors in memory at once."""
    names = sorted(templates, key=lambda name: -templates[name].itemsize)  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name in names:
        template = templates[name]
        end = start + template.numel() * template.itemsize
        dtype = _SAFETENSORS_DTYPES[template.dtype]
        header[name] = {"dtype": dtype, "shape": template.shape, "data_offsets": [start, end]}
        start = end
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    preamble = len(header_bytes).to_bytes(8, "little") + header_bytes

    with _open_for_writing(path) as file:
        file.write(preamble)
        for name in names:
            tensor = get(name).to("cpu", templates[name].dtype).reshape(-1).contiguous()
            if tensor.numel():
                file.write(tensor.view(torch.uint8).numpy().data)
    return {name: len(preamble) + header[name]["data_offsets"][0] for name in names}


def _state_dict(tensors: dict[str, Tensor], attributes: Mapping[str, str]) -> OrderedDict[str, Tensor]:
    state = OrderedDict(tensors)
    vars(state).update(attributes)
    return state


class _PageReleasingFile:
    """Releases the mapped pages after each write. Otherwise all of them would count as this process's memory."""

    def __init__(self, file: BinaryIO, pages: mmap.mmap) -> None:
        self._file = file
        self._pages = pages

    def write(self, data: bytes) -> int:
        written = self._file.write(data)
        self._pages.madvise(mmap.MADV_DONTNEED)
        return written

    def flush(self) -> None:
        self._file.flush()


@contextmanager
def _open_for_writing(path: Path) -> Iterator[BinaryIO]:
    """A failed write names the file and keeps its errno, by which a job decides whether to requeue."""
    with naming(path), path.open("wb") as file:
        try:
            yield file
        except RuntimeError as error:
            raise os_error_behind(error) or error from None
        file.flush()
        os.fsync(file.fileno())
