"""One rank's part of a checkpoint's tensors. Each rank knows its rows, so nothing is planned among the ranks."""

import hashlib
import io
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.distributed.dtensors import is_dtensor, local, local_rows
from dinotrain.runs.index import CHUNK, Index
from dinotrain.utils.files import replacing

Read = Callable[[str, int, int], bytes]  # from a file's name, an offset and a length
_PIECE_BYTES, _FILE_BYTES = 2 << 20, 1 << 30


class Written(NamedTuple):
    file: str
    checksum: str
    chunks: np.ndarray


@torch.no_grad()
def write_shard(folder: Path, tensors: Mapping[str, Tensor], rank: int) -> Written:
    name, digest, chunks = f"__{rank}_0.distcp", hashlib.sha256(), []
    with replacing(folder / name) as file:
        for number, tensor in enumerate(tensors[name] for name in sorted(tensors)):
            if (rows := local_rows(tensor)) and _is_writer(tensor, number, rank):
                values = local(tensor).to("cpu", torch.float32)
                is_view = values.untyped_storage().nbytes() != values.nbytes  # `save` would write all that it views
                torch.save(values.clone() if is_view else values, data := io.BytesIO())
                chunks.append((number, rank, rows.start, len(rows), file.tell(), data.tell()))
                digest.update(data.getbuffer())
                file.write(data.getbuffer())
    return Written(name, digest.hexdigest(), np.array(chunks, CHUNK))


def write_pieces(folder: Path, shapes: Mapping[str, Sequence[int]], get: Callable[[str], Tensor]) -> list[Written]:
    """One whole tensor at a time. Small chunks in several files let any number of ranks share the reading."""
    waiting, parts = deque(enumerate(sorted(shapes))), list[Written]()
    while waiting:
        name, digest, chunks = f"__{len(parts)}_0.distcp", hashlib.sha256(), []
        with replacing(folder / name) as file:
            while waiting and file.tell() < _FILE_BYTES:
                number, key = waiting.popleft()
                tensor, first = get(key).float().reshape(shapes[key]), 0
                rows = max(_PIECE_BYTES // (4 * math.prod(tensor.shape[1:])), 1)
                for piece in tensor.split(rows) if tensor.ndim else [tensor]:
                    torch.save(piece.clone(memory_format=torch.contiguous_format), data := io.BytesIO())
                    chunks.append((number, len(parts), first, len(local_rows(piece)), file.tell(), data.tell()))
                    digest.update(data.getbuffer())
                    file.write(data.getbuffer())
                    first += rows
        parts.append(Written(name, digest.hexdigest(), np.array(chunks, CHUNK)))
    return parts


def index_of(tensors: Mapping[str, Tensor], parts: list[Written]) -> Index:
    """`parts` are by rank."""
    chunks = np.concatenate([part.chunks for part in parts])
    shapes = {name: list(tensors[name].shape) for name in sorted(tensors)}
    return Index(shapes, [part.file for part in parts], chunks[chunks["tensor"].argsort(kind="stable")])


def plan_reading(index: Index, tensors: Mapping[str, Tensor]) -> list[tuple[str, range, np.void]]:
    """The stored chunks that this rank needs, each with its tensor's name and this rank's rows."""
    plan = []
    for name, tensor in tensors.items():
        if index.shapes[name] != list(tensor.shape):
            raise ValueError(f"{name} has the shape {index.shapes[name]}, and {list(tensor.shape)} is needed")
        rows = local_rows(tensor)
        chunks = index.overlapping(name, rows) if rows else index.chunks[:0]
        ends = np.minimum(chunks["first"] + chunks["rows"], rows.stop)
        if (ends - np.maximum(chunks["first"], rows.start)).sum() != len(rows):
            raise ValueError(f"it lacks some rows of {name}")
        plan += [(name, rows, chunk) for chunk in chunks]
    return plan


@torch.no_grad()
def read_shards(index: Index, tensors: Mapping[str, Tensor], read: Read, at_once: int = 1) -> None:
    """Fills this rank's rows, however the stored ones were sharded. `at_once` reads are under way together."""
    plan = plan_reading(index, tensors)

    def fetch(chunk: np.void) -> bytes:
        return read(index.files[chunk["file"]], int(chunk["offset"]), int(chunk["length"]))

    with ThreadPoolExecutor(at_once) as pool:
        for batch in (plan[at_once * number :][:at_once] for number in range(math.ceil(len(plan) / at_once))):
            fetched = (pool.map if at_once > 1 else map)(fetch, [chunk for *_, chunk in batch])
            for (name, rows, chunk), data in zip(batch, fetched, strict=True):
                values = torch.atleast_1d(torch.load(io.BytesIO(data), "cpu", weights_only=True))
                first = int(chunk["first"])
                start, stop = max(first, rows.start), min(first + int(chunk["rows"]), rows.stop)
                target = torch.atleast_1d(local(tensors[name]))[start - rows.start : stop - rows.start]
                target.copy_(values[start - first : stop - first].view(target.shape))


def _is_writer(tensor: Tensor, number: int, rank: int) -> bool:
    """Replicas take turns."""
    if not is_dtensor(tensor):
        return rank == 0
    mesh = tensor.device_mesh
    return mesh.ndim == 1 or mesh.get_local_rank("replicate") == number % mesh.size(0)
