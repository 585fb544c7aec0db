"""The index of a checkpoint: where in its files each chunk of each tensor lies.

The index is stored twice. `.metadata` is the pickle that torch.distributed.checkpoint (DCP) reads, and `chunks.npz`
is a table that we read. For the 7B on 256 ranks, the pickle takes seconds to build or to open. So we cache the last
one that we built, and open it only if the table is missing. DCP is slow to import, so it is imported on demand.
"""

import functools
import gc
import io
import json
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dinotrain.runs.dcp_metadata import DcpMetadata
from dinotrain.utils.torch_internals import storage_info_class

INDEX = ".metadata"
TABLE = "chunks.npz"
# One row of the table. Tensors are sharded along their first axis only, so a chunk is a range of rows.
CHUNK = np.dtype(
    [
        ("tensor", "<u4"),  # the tensor's position in `shapes`
        ("file", "<u4"),  # the file's position in `files`
        ("first", "<u4"),  # the first row
        ("rows", "<u4"),  # the number of rows
        ("offset", "<u8"),  # where the bytes that `torch.save` wrote begin in the file
        ("length", "<u8"),  # the number of those bytes
    ]
)


@dataclass(frozen=True)
class CheckpointIndex:
    shapes: dict[str, list[int]]
    files: list[str]
    chunks: np.ndarray  # of CHUNK, sorted by tensor

    @functools.cached_property
    def bounds(self) -> dict[str, slice]:
        """Each tensor's part of `chunks`."""
        starts = self.chunks["tensor"].searchsorted(np.arange(len(self.shapes) + 1)).tolist()
        return {name: slice(starts[number], starts[number + 1]) for number, name in enumerate(self.shapes)}

    def overlapping(self, name: str, rows: range) -> np.ndarray:
        """The chunks of a tensor that hold any of `rows`."""
        chunks = self.chunks[self.bounds[name]]
        ends = chunks["first"] + chunks["rows"]
        return chunks[(chunks["first"] < rows.stop) & (ends > rows.start)]

    def serialised(self) -> dict[str, bytes]:
        """The content of the pickle and of the table, by file name."""
        return _serialise(json.dumps([self.shapes, self.files]), self.chunks.tobytes())

    @classmethod
    def from_table(cls, data: bytes) -> "CheckpointIndex":
        arrays = np.load(io.BytesIO(data))
        shapes, files = json.loads(arrays["names"].tobytes())
        return cls(shapes, files, arrays["chunks"].astype(CHUNK, copy=False))

    @classmethod
    def from_pickle(cls, data: bytes) -> "CheckpointIndex":
        """Reads the index of a checkpoint that has no table."""
        metadata = DcpMetadata(io.BytesIO(data))
        if metadata.object_names:
            raise ValueError(f"{min(metadata.object_names)} is not a tensor")
        file_numbers: dict[str, int] = {}
        table = []
        for tensor_number, name in enumerate(metadata.shapes):
            for offsets, sizes, location in metadata.chunks(name):
                file_number = file_numbers.setdefault(location.file, len(file_numbers))
                first_row = offsets[0] if sizes else 0  # a scalar counts as one row
                rows = sizes[0] if sizes else 1
                table.append((tensor_number, file_number, first_row, rows, location.offset, location.length))
        shapes = {name: list(shape) for name, shape in metadata.shapes.items()}
        return cls(shapes, list(file_numbers), np.array(table, CHUNK))


@functools.lru_cache(1)
def _serialise(names_json: str, chunk_bytes: bytes) -> dict[str, bytes]:
    """Takes the index as a string and as bytes, because the cache needs hashable arguments."""
    shapes, files = json.loads(names_json)
    index = CheckpointIndex(shapes, files, np.frombuffer(chunk_bytes, CHUNK))
    table = io.BytesIO()
    np.savez_compressed(table, names=np.frombuffer(names_json.encode(), np.uint8), chunks=index.chunks)
    was_collecting = gc.isenabled()
    gc.disable()  # the collector would go through the million new objects again and again
    try:
        return {INDEX: pickle.dumps(_to_dcp_metadata(index)), TABLE: table.getvalue()}
    finally:
        if was_collecting:
            gc.enable()


def _to_dcp_metadata(index: CheckpointIndex) -> Any:
    from torch.distributed.checkpoint import metadata

    storage_info = storage_info_class()

    @functools.cache  # tensors of one shape share these objects, which keeps the pickle small
    def chunk_metadata(shape: torch.Size, first_row: int, rows: int) -> metadata.ChunkStorageMetadata:
        if not shape:
            return metadata.ChunkStorageMetadata(torch.Size(), torch.Size())
        offsets = [first_row] + [0] * (len(shape) - 1)
        return metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size([rows, *shape[1:]]))

    float32 = metadata.TensorProperties(torch.float32)
    entries: dict[str, Any] = {}
    storage = {}
    for name, bounds in index.bounds.items():
        shape = torch.Size(index.shapes[name])
        chunks = []
        for _, file_number, first_row, rows, offset, length in index.chunks[bounds].tolist():
            chunk = chunk_metadata(shape, first_row, rows)
            chunks.append(chunk)
            key = metadata.MetadataIndex(name, chunk.offsets)
            storage[key] = storage_info(index.files[file_number], offset, length)
        entries[name] = metadata.TensorStorageMetadata(float32, shape, chunks)
    return metadata.Metadata(entries, storage_data=storage)
