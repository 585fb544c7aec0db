"""Which of a run's stored settings lie beneath the typed ones when it is resumed."""

import copy
import glob
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinotrain.config.fields import Flag, assign, flagged, leaves
from dinotrain.config.schema.data import NAMED_SOURCES
from dinotrain.config.schema.schedule import LENGTH_UNITS
from dinotrain.config.schema.training import Config
from dinotrain.config.students import is_own
from dinotrain.utils.storage import is_url

# A typed value of the first leaves no use for the stored ones of the second.
_DEPENDENT = {
    "compute.sharding": ("compute.shard_size",),
    "compute.float8": ("compute.float8_all_gather",),
    "wandb.project": ("wandb.entity", "wandb.name", "wandb.mode", "wandb.pictures"),
}


@dataclass(frozen=True)
class Stored:
    config: Config
    has_cluster: bool = False  # those of its last launch
    is_pieced_together: bool = False  # from the folders of several students, which lack what was typed for all


# Takes run.dir, and whether the words could start a run by themselves.
FindStored = Callable[[str, bool], Stored | None]


def recipe_of(config: Config) -> str:
    return config.run.recipe or config.name


def is_whole(stored: Stored, given: Mapping[str, str]) -> bool:
    """If not, the typed recipe decides the result, and only the other settings carry on."""
    return "recipe" not in given or (given["recipe"] == recipe_of(stored.config) and not stored.is_pieced_together)


def carried_settings(stored: Stored, composed: Config, given: Mapping[str, str]) -> dict[str, Any]:
    """`composed` holds only the typed recipe, groups and settings."""
    own, whole = stored.config, is_whole(stored, given)
    values = {
        key: copy.deepcopy(value)
        for key, value, rule in leaves(own)
        if whole
        or not (rule.shapes_result or key in ("name", "run.recipe", "run.needs") or (own.students and is_own(key)))
    }
    values["run.recipe"] = given.get("recipe", recipe_of(own))
    now, left_out = {key: value for key, value, _ in leaves(composed)}, set(flagged(Config, Flag.ONE_START))
    if "recipe" in given:
        then, edited = own.record.recipe, composed.record.recipe
        changed = [key for key in then.keys() | edited.keys() if then and edited and then.get(key) != edited.get(key)]
        left_out |= {"record.recipe", *changed, *(other for key in changed for other in other_units(key, now))}
    if "cluster" in given or not stored.has_cluster:
        left_out |= {key for key in values if key.startswith("cluster.")}
    if "data" in given:
        left_out |= {key for key, value, _ in leaves(Config()) if key.startswith("data.") and now[key] != value}
        left_out |= {"data.mean", "data.std"}
    site_data = composed.cluster.data or os.environ.get("DINOTRAIN_DATA")
    if "cluster.data" in given or (site_data and site_data == composed.data.path and is_gone(own.data.path)):
        left_out.add("data.path")
    for key, dependent in _DEPENDENT.items():
        if key in given and now[key] != values.get(key) and (key != "wandb.project" or now[key] is None):
            left_out.update(dependent)
    return {key: value for key, value in values.items() if key not in left_out}


def other_units(key: str, keys: Collection[str]) -> list[str]:
    """The keys that give the same length in another unit."""
    units = [f"{key.rpartition('.')[0]}.{unit}" for unit in LENGTH_UNITS]
    return [other for other in units if other != key and other in keys] if key in units else []


def student_values(stored: Config, name: str) -> dict[str, Any]:
    words = (word.partition("=") for word in stored.students.get(name) or [])
    return {key: json.loads(value) for key, _, value in words}


def seen_from_here(config: Config, run: Path) -> Config:
    """With relative paths that lead where they did, although the command may now run in another folder."""
    config, inner = copy.deepcopy(config), Path(config.run.dir or "")
    starts = [Path(config.record.cwd)] if config.record.cwd else []
    if not inner.is_absolute() and run.absolute().parts[-len(inner.parts) :] == inner.parts:
        starts.insert(0, run.absolute().parents[len(inner.parts) - 1])  # the run may have moved along with its data
    for key, path, rule in leaves(config):
        if (
            rule.is_path
            and path
            and key != "run.dir"
            and not is_url(path)
            and not path.startswith(("/", "~", *NAMED_SOURCES))
        ):
            start = next((start for start in starts if not is_gone(str(start / path))), None)
            if start and start.resolve() != Path.cwd():
                assign(config, key, str(start / path))
    return config


def is_gone(path: str | None) -> bool:
    """Of a pattern, only the folder before it is looked for."""
    if path is None or is_url(path) or path.startswith(NAMED_SOURCES):
        return path is None
    whole = Path(path).expanduser()
    fixed = next(one for one in (whole, *whole.parents) if not glob.has_magic(str(one).replace("{", "[")))
    return not os.path.lexists(fixed)
