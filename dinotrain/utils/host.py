"""The machine that this process runs on: its name, and this process's share of its cores, memory and open files."""

import ctypes
import os
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_cores_before_binding = 0  # 0 while this process is not bound near its GPU


def host_name() -> str:
    """The name by which SLURM knows this machine, or else its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 is too low. Rank 0 holds three sockets per peer, and its workers inherit them."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def return_freed_memory() -> None:
    """Hands freed memory back to the system. glibc keeps freed tensors below a live tensor, up to gigabytes of them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def cores_for_rank(ranks_on_node: int) -> int:
    """The cores that this rank may use. SLURM gives each task separate cores, whereas torchrun's ranks share them."""
    cores = _cores_before_binding or len(os.sched_getaffinity(0))
    if _is_slurm_task():
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return cores // ranks_on_node


@contextmanager
def bound_near_gpu(addresses: Sequence[str], local_rank: int, needed: int) -> Iterator[None]:
    """Binds this rank, and the workers that it forks, to the cores of its GPU's NUMA node.

    `addresses` holds the PCI address of the GPU of each rank on this machine. Nothing changes if SLURM has already
    bound the rank, or if binding would leave it fewer than `needed` cores.
    """
    global _cores_before_binding
    allowed = os.sched_getaffinity(0)
    near_by_rank = [_cores_near(address) for address in addresses]
    chosen = allowed & near_by_rank[local_rank]
    ranks_sharing = near_by_rank.count(near_by_rank[local_rank])
    is_bound_by_slurm = _is_slurm_task() and len(allowed) <= cores_for_rank(len(addresses))
    has_too_few_cores = len(chosen) < max(needed * ranks_sharing, 1)
    if is_bound_by_slurm or has_too_few_cores or chosen == allowed:
        yield
        return
    _cores_before_binding = len(allowed)
    _bind_all_threads(chosen)
    try:
        yield
    finally:
        _cores_before_binding = 0
        _bind_all_threads(allowed)


def _is_slurm_task() -> bool:
    return "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


def _cores_near(address: str) -> set[int]:
    """The cores of a PCI device's NUMA node. The set is empty if Linux does not say, as in some virtual machines."""
    cores: set[int] = set()
    try:
        # The list reads like "0-15,32-47".
        for span in (PCI_DEVICES / address / "local_cpulist").read_text().split(","):
            ends = span.split("-")
            cores.update(range(int(ends[0]), int(ends[-1]) + 1))
    except (OSError, ValueError):
        return set()
    return cores


def _bind_all_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # the thread has just ended
            os.sched_setaffinity(int(thread.name), cores)
