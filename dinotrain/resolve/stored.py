"""The third source of a run's settings: those in its run folder, when it is resumed.

PyTorch is imported only if the settings must come from a checkpoint.
"""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from dinotrain.config.fields import Flag, differing, flagged, from_dict, leaves, values_by_key
from dinotrain.config.lengths import other_units
from dinotrain.config.overrides import OPEN_SECTIONS
from dinotrain.config.paths import is_gone, rebase_paths
from dinotrain.config.schema.training import Config
from dinotrain.config.students import is_per_student
from dinotrain.errors import UserError
from dinotrain.legacy.recipes import recorded_recipe
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import launches_of
from dinotrain.runs.remote import located


@dataclass(frozen=True)
class StoredRun:
    config: Config
    has_cluster: bool = False  # `config.cluster` is that of the run's last launch, and is to be kept
    is_from_students: bool = False  # rebuilt from the students' folders, which do not hold the common values

    @property
    def recipe(self) -> str:
        return recipe_of(self.config)

    def replaces_recipe(self, given: Mapping[str, str]) -> bool:
        """Whether all stored settings hold. If not, the given recipe decides all that affects the result."""
        if "recipe" not in given:
            return True
        return given["recipe"] == self.recipe and not self.is_from_students


def recipe_of(config: Config) -> str:
    """The oldest runs did not record their recipe, but were named after it."""
    return config.run.recipe or config.name


# Finding the stored settings


def find_stored_run(
    path: str, can_start_anew: bool, notices: list[str], with_cluster: bool = False
) -> StoredRun | None:
    """The settings of the run at `path`. Anything that the user should know is appended to `notices`."""
    run = RunFolder(located(path))
    students = {} if run.manifest.exists() else _student_configs(run)
    folders = [run, *(RunFolder(run.path / name) for name in students)]
    # A run without a checkpoint has nothing to lose, so overrides that can start it anew do so.
    if can_start_anew and not any(folder.checkpoint_steps() for folder in folders):
        return None

    launches = [launch for launch in launches_of(run) if not launch.command()]
    config = _last_config(run, notices) or run.job_settings()
    is_from_students = config is None and bool(students)
    if is_from_students:
        config = _rebuild_job_config(students)
    if config is None:
        if not launches:
            return None
        config = launches[-1].config()  # the job is still in the queue
    if config.distill.is_shared:
        raise UserError(f"run.dir={path} is one of several students; resume them all with run.dir={run.path.parent}")

    has_cluster = with_cluster and bool(launches)
    if has_cluster:
        config.cluster = launches[-1].config().cluster
    return StoredRun(rebase_paths(config), has_cluster, is_from_students)


def _last_config(run: RunFolder, notices: list[str]) -> Config | None:
    """The settings of the last start, which may have ended before it saved a checkpoint."""
    if not run.manifest.exists():
        return None
    if config := _read_config_file(run):
        return config
    from dinotrain.runs.recovery import newest_listed  # imports PyTorch

    saved = newest_listed(run)
    if not saved:
        return None
    notices.append(f"{run.config} is missing or damaged, so the settings are those of {saved.path.name}")
    return saved.config


def _read_config_file(run: RunFolder) -> Config | None:
    """None if the file is missing or damaged."""
    if not run.config.exists():
        return None
    try:
        config = from_dict(Config, run.settings())
    except (UserError, AttributeError):
        return None
    return config if _has_declared_types(config) else None


def _has_declared_types(section: Any) -> bool:
    hints = get_type_hints(type(section))
    for name, value in vars(section).items():
        if type(value) not in _allowed_types(hints[name]):
            return False
        if is_dataclass(value) and not _has_declared_types(value):
            return False
    return True


def _allowed_types(hint: Any) -> list[Any]:
    options = get_args(hint) if isinstance(hint, UnionType) else [hint]
    types = [get_origin(option) or option for option in options]
    if float in types:
        types.append(int)
    return types


def _student_configs(run: RunFolder) -> dict[str, Config]:
    """The settings in the students' folders within `run`, by the student's name."""
    students = {}
    for manifest in sorted(run.path.glob("*/run.json")):
        if manifest.parent == run.teacher_heads:
            continue
        config = _last_config(RunFolder(manifest.parent), notices=[])
        if config and config.distill.is_shared:
            students[manifest.parent.name] = config
    return students


def _rebuild_job_config(students: dict[str, Config]) -> Config:
    """The inverse of `student_config`, for a run that has stored only the settings of its students."""
    first_name = next(iter(students))
    config = copy.deepcopy(students[first_name])
    config.name = config.name.removesuffix(f"/{first_name}")
    config.wandb.name = (config.wandb.name or "").removesuffix(f"/{first_name}") or None
    config.run.dir = str(Path(config.run.dir or "").parent)
    config.distill.is_shared = False
    config.compute.shard_size = None
    config.batch.micro = min(student.batch.micro for student in students.values())  # the teacher's
    config.students = {}
    for name, student in students.items():
        config.students[name] = [
            f"{key}={json.dumps(value)}"
            for key, value, _ in leaves(student)
            if is_per_student(key) and key != "compute.shard_size"
        ]
    return config


# Choosing which of them hold


def stored_values(stored: StoredRun, config: Config, given: Mapping[str, str]) -> dict[str, Any]:
    """The stored values that replace those in `config`, by key. `given` holds the overrides."""
    values = values_by_key(stored.config) if stored.replaces_recipe(given) else _operating_values(stored.config)
    values["run.recipe"] = given.get("recipe", stored.recipe)

    dropped = set(flagged(Config, Flag.ONE_START))
    dropped |= _keys_of_edited_recipe(stored.config, config, given)
    dropped |= _keys_of_new_data(stored.config, config, given)
    dropped |= _keys_made_useless(stored.config, config, given)
    if "cluster" in given or not stored.has_cluster:
        dropped |= {key for key in values if key.startswith("cluster.")}
    values = {key: copy.deepcopy(value) for key, value in values.items() if key not in dropped}

    # An override such as `cluster.sbatch.nice=1` joins the stored entries of its section.
    for section in OPEN_SECTIONS:
        if section in values:
            entries = getattr(config.cluster, section.removeprefix("cluster."))
            values[section] |= {name: value for name, value in entries.items() if f"{section}.{name}" in given}
    return values


def _operating_values(stored: Config) -> dict[str, Any]:
    """The values that a run keeps under another recipe. They do not affect its result, like `checkpoint.every`."""
    values = {}
    for key, value, info in leaves(stored):
        belongs_to_recipe = info.shapes_result or key in ("name", "run.recipe", "run.needs")
        belongs_to_students = bool(stored.students) and is_per_student(key)
        if not (belongs_to_recipe or belongs_to_students):
            values[key] = value
    return values


def _keys_of_edited_recipe(stored: Config, config: Config, given: Mapping[str, str]) -> set[str]:
    """If the user's recipe is named again, the edits that were made to it since the last start take effect."""
    if "recipe" not in given:
        return set()
    keys = {"record.recipe", "record.recipe_knows_auto"}
    after = config.record.recipe
    before = recorded_recipe(stored.record, after)
    if before and after:
        all_keys = values_by_key(config).keys()
        for key in before.keys() | after.keys():
            if before.get(key) != after.get(key):
                keys.update([key, *other_units(key, all_keys)])
    return keys


def _keys_of_new_data(stored: Config, config: Config, given: Mapping[str, str]) -> set[str]:
    """The stored `data.*` settings that give way to a `data=` group, or to the images of the site."""
    keys = set()
    if "data" in given:
        keys |= {key for key in differing(config, Config()) if key.startswith("data.")}
        keys |= {"data.mean", "data.std"}
    site_data = config.cluster.data or os.environ.get("DINOTRAIN_DATA")
    needs_site_data = site_data and site_data == config.data.path and is_gone(stored.data.path)
    if "cluster.data" in given or needs_site_data:
        keys.add("data.path")
    return keys


def _keys_made_useless(stored: Config, config: Config, given: Mapping[str, str]) -> set[str]:
    """The stored settings that an override leaves without effect. They would be refused if they were kept."""
    keys = set()
    if "compute.sharding" in given and config.compute.sharding != stored.compute.sharding:
        keys.add("compute.shard_size")
    if "compute.float8" in given and config.compute.float8 != stored.compute.float8:
        keys.add("compute.float8_all_gather")
    if "wandb.project" in given and config.wandb.project is None:
        keys |= {"wandb.entity", "wandb.name", "wandb.mode", "wandb.pictures"}
    return keys
