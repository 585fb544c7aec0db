"""Which plug-ins a command's settings turn on. `ext` has an entry for each, with all its values."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import MISSING
from pathlib import Path
from typing import Any, Protocol

from dinotrain.config.fields import MOST_BATCH, Rule, as_typed
from dinotrain.config.hints import suggestion
from dinotrain.config.overrides import is_plugin_key, unquoted
from dinotrain.config.schema.schedule import LENGTH_UNITS, Schedule
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Dataset, Loss, Model, Registered, UpdateRule
from dinotrain.plugins.fields import (
    Typed,
    built,
    is_path,
    parsed_section,
    plain_section,
    plain_value,
    settings_of,
)
from dinotrain.plugins.loading import available, load_files, running

_OPTIMIZERS = ("adamw", "sgd")
_NEEDED = ("Dataset", "Model", "UpdateRule")  # a run cannot go on without these
_GROUP = Rule("Images in one call of the loss; null: a micro-batch.", least=1, most=MOST_BATCH)


class WithPlugins(Protocol):
    plugins: list[str]
    ext: dict[str, Any]


def named_files(words: Sequence[str]) -> list[str] | None:
    """From `plugins=[a.py,b.py]`, or from `plugins=a.py`, which may be repeated."""
    values = [value for key, _, value in (word.lstrip("+").partition("=") for word in words) if key == "plugins"]
    files = []
    for value in map(unquoted, values):
        is_list = value.startswith("[") and value.endswith("]")
        files += [unquoted(one.strip()) for one in value[1:-1].split(",") if one.strip()] if is_list else [value]
    return files if values else None


def apply_plugin_words(settings: WithPlugins, words: Sequence[str]) -> None:
    """Loads the files, lays the typed values over those in `ext`, and checks them all."""
    files = named_files(words)
    settings.plugins, ext = load_files(settings.plugins if files is None else files), copy.deepcopy(settings.ext)
    for key, _, text in (word.lstrip("+").partition("=") for word in words):
        if is_plugin_key(key) and key != "plugins":
            ext = _merged(ext, key.split(".")[1:], Typed(text), "ext")
    settings.ext = ext
    check_plugins(settings)


def check_plugins(settings: WithPlugins) -> None:
    """Fills in the defaults, and drops the entries of those that are off."""
    if not isinstance(settings.ext or {}, dict):
        raise UserError("ext is a section; set one of its parts, like ext.NAME.weight=0.1")
    entries, rule = dict(settings.ext or {}), settings.optim.name if isinstance(settings, Config) else None
    if rule and rule not in _OPTIMIZERS:
        find_plugin(settings, rule, f"optim.name={rule}", UpdateRule)
        entries[rule] = entries.get(rule) or {}
    settings.ext = {}
    for name, values in sorted(entries.items()):
        if not isinstance(values or {}, dict):
            raise UserError(f"ext.{name} is a section; set one of its parts, or turn it off with ext.{name}=null")
        if values is None or not plain_value(f"ext.{name}.enabled", values.get("enabled", True), bool):
            continue
        plugin = find_plugin(settings, name, f"ext.{name}", *[] if isinstance(settings, Config) else [Dataset])
        if plugin.kind is UpdateRule and name != rule:
            raise UserError(f"ext.{name} has no effect without optim.name={name}")
        settings.ext[name] = _checked_entry(plugin, values, is_whole=plugin.kind is not Dataset)


def find_plugin(settings: WithPlugins, name: str, given: str, kind: type | None = None) -> Registered:
    """`given` is the setting that names it."""
    plugins = available(settings.plugins)
    if (plugin := plugins.get(name)) and kind in (None, plugin.kind):
        return plugin
    if plugin and kind:
        raise UserError(f"{given} needs a {kind.__name__} here, and {name} is a {plugin.kind.__name__}")
    if isinstance(settings, Config) and (then := settings.record.plugins.get(name)):
        missing = {one: about for one, about in settings.record.plugins.items() if one not in plugins}
        files = ",".join(dict.fromkeys(about["file"] for about in missing.values() if about["file"]))
        remedy = f"add plugins=[{files}]" if then["file"] else "register it before `load_config`"
        without = f", or go on without it by ext.{name}=null run.accept_changes=true" * (then["kind"] not in _NEEDED)
        raise UserError(
            f"this run uses the plug-in {name!r} (a {then['kind']}), which is missing. A run folder never loads code "
            f"itself, so {remedy}{without}"
        )
    known = [*_OPTIMIZERS * (kind is UpdateRule), *(one for one in plugins if kind in (None, plugins[one].kind))]
    raise UserError(
        f"{given} names no known {'optimizer' if kind is UpdateRule else 'plug-in'}{suggestion(name, known)}"
        + f" (there are: {', '.join(known)})" * bool(known)
        + ". Name the file that registers it with plugins=[FILE.py]"
    )


def active(settings: WithPlugins, *kinds: type) -> list[Registered]:
    """In the order of their names."""
    plugins = (find_plugin(settings, name, f"ext.{name}") for name in sorted(settings.ext))
    return [plugin for plugin in plugins if plugin.kind in kinds]


def instance(plugin: Registered, values: dict[str, Any]) -> Any:
    fields = {name for name, *_ in settings_of(plugin.cls)}
    own = {name: value for name, value in values.items() if name in fields or plugin.kind is not Loss}
    own = plain_section(f"ext.{plugin.name}", own, plugin.cls)
    with in_plugin(plugin):
        return built(own, plugin.cls)


def in_plugin(plugin: Registered) -> AbstractContextManager[None]:
    return running(f"the plug-in {plugin.name!r}", plugin.file)


def call_with_leading(method: Any, *arguments: Any) -> Any:
    """A user's method may leave out the parameters at the end that it does not need."""
    parameters = inspect.signature(method).parameters.values()
    takes_all = any(one.kind is one.VAR_POSITIONAL for one in parameters)
    return method(*arguments[: None if takes_all else len(parameters)])


def recorded(config: Config, datasets: Sequence[str]) -> dict[str, Any]:
    """For `record.plugins`. `free` lists the settings that may change between the starts of one run."""
    records = {}
    for name in sorted({*config.ext, *datasets}):
        plugin = find_plugin(config, name, f"ext.{name}")
        free = [field for field, hint, _, rule in settings_of(plugin.cls) if is_path(hint) or not rule.shapes_result]
        is_loadable = plugin.file and plugin.cls.__module__ != "__main__"
        about: dict[str, Any] = {"kind": plugin.kind.__name__, "file": plugin.file if is_loadable else None}
        about |= (
            {"exports": True}
            if getattr(plugin.cls, "export", Model.export) is not Model.export and plugin.kind is Model
            else {}
        )
        records[name] = about | {"sha256": plugin.digests, "free": free}
    return records


def idle_plugins(config: Config) -> Iterator[str]:
    """A notice of those that the files register and the settings leave off."""
    switches: dict[type, str] = {Loss: "ext.{}.weight=0.1", UpdateRule: "optim.name={}"}
    for name, plugin in available(config.plugins).items():
        if plugin.file in config.plugins and name not in config.ext and plugin.kind is not Dataset:
            switch = switches.get(plugin.kind, "ext.{}.enabled=true").format(name)
            yield f"the plug-in {name!r} is off; {switch} turns it on"


def plugin_paths(settings: WithPlugins) -> list[Path]:
    """The values of all `Path` settings."""
    return [
        Path(value).expanduser()
        for name, plugin in available(settings.plugins).items()
        for field, hint, default, _ in settings_of(plugin.cls)
        if is_path(hint) and (value := settings.ext.get(name, {}).get(field, default)) not in (None, MISSING)
    ]


def plugin_settings(settings: WithPlugins) -> Iterator[tuple[str, str, Rule]]:
    """The key, value and rule of each setting of each plug-in."""
    for name, plugin in available(settings.plugins).items():
        rows = [(field, default, rule) for field, _, default, rule in settings_of(plugin.cls)]
        if plugin.kind is Loss:
            rows = [row for row in rows if row[0] != "group_size"]
            weight = Rule("A number or a schedule; it turns the loss on.")
            rows += [("weight", None, weight), ("group_size", _usual_group(plugin), _GROUP)]
        elif plugin.kind not in (Dataset, UpdateRule):
            rows += [("enabled", name in settings.ext, Rule("Giving any other setting turns it on too."))]
        for field, default, rule in rows:
            value = settings.ext.get(name, {}).get(field, default)
            is_plain = isinstance(value, bool | int | float | list | tuple | dict | None)
            yield f"ext.{name}.{field}", "" if value is MISSING else as_typed(value) if is_plain else str(value), rule


def _checked_entry(plugin: Registered, given: dict[str, Any], is_whole: bool) -> dict[str, Any]:
    """A dataset's path may yet add values, so its entry holds only those that were given."""
    key, values, common = f"ext.{plugin.name}", dict(given), {}
    values.pop("enabled", None)
    if plugin.kind is Loss:
        weight, group = values.pop("weight", None), values.pop("group_size", _usual_group(plugin))
        values = plain_section(key, values, plugin.cls, also=("weight", "group_size"))  # first, in case it is misspelt
        if weight is None:
            raise UserError(f"give {key}.weight=, which turns that loss on")
        kind, least = (Schedule, None) if isinstance(weight, dict) else (float, Rule("", least=0))
        common["weight"] = plain_value(f"{key}.weight", weight, kind, least)
        common["group_size"] = plain_value(f"{key}.group_size", group, int | None, _GROUP)
        if kind is Schedule and not any(common["weight"][part] for part in ("start", "peak", "end")):
            raise UserError(f"give {key}.weight= or {key}.weight.peak=, which turns that loss on")
    if is_whole:
        return plain_section(key, values, plugin.cls) | common
    fields = {name: (hint, rule) for name, hint, _, rule in settings_of(plugin.cls)}
    if values.keys() - fields:
        plain_section(key, values, plugin.cls)  # it names the unknown one
    return {name: plain_value(f"{key}.{name}", value, *fields[name]) for name, value in values.items()}


def _usual_group(plugin: Registered) -> int | None:
    defaults = {name: default for name, _, default, _ in settings_of(plugin.cls)}
    return defaults.get("group_size", getattr(plugin.cls, "group_size", None))


def _merged(before: Any, path: Sequence[str], value: Any, key: str) -> Any:
    """A loss's weight is a number or a schedule, whose peak that number is."""
    value, is_weight = value if path else parsed_section(key, value), key.count(".") == 2 and key.endswith(".weight")
    if not path and isinstance(value, dict) and value:
        for name, part in value.items():
            before = _merged(before, [name], part, key)
        return before
    if not path:
        return before | {"peak": value} if is_weight and isinstance(before, dict) and value is not None else value
    section = dict(before) if isinstance(before, dict) else {"peak": before} if is_weight and before else {}
    if ".weight." in key and path[0] in LENGTH_UNITS:
        section |= dict.fromkeys(LENGTH_UNITS)
    return section | {path[0]: _merged(section.get(path[0]), path[1:], value, f"{key}.{path[0]}")}
