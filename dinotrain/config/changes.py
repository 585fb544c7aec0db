"""Lists what differs between a run's stored settings and the settings that it is resumed with.

Both configs must have their lengths in steps. Each change is a clause for a message, under the key of its setting.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dinotrain.config.fields import Flag, flattened, format_value, leaves, values_by_key, walk
from dinotrain.config.paths import is_same_path
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config

_NUMERICS = "the precision in use"


@dataclass(frozen=True)
class _PluginChange:
    key: str
    description: str
    keeps_result: bool


def all_changes(stored: Config, config: Config) -> dict[str, str]:
    """Every change, including those that need no consent, such as the precision or the checkpoints to keep."""
    stored_values = values_by_key(stored)
    changes = {}
    for key, value, info in leaves(config):
        if key == "ext" or _is_compared_once_resolved(key) or info.flags & (Flag.ONE_START | Flag.UNRECORDED):
            continue
        before = stored_values[key]
        if value == before or (info.is_path and is_same_path(before, value, stored.record.cwd)):
            continue
        changes[key] = _describe(key, before, value)

    for change in _plugin_changes(stored, config):
        changes[change.key] = change.description
    if stored.run.recipe is None:  # the oldest runs did not record it
        changes.pop("run.recipe", None)
    if stored.record.numerics and config.record.numerics and stored.record.numerics != config.record.numerics:
        changes["record.numerics"] = _describe(_NUMERICS, stored.record.numerics, config.record.numerics)
    return changes


def result_changes(stored: Config, config: Config, steps_done: int = 1) -> dict[str, str]:
    """The changes that would alter the result."""
    shaping_keys = {key for key, _, info in leaves(config) if info.shapes_result}
    gram_has_begun = stored.has_gram_teacher(steps_done) or config.has_gram_teacher(steps_done)
    changes = {}
    for key, description in all_changes(stored, config).items():
        if key.startswith(("gram.", "schedule.gram_weight.")) and not gram_has_begun:
            continue
        if key in shaping_keys and not _is_harmless(key, config):
            changes[key] = description

    for change in _plugin_changes(stored, config):
        if not change.keeps_result:
            changes[change.key] = change.description
    return changes


def changes_batches(description: str) -> bool:
    """Whether a recorded change may have altered which images a step gets, or their views."""
    harmless = [f"{key} was " for key, _, info in leaves(Config()) if not info.shapes_result]
    return not description.startswith((*harmless, _NUMERICS))


def _describe(name: str, before: object, after: object) -> str:
    return f"{name} was {format_value(before)} and is now {format_value(after)}"


def _is_compared_once_resolved(key: str) -> bool:
    """Whether the setting acts only through a number of steps, which is compared in its place."""
    if key.startswith("run.auto."):
        return True
    return key.startswith(("run.", "schedule.")) and key.endswith((".epochs", ".share", ".most_steps"))


def _is_harmless(key: str, config: Config) -> bool:
    if key == "run.steps":
        return not _has_decay_until_the_end(config)
    # A resume no longer needs the weights that the run started from, so they may be left out.
    if key in ("init.weights", "init.network"):
        return not config.init.weights
    if key in ("gram.weights", "gram.network"):
        return not config.gram.weights
    return False


def _has_decay_until_the_end(config: Config) -> bool:
    """Whether some schedule depends on the length of the run."""
    schedules = [value for _, value, _ in walk(config) if isinstance(value, Schedule)]
    schedules += config.loss_weights.values()
    return any(schedule.end not in (None, schedule.peak) and schedule.decay.steps is None for schedule in schedules)


def _plugin_changes(stored: Config, config: Config) -> Iterator[_PluginChange]:
    for name in sorted({*stored.record.plugins, *config.record.plugins}):
        old_record = stored.record.plugins.get(name)
        new_record = config.record.plugins.get(name)
        if old_record and new_record:
            yield from _code_change(name, old_record, new_record)
            yield from _plugin_setting_changes(name, stored, config)
        else:
            kind = (new_record or old_record or {})["kind"]
            state = "new" if new_record else "turned off"
            # A dataset is judged by the identity of its images instead.
            yield _PluginChange(f"ext.{name}", f"the plug-in {name!r} is {state}", kind in ("Logger", "Dataset"))


def _code_change(name: str, old_record: dict[str, Any], new_record: dict[str, Any]) -> Iterator[_PluginChange]:
    new_digests = new_record["sha256"]
    changed = [part for part, digest in old_record["sha256"].items() if new_digests.get(part, digest) != digest]
    if changed:
        description = f"the code of the plug-in {name!r} has changed (now {new_digests[changed[-1]][:8]})"
        yield _PluginChange(f"ext.{name}.__code__", description, new_record["kind"] == "Logger")


def _plugin_setting_changes(name: str, stored: Config, config: Config) -> Iterator[_PluginChange]:
    record = config.record.plugins[name]
    before = dict(flattened(stored.ext.get(name, {}), f"ext.{name}."))
    after = dict(flattened(config.ext.get(name, {}), f"ext.{name}."))
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            field = key.split(".")[2]
            keeps_result = record["kind"] == "Logger" or field in record["free"]
            yield _PluginChange(key, _describe(key, before.get(key), after.get(key)), keeps_result)
