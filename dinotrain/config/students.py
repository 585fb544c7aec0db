"""Several students of one teacher: which settings may differ between them, and how many ranks each gets.

`config.students` holds, for each student's name, the `key=JSON` entries in which it differs from the common settings.
"""

import copy
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dinotrain.config.fields import Flag, assign, differing, flagged
from dinotrain.config.ranks import divisors
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

# With fewer checkpoints, a student that saves quickly could prune the last step that all students have.
_MIN_CHECKPOINTS_KEPT = 3
_RESERVED_NAMES = ("teacher_heads", "launches", "checkpoints", "backbone")  # other folders within the run folder


class _Allocation(NamedTuple):
    """Ranks for some of the students. The smaller of two allocations is the faster."""

    slowest_time: float
    ranks: list[int]


def is_per_student(key: str) -> bool:
    return key in flagged(Config, Flag.PER_STUDENT)


def student_entries(name: str, common: Config, student: Config) -> list[str]:
    """The entries for `config.students[name]`. Refuses settings that all students must share."""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name) or name in _RESERVED_NAMES:
        raise UserError(f"a student cannot be called {name!r}; its name is that of a folder")
    entries = []
    for key, value in differing(student, common).items():
        if key in ("students", "run.dir"):
            continue
        if key == "ext":
            raise UserError(f"students.{name} cannot have plug-ins of its own; turn them on for all students")
        if not is_per_student(key):
            raise UserError(f"students.{name} cannot have its own {key}, because all share one teacher pass")
        entries.append(f"{key}={json.dumps(value)}")
    return entries


def student_values(config: Config, name: str) -> dict[str, Any]:
    """The settings in which a student differs from the common ones, by key."""
    values = {}
    for entry in config.students.get(name) or []:
        key, _, value = entry.partition("=")
        values[key] = json.loads(value)
    return values


def student_config(config: Config, name: str) -> Config:
    """The complete settings of one student."""
    student = copy.deepcopy(config)
    for key, value in student_values(config, name).items():
        assign(student, key, value)
    student.students = {}
    student.name = f"{config.name}/{name}"
    student.distill.is_shared = True
    student.run.dir = os.path.join(config.run.dir or "", name)  # noqa: PTH118 (it may be a URL)
    if student.checkpoint.keep:
        student.checkpoint.keep = max(student.checkpoint.keep, _MIN_CHECKPOINTS_KEPT)
    if student.wandb.name:
        student.wandb.name = f"{student.wandb.name}/{name}"
    return student


def share_out_ranks(students: Sequence[Config], ranks: int) -> list[int]:
    """The number of ranks of each student: as near to the proportions of `distill.ranks` as its micro-batches allow."""
    allocations = _best_allocations(students)
    if ranks not in allocations:
        nearest = sorted(allocations, key=lambda total: abs(total - ranks))[:6]
        micro_batches = ", ".join(str(student.micro_batches) for student in students)
        raise UserError(
            f"{ranks} ranks cannot be shared out among {len(students)} students, whose ranks must divide their "
            f"{micro_batches} micro-batches; use a number of ranks such as {sorted(nearest)}, "
            "another students.NAME.batch.micro, or fewer students with students.NAME=null"
        )
    return allocations[ranks].ranks


def _best_allocations(students: Sequence[Config]) -> dict[int, _Allocation]:
    """The fastest allocation for each total of ranks that is possible. Students are added one at a time."""
    total_work = sum(student.distill.ranks for student in students)
    best = {0: _Allocation(0.0, [])}
    for student in students:
        work = student.distill.ranks / total_work
        counts = divisors(student.micro_batches)
        extended: dict[int, _Allocation] = {}
        for used, allocation in best.items():
            for count in counts:
                candidate = _Allocation(max(allocation.slowest_time, work / count), [*allocation.ranks, count])
                total = used + count
                if total not in extended or candidate < extended[total]:
                    extended[total] = candidate
        best = extended
    return best
