"""Finds and builds the plug-ins that a command's settings turn on. `ext` has an entry for each, with all its values."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import MISSING
from pathlib import Path
from typing import Any, Protocol

from dinotrain.config.hints import suggestion
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Loss, Model, UpdateRule
from dinotrain.plugins.fields import build_value, is_path, list_known, plain_section, settings_of
from dinotrain.plugins.loading import available_plugins, user_code
from dinotrain.plugins.registry import BUILT_IN_OPTIMIZERS, Registered

_INDISPENSABLE_KINDS = ("Dataset", "Model", "UpdateRule")  # a run cannot go on without such a plug-in


class WithPlugins(Protocol):
    """The settings of any command that takes plug-ins."""

    plugins: list[str]
    ext: dict[str, Any]


def find_plugin(settings: WithPlugins, name: str, given: str, kind: type | None = None) -> Registered:
    """The plug-in of this name, which must derive from `kind`. `given` is the setting that names it, for messages."""
    plugins = available_plugins(settings.plugins)
    if name in plugins:
        plugin = plugins[name]
        if kind and plugin.kind is not kind:
            raise UserError(f"{given} needs a {kind.__name__} here, and {name} is a {plugin.kind.__name__}")
        return plugin
    if isinstance(settings, Config) and name in settings.record.plugins:
        raise _missing_on_resume(name, settings, plugins)
    raise _unknown_plugin(name, given, kind, plugins)


def active(settings: WithPlugins, *kinds: type) -> list[Registered]:
    """The plug-ins of these kinds that are turned on, in the order of their names."""
    plugins = [find_plugin(settings, name, f"ext.{name}") for name in sorted(settings.ext)]
    return [plugin for plugin in plugins if plugin.kind in kinds]


def instance(plugin: Registered, values: dict[str, Any]) -> Any:
    """Builds a plug-in from its entry in `ext`."""
    if plugin.kind is Loss:  # the entry also holds the weight and the group size, which the trainer reads
        names = {field.name for field in settings_of(plugin.cls)}
        values = {name: value for name, value in values.items() if name in names}
    values = plain_section(f"ext.{plugin.name}", values, plugin.cls)
    with in_plugin(plugin):
        return build_value(values, plugin.cls)


def in_plugin(plugin: Registered) -> AbstractContextManager[None]:
    """Wraps a call into a plug-in, so that an error names the plug-in and the line."""
    return user_code(f"the plug-in {plugin.name!r}", plugin.file)


def call_with_leading(method: Any, *arguments: Any) -> Any:
    """Calls a user's method with as many of the leading arguments as it has parameters."""
    parameters = inspect.signature(method).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return method(*arguments)
    return method(*arguments[: len(parameters)])


def plugin_records(config: Config, datasets: Sequence[str]) -> dict[str, Any]:
    """The value of `record.plugins`. `datasets` are the names of the dataset plug-ins that the run reads."""
    names = sorted({*config.ext, *datasets})
    return {name: _plugin_record(find_plugin(config, name, f"ext.{name}")) for name in names}


def plugin_paths(settings: WithPlugins) -> list[Path]:
    """The values of all plug-ins' `Path` settings."""
    paths = []
    for name, plugin in available_plugins(settings.plugins).items():
        for field in settings_of(plugin.cls):
            value = settings.ext.get(name, {}).get(field.name, field.default)
            if is_path(field.hint) and value not in (None, MISSING):
                paths.append(Path(value).expanduser())
    return paths


def _plugin_record(plugin: Registered) -> dict[str, Any]:
    is_in_script = plugin.cls.__module__ == "__main__"  # `plugins=` cannot name such a file
    record: dict[str, Any] = {"kind": plugin.kind.__name__, "file": None if is_in_script else plugin.file}
    if issubclass(plugin.cls, Model) and plugin.cls.export is not Model.export:
        record["exports"] = True
    record["sha256"] = plugin.digests
    # These settings may change between the starts of one run.
    record["free"] = [
        field.name for field in settings_of(plugin.cls) if is_path(field.hint) or not field.info.shapes_result
    ]
    return record


def _missing_on_resume(name: str, config: Config, plugins: dict[str, Registered]) -> UserError:
    records = config.record.plugins
    kind = records[name]["kind"]
    if records[name]["file"]:
        missing_files = [record["file"] for other, record in records.items() if other not in plugins and record["file"]]
        remedy = f"add plugins=[{','.join(dict.fromkeys(missing_files))}]"
    else:
        remedy = "register it before `load_config`"
    if kind not in _INDISPENSABLE_KINDS:
        remedy += f", or go on without it by ext.{name}=null run.accept_changes=true"
    return UserError(
        f"this run uses the plug-in {name!r} (a {kind}), which is missing. A run folder never loads code "
        f"itself, so {remedy}"
    )


def _unknown_plugin(name: str, given: str, kind: type | None, plugins: dict[str, Registered]) -> UserError:
    known = [plugin.name for plugin in plugins.values() if kind in (None, plugin.kind)]
    noun = "plug-in"
    if kind is UpdateRule:
        known = [*BUILT_IN_OPTIMIZERS, *known]
        noun = "optimizer"
    return UserError(
        f"{given} names no known {noun}{suggestion(name, known)}{list_known(known)}. "
        "Name the file that registers it with plugins=[FILE.py]"
    )
