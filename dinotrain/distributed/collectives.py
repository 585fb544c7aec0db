"""Collectives on tensors and numbers, over the caller's student group. With a single rank they communicate nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.ranks import group_world_size, student_ranks, world_size


def barrier() -> None:
    all_reduce_sum(torch.zeros(1))


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks in place, and return it."""
    if group_world_size() > 1:
        dist.all_reduce(tensor, group=student_ranks().group)
    return tensor


def mean_over_ranks(scalars: dict[str, Tensor]) -> dict[str, Tensor]:
    """The mean of each scalar, in one all-reduce. All ranks must have the same names in the same order."""
    means = all_reduce_sum(torch.stack(list(scalars.values()))) / group_world_size()
    return dict(zip(scalars, means, strict=True))


def all_reduce_logsumexp(tensor: Tensor) -> Tensor:
    if group_world_size() == 1:
        return tensor
    largest = tensor.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX, student_ranks().group)
    return largest + all_reduce_sum((tensor - largest).exp()).log()


def all_gather(tensor: Tensor) -> Tensor:
    """Concatenate the ranks' tensors, which all have the same shape, along their first axis."""
    if group_world_size() == 1:
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(group_world_size())]
    dist.all_gather(parts, tensor.contiguous(), student_ranks().group)
    return torch.cat(parts)


def all_gather_rows(rows: Tensor) -> Tensor:
    """Like `all_gather`, for any number of rows on each rank. A rank with no rows need not know their shape."""
    if group_world_size() == 1:
        return rows
    shapes = on_all_ranks(lambda: tuple(rows.shape))
    padded = rows.new_zeros(max(shapes))
    if len(rows):
        padded[: len(rows)] = rows
    parts = all_gather(padded[None])
    return torch.cat([part[: shape[0]] for part, shape in zip(parts, shapes, strict=True)])


def max_over_students(numbers: list[int]) -> list[int]:
    """The maximum over the whole job, of numbers on which the ranks of each student group already agree."""
    if student_ranks().group is None:
        return numbers
    tensor = torch.tensor(numbers)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


class Sums(NamedTuple):
    over_group: list[int]
    over_job: list[int]


class PendingSums:
    """An asynchronous all-reduce of integers on the CPUs. Every rank of the job must begin it.

    It sums some numbers over the caller's student group and others over the whole job. The tensor has a section for
    each student group, which the other groups fill with zeros, and then a section for the job.
    """

    def __init__(self, over_group: Sequence[int], over_job: Sequence[int]) -> None:
        students = student_ranks()
        section = len(over_group)
        self._group_section = slice(students.index * section, (students.index + 1) * section)
        self._job_section = slice(students.count * section, None)

        numbers = [0] * (students.count * section) + list(over_job)
        numbers[self._group_section] = over_group
        self._sums = torch.tensor(numbers, dtype=torch.int32)
        self._work = dist.all_reduce(self._sums, async_op=True) if world_size() > 1 else None

    def wait(self) -> Sums:
        if self._work:
            self._work.wait()
        return Sums(self._sums[self._group_section].tolist(), self._sums[self._job_section].tolist())
