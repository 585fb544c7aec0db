"""Reads the settings that a run folder holds. PyTorch is imported only if they must come from a checkpoint."""

import copy
import json
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from dinotrain.config.fields import from_dict, leaves
from dinotrain.config.schema.training import Config
from dinotrain.config.stored import Stored, seen_from_here
from dinotrain.config.students import is_own
from dinotrain.errors import UserError
from dinotrain.launch.slurm.folder import launches_of
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located


def stored_settings(path: str, can_start_anew: bool, notices: list[str], with_cluster: bool = False) -> Stored | None:
    """A run without a checkpoint has nothing to lose, so words that can start it anew do."""
    run = RunFolder(located(path))
    students = [] if run.manifest.exists() else _students(run)
    if can_start_anew and not any(folder.checkpoint_steps() for folder in (run, *(one for one, _ in students))):
        return None
    launches = [launch for launch in launches_of(run) if not launch.command()]
    config, is_pieced_together = _own(run, notices) or run.job_settings(), False
    if not config and students:
        config, is_pieced_together = _common(students), True
    if not (config := config or (launches[-1].config() if launches else None)):
        return None
    if config.distill.is_shared:
        raise UserError(f"run.dir={path} is one of several students; resume them all with run.dir={run.path.parent}")
    if has_cluster := with_cluster and bool(launches):
        config.cluster = launches[-1].config().cluster
    return Stored(seen_from_here(config, run.path), has_cluster, is_pieced_together)


def _own(run: RunFolder, notices: list[str]) -> Config | None:
    """Those of the last start, which may have ended before it saved anything."""
    if not run.manifest.exists():
        return None
    if run.config.exists():
        try:
            if _is_well_typed(config := from_dict(Config, run.settings())):
                return config
        except (UserError, AttributeError):
            pass
    from dinotrain.runs.recovery import newest_listed

    if saved := newest_listed(run):
        notices.append(f"{run.config} is missing or damaged, so the settings are those of {saved.path.name}")
    return saved.config if saved else None


def _students(run: RunFolder) -> list[tuple[RunFolder, Config]]:
    folders = (RunFolder(one.parent) for one in sorted(run.path.glob("*/run.json")))
    found = ((folder, _own(folder, [])) for folder in folders if folder.path != run.teacher_heads)
    return [(folder, config) for folder, config in found if config and config.distill.is_shared]


def _common(students: list[tuple[RunFolder, Config]]) -> Config:
    """For a run that has only its students' settings. The teacher takes the smallest of their micro-batches."""
    folder, first = students[0]
    config, suffix = copy.deepcopy(first), f"/{folder.path.name}"
    config.name, config.wandb.name = (
        first.name.removesuffix(suffix),
        (first.wandb.name or "").removesuffix(suffix) or None,
    )
    config.run.dir = str(Path(first.run.dir or "").parent)
    config.distill.is_shared, config.compute = False, replace(first.compute, shard_size=None)
    config.batch.micro = min(own.batch.micro for _, own in students)
    config.students = {
        folder.path.name: [
            f"{key}={json.dumps(value)}" for key, value, _ in leaves(own) if is_own(key) and key != "compute.shard_size"
        ]
        for folder, own in students
    }
    return config


def _is_well_typed(section: Any) -> bool:
    hints = get_type_hints(type(section))
    for name, value in vars(section).items():
        hint = hints[name]
        kinds = [get_origin(one) or one for one in (get_args(hint) if isinstance(hint, UnionType) else [hint])]
        if type(value) not in kinds + [int] * (float in kinds) or (is_dataclass(value) and not _is_well_typed(value)):
            return False
    return True
