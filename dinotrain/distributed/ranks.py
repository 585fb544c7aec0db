"""Which rank this process is, and which ranks it trains with.

A job that trains several students splits its ranks into one student group for each. Collectives then span only the
caller's student group, unless their docstring says that they span the job. In most jobs the two are the same.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from dinotrain.utils.torch_internals import collectives_begun_in, process_groups

_BACKGROUND = "background"  # the description of process groups that belong to a second thread


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        """Read the variables that torchrun sets. If the caller has started a process group, that sets rank and size."""
        rank = int(os.environ.get("RANK", 0))
        size = int(os.environ.get("WORLD_SIZE", 1))
        default_local_rank = 0
        if dist.is_initialized():
            rank = dist.get_rank()
            size = dist.get_world_size()
            default_local_rank = rank
        return cls(
            rank=rank,
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", default_local_rank)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
        )


@dataclass(frozen=True)
class StudentRanks:
    """The process groups of the ranks that train this rank's student. None stands for all ranks of the job."""

    group: dist.ProcessGroup | None = None
    background: dist.ProcessGroup | None = None
    index: int = 0  # of this student group
    count: int = 1  # of student groups in the job


_student_ranks = StudentRanks()


def student_ranks() -> StudentRanks:
    return _student_ranks


@contextmanager
def in_student_groups(student_groups: Sequence[range]) -> Iterator[None]:
    """Split the job into groups with these ranks while the block runs. Every rank of the job must call this."""
    global _student_ranks
    for index, ranks in enumerate(student_groups):
        group: Any = dist.new_group(list(ranks))
        background: Any = dist.new_group(list(ranks), backend="gloo", group_desc=_BACKGROUND)
        if dist.get_rank() in ranks:
            _student_ranks = StudentRanks(group, background, index, len(student_groups))
    try:
        yield
    finally:
        _student_ranks = StudentRanks()


def world_size() -> int:
    """The number of ranks in the whole job, even within a student group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def group_world_size() -> int:
    """The number of ranks in this rank's student group."""
    return dist.get_world_size(_student_ranks.group) if dist.is_initialized() else 1


def group_rank() -> int:
    """This rank's number within its student group."""
    return dist.get_rank(_student_ranks.group) if dist.is_initialized() else 0


def is_main() -> bool:
    """Whether this is the first rank of its student group, which writes that student's logs and files."""
    return group_rank() == 0


def background_group() -> dist.ProcessGroup | None:
    """A process group for a second thread, whose collectives must not mix with the step's. Every rank must call it."""
    if _student_ranks.group:
        return _student_ranks.background
    if group_world_size() == 1:
        return None
    group: Any = dist.new_group(backend="gloo", group_desc=_BACKGROUND)
    return group


def collectives_begun() -> int:
    """How many collectives this rank's main thread has begun, in all its process groups."""
    return sum(collectives_begun_in(group) for group in process_groups() if group.group_desc != _BACKGROUND)
