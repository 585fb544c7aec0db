"""The settings `plugins=` and `ext.NAME.*`: applies their overrides, checks them, and lists them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import MISSING
from typing import Any

from dinotrain.config.applicability import no_effect
from dinotrain.config.fields import MAX_BATCH, FieldInfo, format_value, is_within
from dinotrain.config.overrides import override_key, override_value, unquoted, values_given
from dinotrain.config.schema.schedule import LENGTH_UNITS, Schedule
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Dataset, Loss, UpdateRule
from dinotrain.plugins.fields import (
    OverrideText,
    PluginField,
    parse_if_section,
    plain_section,
    plain_value,
    settings_of,
)
from dinotrain.plugins.loading import available_plugins, load_files
from dinotrain.plugins.registry import BUILT_IN_OPTIMIZERS, Registered
from dinotrain.plugins.selection import WithPlugins, find_plugin

# The settings that dinotrain adds to the plug-ins' own fields.
_WEIGHT = FieldInfo("The weight of the loss, as a number or a schedule. Setting it turns the loss on.", least=0)
_GROUP_SIZE = FieldInfo("Images in one call of the loss; null: a micro-batch.", least=1, most=MAX_BATCH)
_ENABLED = FieldInfo("Turns the plug-in on. Giving any of its other settings does so too.")


# Overrides


def apply_plugin_overrides(settings: WithPlugins, overrides: Sequence[str]) -> None:
    """Loads the plug-in files, merges the overrides of `ext` into it, and checks the result."""
    file_values = values_given(overrides, "plugins")
    files = _parse_files(file_values) if file_values else settings.plugins
    settings.plugins = load_files(files)

    ext = copy.deepcopy(settings.ext)
    for override in overrides:
        key = override_key(override)
        if is_within(key, "ext"):
            ext = _merge_at(ext, "ext", key.split(".")[1:], OverrideText(override_value(override)))
    settings.ext = ext
    check_plugins(settings)


def _parse_files(values: Sequence[str]) -> list[str]:
    """Each value is a list like `[a.py,b.py]`, or one file."""
    files = []
    for value in map(unquoted, values):
        if value.startswith("[") and value.endswith("]"):
            items = [item.strip() for item in value[1:-1].split(",")]
            files += [unquoted(item) for item in items if item]
        else:
            files.append(value)
    return files


def _merge_at(current: Any, key: str, path: Sequence[str], value: Any) -> Any:
    """A copy of `current`, which is the value of `key`, with `value` merged in at the names in `path` below it."""
    if not path:
        return _merge(current, key, value)
    if isinstance(current, dict):
        section = dict(current)
    elif current and _is_loss_weight(key):  # a constant weight becomes the peak of a schedule
        section = {"peak": current}
    else:
        section = {}
    name = path[0]
    if ".weight." in key and name in LENGTH_UNITS:  # a length in one unit replaces that in any other
        section |= dict.fromkeys(LENGTH_UNITS)
    section[name] = _merge_at(section.get(name), f"{key}.{name}", path[1:], value)
    return section


def _merge(current: Any, key: str, value: Any) -> Any:
    value = parse_if_section(key, value)
    if isinstance(value, dict) and value:
        for name, part in value.items():
            current = _merge_at(current, key, [name], part)
        return current
    if _is_loss_weight(key) and isinstance(current, dict) and value is not None:  # a number sets a schedule's peak
        return current | {"peak": value}
    return value


def _is_loss_weight(key: str) -> bool:
    """Whether the key is `ext.NAME.weight`."""
    return key.count(".") == 2 and key.endswith(".weight")


# Checks


def check_plugins(settings: WithPlugins) -> None:
    """Checks `ext`, fills in the defaults, and drops the entries of the plug-ins that are turned off."""
    if not isinstance(settings.ext or {}, dict):
        raise UserError("ext is a section; set one of its parts, like ext.NAME.weight=0.1")
    entries = dict(settings.ext or {})
    optimizer = settings.optim.name if isinstance(settings, Config) else None
    if optimizer and optimizer not in BUILT_IN_OPTIMIZERS:
        find_plugin(settings, optimizer, f"optim.name={optimizer}", UpdateRule)
        entries[optimizer] = entries.get(optimizer) or {}

    required_kind = None if isinstance(settings, Config) else Dataset  # only training uses the other kinds
    settings.ext = {}
    for name, values in sorted(entries.items()):
        if not _is_enabled(name, values):
            continue
        plugin = find_plugin(settings, name, f"ext.{name}", required_kind)
        if plugin.kind is UpdateRule and name != optimizer:
            raise UserError(no_effect([f"ext.{name}"], f"without optim.name={name}"))
        settings.ext[name] = _plain_entry(plugin, values)


def _is_enabled(name: str, values: Any) -> bool:
    if values is None:
        return False
    if not isinstance(values, dict):
        raise UserError(f"ext.{name} is a section; set one of its parts, or turn it off with ext.{name}=null")
    return plain_value(f"ext.{name}.enabled", values.get("enabled", True), bool)


def _plain_entry(plugin: Registered, given: dict[str, Any]) -> dict[str, Any]:
    key = f"ext.{plugin.name}"
    values = {name: value for name, value in given.items() if name != "enabled"}
    if plugin.kind is Loss:
        return _loss_entry(key, plugin, values)
    if plugin.kind is Dataset:
        return _dataset_entry(key, plugin, values)
    return plain_section(key, values, plugin.cls)


def _loss_entry(key: str, plugin: Registered, values: dict[str, Any]) -> dict[str, Any]:
    weight = values.pop("weight", None)
    group_size = values.pop("group_size", _default_group_size(plugin))
    # The other names are checked first, in case one of them is a misspelt `weight`.
    entry = plain_section(key, values, plugin.cls, also=("weight", "group_size"))
    if weight is None:
        raise UserError(f"give {key}.weight=, which turns that loss on")
    if isinstance(weight, dict):
        entry["weight"] = plain_value(f"{key}.weight", weight, Schedule)
        if not any(entry["weight"][part] for part in ("start", "peak", "end")):
            raise UserError(f"give {key}.weight= or {key}.weight.peak=, which turns that loss on")
    else:
        entry["weight"] = plain_value(f"{key}.weight", weight, float, _WEIGHT)
    entry["group_size"] = plain_value(f"{key}.group_size", group_size, int | None, _GROUP_SIZE)
    return entry


def _dataset_entry(key: str, plugin: Registered, values: dict[str, Any]) -> dict[str, Any]:
    """Holds only the values that were given, because the dataset's path may add others."""
    fields = {field.name: field for field in settings_of(plugin.cls)}
    if values.keys() - fields.keys():
        plain_section(key, values, plugin.cls)  # raises, and names the unknown setting
    return {
        name: plain_value(f"{key}.{name}", value, fields[name].hint, fields[name].info)
        for name, value in values.items()
    }


def _default_group_size(plugin: Registered) -> int | None:
    """A loss may declare it as a field or as a plain class attribute."""
    defaults = {field.name: field.default for field in settings_of(plugin.cls)}
    return defaults.get("group_size", getattr(plugin.cls, "group_size", None))


# Notices and listing


def disabled_plugin_notices(config: Config) -> list[str]:
    """A notice for each plug-in that the files register and the settings leave off."""
    notices = []
    for name, plugin in available_plugins(config.plugins).items():
        if plugin.file not in config.plugins or name in config.ext or plugin.kind is Dataset:
            continue
        switches: dict[type, str] = {Loss: f"ext.{name}.weight=0.1", UpdateRule: f"optim.name={name}"}
        switch = switches.get(plugin.kind, f"ext.{name}.enabled=true")
        notices.append(f"the plug-in {name!r} is off; {switch} turns it on")
    return notices


def list_plugin_settings(settings: WithPlugins) -> Iterator[tuple[str, str, FieldInfo]]:
    """The key, the formatted value and the info of each setting of each plug-in."""
    for name, plugin in available_plugins(settings.plugins).items():
        entry = settings.ext.get(name, {})
        for field in _all_fields(plugin, is_enabled=name in settings.ext):
            yield f"ext.{name}.{field.name}", _format(entry.get(field.name, field.default)), field.info


def _all_fields(plugin: Registered, is_enabled: bool) -> list[PluginField]:
    """The plug-in's own fields, and those that dinotrain adds."""
    fields = list(settings_of(plugin.cls))
    if plugin.kind is Loss:
        fields = [field for field in fields if field.name != "group_size"]
        fields.append(PluginField("weight", float, None, _WEIGHT))
        fields.append(PluginField("group_size", int, _default_group_size(plugin), _GROUP_SIZE))
    elif plugin.kind not in (Dataset, UpdateRule):
        fields.append(PluginField("enabled", bool, is_enabled, _ENABLED))
    return fields


def _format(value: Any) -> str:
    if value is MISSING:
        return ""
    if isinstance(value, bool | int | float | list | tuple | dict | None):
        return format_value(value)
    return str(value)
