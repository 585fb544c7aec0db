"""Writes and reads one rank's part of a checkpoint's tensors.

Tensors are sharded along their first axis. A chunk is a range of one tensor's rows, as `torch.save` writes it, and a
shard file is a sequence of chunks. Each rank knows which rows it holds, so the ranks need not agree on a plan.
"""

import hashlib
import io
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.distributed.dtensors import is_dtensor, local, local_rows
from dinotrain.runs.index import CHUNK, CheckpointIndex
from dinotrain.utils.files import replacing

ReadRange = Callable[[str, int, int], bytes]  # takes a file's name, an offset and a length
# The sizes at which a single process starts another chunk, and another file.
_CHUNK_BYTES = 2 << 20
_FILE_BYTES = 1 << 30


class Written(NamedTuple):
    """A finished shard file."""

    file: str
    checksum: str
    chunks: np.ndarray  # with the dtype CHUNK


class ChunkRead(NamedTuple):
    """A stored chunk that this rank needs."""

    tensor_name: str
    local_rows: range  # the rows of the whole tensor that this rank holds
    chunk: np.void  # with the dtype CHUNK


class _ChunkWriter:
    """Appends chunks to a shard file, and keeps their index entries and the file's checksum."""

    def __init__(self, file: BinaryIO, file_number: int) -> None:
        self._file = file
        self._file_number = file_number
        self._digest = hashlib.sha256()
        self._chunks: list[tuple[int, ...]] = []

    def append(self, values: Tensor, tensor_number: int, first_row: int, row_count: int) -> None:
        data = io.BytesIO()
        torch.save(values, data)
        self._chunks.append((tensor_number, self._file_number, first_row, row_count, self._file.tell(), data.tell()))
        self._digest.update(data.getbuffer())
        self._file.write(data.getbuffer())

    def summary(self) -> Written:
        return Written(_file_name(self._file_number), self._digest.hexdigest(), np.array(self._chunks, CHUNK))


def _file_name(file_number: int) -> str:
    return f"__{file_number}_0.distcp"


@torch.no_grad()
def write_shard(folder: Path, tensors: Mapping[str, Tensor], rank: int) -> Written:
    """Writes this rank's rows of each tensor to one file, in float32."""
    with replacing(folder / _file_name(rank)) as file:
        writer = _ChunkWriter(file, rank)
        for number, name in enumerate(sorted(tensors)):
            tensor = tensors[name]
            rows = local_rows(tensor)
            if not rows or not _is_writer(tensor, number, rank):
                continue
            values = local(tensor).to("cpu", torch.float32)
            if values.untyped_storage().nbytes() != values.nbytes:
                values = values.clone()  # for a view, `torch.save` would write the whole storage
            writer.append(values, number, rows.start, len(rows))
    return writer.summary()


def _is_writer(tensor: Tensor, tensor_number: int, rank: int) -> bool:
    """Whether this rank writes its rows of the tensor. Ranks that hold the same rows take turns."""
    if not is_dtensor(tensor):
        return rank == 0
    mesh = tensor.device_mesh
    return mesh.ndim == 1 or mesh.get_local_rank("replicate") == tensor_number % mesh.size(0)


def write_all_shards(folder: Path, shapes: Mapping[str, Sequence[int]], get: Callable[[str], Tensor]) -> list[Written]:
    """Writes all shard files from one process, which holds only one tensor at a time.

    The chunks are small and lie in several files, so that any number of ranks can share the reading.
    """
    remaining = deque(enumerate(sorted(shapes)))
    files: list[Written] = []
    while remaining:
        with replacing(folder / _file_name(len(files))) as file:
            writer = _ChunkWriter(file, len(files))
            while remaining and file.tell() < _FILE_BYTES:
                number, name = remaining.popleft()
                _append_in_small_chunks(writer, get(name).float().reshape(shapes[name]), number)
        files.append(writer.summary())
    return files


def _append_in_small_chunks(writer: _ChunkWriter, tensor: Tensor, tensor_number: int) -> None:
    row_bytes = tensor.element_size() * math.prod(tensor.shape[1:])
    rows_per_chunk = max(_CHUNK_BYTES // row_bytes, 1)
    pieces = tensor.split(rows_per_chunk) if tensor.ndim else [tensor]
    for number, piece in enumerate(pieces):
        values = piece.clone(memory_format=torch.contiguous_format)
        writer.append(values, tensor_number, number * rows_per_chunk, len(local_rows(piece)))


def index_of(tensors: Mapping[str, Tensor], parts: list[Written]) -> CheckpointIndex:
    """Joins the chunks of all shard files into one index. `parts` must be in the order of the files' numbers."""
    shapes = {name: list(tensors[name].shape) for name in sorted(tensors)}
    chunks = np.concatenate([part.chunks for part in parts])
    chunks = chunks[chunks["tensor"].argsort(kind="stable")]
    return CheckpointIndex(shapes, [part.file for part in parts], chunks)


def plan_reading(index: CheckpointIndex, tensors: Mapping[str, Tensor]) -> list[ChunkRead]:
    """Lists the stored chunks that overlap this rank's rows, and checks that they cover those rows."""
    plan = []
    for name, tensor in tensors.items():
        if index.shapes[name] != list(tensor.shape):
            raise ValueError(f"{name} has the shape {index.shapes[name]}, and {list(tensor.shape)} is needed")
        rows = local_rows(tensor)
        if not rows:
            continue
        chunks = index.overlapping(name, rows)
        starts = np.maximum(chunks["first"], rows.start)
        stops = np.minimum(chunks["first"] + chunks["rows"], rows.stop)
        if (stops - starts).sum() != len(rows):
            raise ValueError(f"it lacks some rows of {name}")
        plan += [ChunkRead(name, rows, chunk) for chunk in chunks]
    return plan


@torch.no_grad()
def read_shards(
    index: CheckpointIndex, tensors: Mapping[str, Tensor], read: ReadRange, concurrent_reads: int = 1
) -> None:
    """Fills this rank's rows of each tensor, however the stored tensors were sharded."""
    plan = plan_reading(index, tensors)

    def read_chunk(planned: ChunkRead) -> bytes:
        chunk = planned.chunk
        return read(index.files[chunk["file"]], int(chunk["offset"]), int(chunk["length"]))

    with ThreadPoolExecutor(concurrent_reads) as pool:
        # Reading in batches bounds the number of chunks in memory.
        for start in range(0, len(plan), concurrent_reads):
            batch = plan[start : start + concurrent_reads]
            contents = pool.map(read_chunk, batch) if concurrent_reads > 1 else map(read_chunk, batch)
            for planned, data in zip(batch, contents, strict=True):
                _copy_overlap(data, planned, tensors[planned.tensor_name])


def _copy_overlap(data: bytes, planned: ChunkRead, tensor: Tensor) -> None:
    """Copies the rows that are both in the stored chunk and on this rank."""
    values = torch.atleast_1d(torch.load(io.BytesIO(data), "cpu", weights_only=True))
    rows = planned.local_rows
    first_stored = int(planned.chunk["first"])
    start = max(first_stored, rows.start)
    stop = min(first_stored + int(planned.chunk["rows"]), rows.stop)
    source = values[start - first_stored : stop - first_stored]
    target = torch.atleast_1d(local(tensor))[start - rows.start : stop - rows.start]
    target.copy_(source.view(target.shape))
