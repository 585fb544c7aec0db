"""Several students of one teacher: what may differ between them, and which ranks each gets."""

import copy
import json
import os
import re
from collections.abc import Sequence

from dinotrain.config.fields import Flag, assign, differing, flagged
from dinotrain.config.ranks import divisors
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

_LEAST_KEPT = 3  # checkpoints; with fewer, a student that saves quickly could prune the last step that all have


def is_own(key: str) -> bool:
    return key in flagged(Config, Flag.PER_STUDENT)


def differences(name: str, common: Config, own: Config) -> list[str]:
    """A student's settings, in the form that `student_config` reads."""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name) or name in ("teacher_heads", "launches", "checkpoints", "backbone"):
        raise UserError(f"a student cannot be called {name!r}; its name is that of a folder")
    changed = {key: value for key, value in differing(own, common).items() if key not in ("students", "run.dir")}
    for key in changed:
        if key == "ext":
            raise UserError(f"students.{name} cannot have plug-ins of its own; turn them on for all students")
        if not is_own(key):
            raise UserError(f"students.{name} cannot have its own {key}, because all share one teacher pass")
    return [f"{key}={json.dumps(value)}" for key, value in changed.items()]


def student_config(config: Config, name: str) -> Config:
    own = copy.deepcopy(config)
    for word in config.students[name] or []:
        key, _, value = word.partition("=")
        assign(own, key, json.loads(value))
    own.students, own.name, own.distill.is_shared = {}, f"{config.name}/{name}", True
    own.run.dir = os.path.join(config.run.dir or "", name)  # noqa: PTH118 (it may be a URL)
    own.checkpoint.keep = own.checkpoint.keep and max(own.checkpoint.keep, _LEAST_KEPT)
    own.wandb.name = own.wandb.name and f"{own.wandb.name}/{name}"
    return own


def share_out_ranks(students: Sequence[Config], ranks: int) -> list[int]:
    """As near to the proportions of their `distill.ranks` as their micro-batches allow."""
    total = sum(student.distill.ranks for student in students)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by the number of ranks used
    for student in students:
        counts = divisors(student.micro_batches)
        earlier, best = best, {}
        for used, (slowest, chosen) in earlier.items():
            for count in counts:
                option = max(slowest, student.distill.ranks / total / count), [*chosen, count]
                best[used + count] = min(best.get(used + count, option), option)
    if ranks not in best:
        near = sorted(sorted(best, key=lambda count: abs(count - ranks))[:6])
        each = ", ".join(str(student.micro_batches) for student in students)
        raise UserError(
            f"{ranks} ranks cannot be shared out among {len(students)} students, whose ranks must divide their {each} "
            f"micro-batches; use a number of ranks such as {near}, another students.NAME.batch.micro, "
            "or fewer students with students.NAME=null"
        )
    return best[ranks][1]
