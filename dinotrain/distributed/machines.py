"""Compares the machines of a job, and stops all of them if they differ in something that must match."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.devices import GpuInfo, gpu_for
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.utils.host import host_name


class _Report(NamedTuple):
    machine: str
    must_match: dict[str, str]
    refusal: str | None  # the message of the UserError that its checks raised


@contextmanager
def checked_together(world: World, timeout_s: float) -> Iterator[dict[str, str]]:
    """Run checks on every rank. A UserError in the block stops all machines, and so does a difference between them.

    The block fills the yielded dictionary with what must be the same everywhere. Each value describes what this
    machine has, and its key is the advice to give if another machine has something else.
    """
    must_match: dict[str, str] = {}
    if world.local_size == world.size:  # on a single machine, the launcher ends the other ranks
        yield must_match
        return

    refusal = None
    try:
        yield must_match
    except UserError as error:
        refusal = str(error)
    with process_group(world, torch.device("cpu"), timeout_s):
        reports = on_all_ranks(lambda: _Report(f"{host_name()} (rank {world.rank})", must_match, refusal))
    _raise_differences(reports)
    _raise_refusals(reports)


def agreed_gpu(device: str, world: World, key: str, timeout_s: float) -> GpuInfo | None:
    """Like `gpu_for`, but all machines stop if one refuses or if only some have GPUs. Every rank must call this."""
    with checked_together(world, timeout_s) as must_match:
        gpu = gpu_for(device, world, key)
        must_match[f"give each a GPU, or set {key}=cpu"] = "a GPU" if gpu else "no GPU"
    return gpu


def with_least_memory(gpu: GpuInfo | None) -> GpuInfo | None:
    """Give `gpu` the memory of the job's smallest GPU, so that all ranks plan alike. This needs the process group."""
    if gpu is None:
        return None
    sizes = on_all_ranks(lambda: gpu.memory_bytes)
    return replace(gpu, memory_bytes=min(filter(None, sizes), default=None))


def _raise_differences(reports: Sequence[_Report]) -> None:
    first = reports[0]
    for advice, expected in first.must_match.items():
        for report in reports:
            found = report.must_match.get(advice, expected)
            if found != expected:
                raise UserError(
                    f"the machines differ: {first.machine} has {expected}, and {report.machine} has {found}; {advice}"
                )


def _raise_refusals(reports: Sequence[_Report]) -> None:
    is_same_everywhere = len({report.refusal for report in reports}) == 1
    for report in reports:
        if report.refusal and is_same_everywhere:
            raise UserError(report.refusal)
        if report.refusal:
            raise UserError(f"on the machine {report.machine}: {report.refusal}")
