"""Measures the bytes that rank 0 of a large job would hold and send, by running the real step on fake tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.speed.pretend import pretend_group
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.sources.base import Source
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.dtensors import local
from dinotrain.distributed.process_groups import build_mesh
from dinotrain.distributed.ranks import World
from dinotrain.optim.schedules import values_at
from dinotrain.train.infra.memory import GIB, MemoryEstimate
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step

CPU = torch.device("cpu")
A100 = GpuInfo("NVIDIA A100", (8, 0), 80 * GIB)  # bf16 without float8, which the plan does not model


class ByteCounter(TorchDispatchMode):
    """Counts the bytes of the live tensors, and those that go through collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # by the id of each live storage
        self.held = 0
        self.peak = 0
        self.communicated = 0  # the whole size of all that was gathered or scattered

    def note(self, storage: UntypedStorage) -> None:
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.held += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.held)

    def _forget(self, key: int) -> None:
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local shards
        result = operator(*arguments, **(keywords or {}))
        if operator.name() in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):
            self.communicated += max(tensor.nbytes for tensor in arguments[:2])
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and not isinstance(tensor, DTensor) and tensor.device == CPU:
                self.note(tensor.untyped_storage())
        return result

    @contextmanager
    def seeing_resizes(self) -> Iterator[None]:
        """FSDP frees and refills weights by resizing their storage, which is no operator."""
        resize = UntypedStorage.resize_

        def noted_resize(storage: UntypedStorage, size: int) -> None:
            resize(storage, size)
            self.note(storage)

        UntypedStorage.resize_ = noted_resize  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            UntypedStorage.resize_ = resize  # type: ignore[method-assign]


def trace(config: Config, source: Source, world: World, teacher: NetworkSpec | None = None) -> dict[str, Any]:
    """Return the traced figures beside those that `dinotrain plan` estimates."""
    estimate = MemoryEstimate(resolve_lengths(config, len(source)), world, A100, teacher)
    config = estimate.config  # of a mix of sizes, the largest
    chunking = replace(estimate.runtime.chunking, compiled=False)
    runtime = replace(estimate.runtime, device=CPU, compile=False, chunking=chunking)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    counter = ByteCounter()
    raw = tree_map_only(Tensor, mode.from_tensor, draw_batch(config, source, 0, 0))
    with pretend_group(world, CPU):
        mesh = build_mesh(CPU, range(world.size), runtime.shard_size)
        with mode, counter.seeing_resizes():
            state = TrainState(config, runtime, teacher, mesh)
            for tensor in state.tensors().values():
                counter.note(local(tensor).untyped_storage())
            with counter:
                batches = [finish_batch(raw, config, CPU, runtime.dtype, False) for _ in range(estimate.micro_batches)]
                train_step(state, batches, values_at(config, (config.run.steps or 1) - 1, len(source)))
    return {
        "peak_memory_mib": counter.peak / 2**20,
        "planned_memory_mib": estimate.peak_bytes() / 2**20,
        "sent_mib": counter.communicated * (1 - 1 / runtime.shard_size) / 2**20,
        "planned_sent_mib": estimate.traffic()[0] / 2**20,
    }
