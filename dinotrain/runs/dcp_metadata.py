"""Parses the `.metadata` pickle of torch.distributed.checkpoint (DCP), without running code from it.

DCP is slow to import, so it is imported only when a pickle is parsed.
"""

import pickle
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import torch

# A pickle may name these globals and no others. All of them only hold data.
_ALLOWED_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


class ByteRange(NamedTuple):
    """The part of a checkpoint's file that one call of `torch.save` wrote."""

    file: str
    offset: int
    length: int


class TensorChunk(NamedTuple):
    """A block of a tensor: its first index and its size along each axis, and where it is stored."""

    offsets: torch.Size
    sizes: torch.Size
    location: ByteRange


class DcpMetadata:
    """The entries of a DCP checkpoint, and where their bytes lie. On a damaged file, parsing can raise any type."""

    def __init__(self, file: IO[bytes]) -> None:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

        metadata = _DataOnlyUnpickler(file).load()
        self._entries = metadata.state_dict_metadata
        self._storage = metadata.storage_data
        self._storage_key = MetadataIndex
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the entries that are tensors
        self.object_names: set[str] = set()  # of the other entries
        for name, entry in self._entries.items():
            if isinstance(entry, TensorStorageMetadata):
                self.shapes[name] = tuple(entry.size)
            else:
                self.object_names.add(name)

    def dtype(self, name: str) -> torch.dtype:
        return self._entries[name].properties.dtype

    def chunks(self, name: str) -> list[TensorChunk]:
        """The chunks of a tensor, without the empty ones."""
        return [
            TensorChunk(chunk.offsets, chunk.sizes, self.locate(name, chunk.offsets))
            for chunk in self._entries[name].chunks
            if chunk.sizes.numel()
        ]

    def locate(self, name: str, offsets: torch.Size | None = None) -> ByteRange:
        """Finds an object, or the chunk of a tensor that starts at `offsets`. Raises LookupError if there is none."""
        stored = self._storage.get(self._storage_key(name, offsets))
        if stored is None:
            raise LookupError(f"it lacks parts of {name}")
        return ByteRange(stored.relative_path, stored.offset, stored.length)

    def file_sizes(self) -> dict[str, int]:
        """The number of bytes that each file must have at least."""
        sizes: dict[str, int] = {}
        for stored in self._storage.values():
            end = stored.offset + stored.length
            sizes[stored.relative_path] = max(sizes.get(stored.relative_path, 0), end)
        return sizes


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):  # the folder that DCP wrote to
            return PurePosixPath
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no checkpoint may run code")
        return super().find_class(module, name)
