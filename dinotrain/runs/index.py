"""Where in a checkpoint's files each shard of each tensor lies.

It is stored twice. `.metadata` is the pickle that torch.distributed.checkpoint reads; for the 7B on 256 ranks it takes
seconds to build or to open, so we keep the last one that we built, and read only `chunks.npz`.
That package is slow to import too, so only the functions that handle the pickle import it.
"""

import functools
import gc
import io
import json
import pickle
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import torch

from dinotrain.utils.torch_internals import storage_info_class

INDEX, TABLE = ".metadata", "chunks.npz"
# Tensors are sharded along their first axis only. `offset` and `length` are bytes of what `torch.save` wrote.
CHUNK = np.dtype(
    [(name, "<u4") for name in ("tensor", "file", "first", "rows")] + [("offset", "<u8"), ("length", "<u8")]
)
_RECORDS = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
    *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
)
_HARMLESS = {
    *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}


@dataclass(frozen=True)
class Index:
    shapes: dict[str, list[int]]
    files: list[str]
    chunks: np.ndarray  # of CHUNK, sorted by tensor

    @functools.cached_property
    def bounds(self) -> dict[str, slice]:
        starts = self.chunks["tensor"].searchsorted(np.arange(len(self.shapes) + 1)).tolist()
        return dict(zip(self.shapes, map(slice, starts, starts[1:]), strict=True))

    def overlapping(self, name: str, rows: range) -> np.ndarray:
        own = self.chunks[self.bounds[name]]
        return own[(own["first"] < rows.stop) & (own["first"] + own["rows"] > rows.start)]

    def serialised(self) -> dict[str, bytes]:
        """The two files."""
        return _serialised(json.dumps([self.shapes, self.files]), self.chunks.tobytes())

    @classmethod
    def from_table(cls, data: bytes) -> "Index":
        arrays = np.load(io.BytesIO(data))
        shapes, files = json.loads(arrays["names"].tobytes())
        return cls(shapes, files, arrays["chunks"].astype(CHUNK, copy=False))

    @classmethod
    def from_pickle(cls, data: bytes) -> "Index":
        """For a checkpoint without the table."""
        from torch.distributed.checkpoint import metadata

        stored = load_metadata(io.BytesIO(data))
        entries, files, chunks = stored.state_dict_metadata, dict[str, int](), []
        for number, (name, entry) in enumerate(entries.items()):
            for chunk in (chunk for chunk in entry.chunks if chunk.sizes.numel()):
                place = stored.storage_data[metadata.MetadataIndex(name, chunk.offsets)]
                rows = (chunk.offsets[0], chunk.sizes[0]) if chunk.sizes else (0, 1)
                chunks.append(
                    (number, files.setdefault(place.relative_path, len(files)), *rows, place.offset, place.length)
                )
        return cls({name: list(entry.size) for name, entry in entries.items()}, list(files), np.array(chunks, CHUNK))


@functools.lru_cache(1)
def _serialised(names: str, chunks: bytes) -> dict[str, bytes]:
    shapes, files = json.loads(names)
    index, table = Index(shapes, files, np.frombuffer(chunks, CHUNK)), io.BytesIO()
    np.savez_compressed(table, names=np.frombuffer(names.encode(), np.uint8), chunks=index.chunks)
    was_collecting = gc.isenabled()
    gc.disable()  # it would go through the million new objects again and again
    try:
        return {INDEX: pickle.dumps(_as_metadata(index)), TABLE: table.getvalue()}
    finally:
        if was_collecting:
            gc.enable()


def _as_metadata(index: Index) -> Any:
    from torch.distributed.checkpoint import metadata

    storage_info = storage_info_class()

    @functools.cache
    def extent(shape: torch.Size, first: int, rows: int) -> metadata.ChunkStorageMetadata:
        offsets, sizes = [first, *[0] * len(shape)], [rows, *shape[1:]]
        return metadata.ChunkStorageMetadata(torch.Size(offsets[: len(shape)]), torch.Size(sizes[: len(shape)]))

    entries, places, float32 = dict[str, Any](), {}, metadata.TensorProperties(torch.float32)
    for name, own in index.bounds.items():
        shape, extents = torch.Size(index.shapes[name]), []
        for _, file, first, rows, offset, length in index.chunks[own].tolist():
            extents.append(extent(shape, first, rows))
            key = metadata.MetadataIndex(name, extents[-1].offsets)
            places[key] = storage_info(index.files[file], offset, length)
        entries[name] = metadata.TensorStorageMetadata(float32, shape, extents)
    return metadata.Metadata(entries, storage_data=places)


def load_metadata(file: IO[bytes]) -> Any:
    """It runs nothing that the pickle names."""
    return _RecordsOnly(file).load()


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):  # where another trainer wrote it
            return PurePosixPath
        if (module, name) not in _HARMLESS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no checkpoint may run code")
        return super().find_class(module, name)
