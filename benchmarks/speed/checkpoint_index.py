"""Measures what a checkpoint of many ranks costs besides its shards: planning the save on rank 0, and opening it.

This process is rank 0, with its real shard. The other ranks' lists of chunks are derived from that one's.
"""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed.pretend import pretend_group
from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import World
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.index import INDEX, TABLE
from dinotrain.runs.tensor_shards import Written, plan_reading, write_shard
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.train.state import TrainState


def measure_index(config: Config, world: World) -> Iterator[tuple[str, dict[str, Any]]]:
    config = replace(config, compute=replace(config.compute, float8="none", sharding="full", shard_size=None))
    with pretend_group(world, torch.device("cpu")), tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder)
        tensors = TrainState(config, choose_runtime(config, world, None)).tensors()
        own = write_shard(path, tensors, 0)
        rows = np.array([len(tensors[name]) if tensors[name].ndim else 1 for name in sorted(tensors)])
        gathered = [pickle.dumps(_as_rank(own, rank, rows)) for rank in range(world.size)]

        def plan_save() -> None:
            Checkpoint(path, 1, config, 0, "").publish(path, tensors, list(map(pickle.loads, gathered)))

        def open_checkpoint(without: str = "") -> None:
            saved = Checkpoint.open(path)
            saved.checksums.pop(without, None)
            plan_reading(saved.index, tensors)

        yield "rank 0 plans the first save", _timed(plan_save)
        yield "rank 0 plans a repeated save", _timed(plan_save)
        yield "a rank opens it", _timed(open_checkpoint) | {"index_mib": (path / TABLE).stat().st_size / 2**20}
        by_pickle = _timed(lambda: open_checkpoint(without=TABLE))
        yield "a rank opens it by PyTorch's index", by_pickle | {"index_mib": (path / INDEX).stat().st_size / 2**20}


def _as_rank(first: Written, rank: int, rows: np.ndarray) -> Written:
    """Derive what `rank` would have written from what rank 0 wrote. `rows` has each whole tensor's length."""
    chunks = first.chunks.copy()
    chunks["file"] = rank
    chunks["first"] = rank * chunks["rows"]
    chunks = chunks[chunks["first"] < rows[chunks["tensor"]]]
    chunks["rows"] = np.minimum(chunks["rows"], rows[chunks["tensor"]] - chunks["first"])
    return Written(f"__{rank}_0.distcp", first.checksum, chunks)


def _timed(action: Callable[[], None]) -> dict[str, Any]:
    started = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - started}
