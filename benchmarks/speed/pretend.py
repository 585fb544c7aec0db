"""Runs as one rank of a large job, on PyTorch's fake process group: real compute and memory, no communication."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.profiler import profile
from torch.testing._internal.distributed.fake_pg import FakeStore

from dinotrain.distributed.dtensors import local
from dinotrain.distributed.ranks import World
from dinotrain.optim.ema import copy_weights
from dinotrain.train.state import TrainState

RANKS_PER_NODE = 8


def pretend_world(ranks: int) -> World:
    return World(size=ranks, local_size=min(ranks, RANKS_PER_NODE))


@contextmanager
def pretend_group(world: World, device: torch.device) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world.size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def fill_quickly(state: TrainState) -> None:
    """A gather repeats this rank's shard, so real initial weights would mean nothing, and at 7B they take a minute."""
    for weight in state.student.parameters():
        local(weight).normal_(0, 0.02)
    copy_weights(state.ema, state.student)
    if state.gram_teacher:
        copy_weights(state.gram_teacher.backbone, state.student.backbone)


def fake_collective_seconds(take_step: Callable[[], object], on_gpu: bool) -> float:
    """Return the time that one step spends in the local copies that replace its collectives."""
    with profile() as profiler:
        take_step()
    collectives = [event for event in profiler.key_averages() if event.key.startswith("c10d::")]
    return sum(event.device_time_total if on_gpu else event.cpu_time_total for event in collectives) / 1e6
