"""The machine that this process runs on."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_cores_before_binding = 0


def host_name() -> str:
    """As SLURM knows it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def cores_for_rank(ranks_on_node: int) -> int:
    """SLURM gives a task cores of its own, whereas the ranks of one torchrun share theirs."""
    cores = _cores_before_binding or len(os.sched_getaffinity(0))
    return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"])) if _is_slurm_task() else cores // ranks_on_node


@contextmanager
def bound_near_gpu(addresses: Sequence[str], local_rank: int, needed: int) -> Iterator[None]:
    """Keeps this rank, and the workers that it forks, on the cores of its GPU's NUMA node.

    `addresses` are the PCI addresses of the node's ranks' GPUs. It leaves a rank alone that SLURM has bound, or that
    would get fewer than the `needed` cores.
    """
    global _cores_before_binding
    allowed, near = os.sched_getaffinity(0), [_cores_near(address) for address in addresses]
    own, is_bound = allowed & near[local_rank], _is_slurm_task() and len(allowed) <= cores_for_rank(len(addresses))
    if is_bound or own == allowed or len(own) < max(needed * near.count(near[local_rank]), 1):
        yield
        return
    _cores_before_binding = len(allowed)
    _bind(own)
    try:
        yield
    finally:
        _cores_before_binding = 0
        _bind(allowed)


def _is_slurm_task() -> bool:
    return "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


def _cores_near(address: str) -> set[int]:
    """Empty where the kernel does not say, as in some virtual machines."""
    with suppress(OSError, ValueError):
        spans = (span.split("-") for span in (PCI_DEVICES / address / "local_cpulist").read_text().split(","))
        return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    return set()


def _bind(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():  # the call moves only one
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
