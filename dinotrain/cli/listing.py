"""`--settings`, and the manual's page of all settings."""

from collections import defaultdict
from typing import Any

from dinotrain.cli.commands import COMMANDS, VISUALIZE_BATCH, command_for
from dinotrain.cli.invocation import Invocation
from dinotrain.config.overrides import override_key
from dinotrain.config.reference import full_table, markdown_reference, search_table, short_table
from dinotrain.config.schema.tools import NoSettings, PluginSettings
from dinotrain.config.schema.training import Config
from dinotrain.plugins.settings import apply_plugin_overrides


def list_settings(invocation: Invocation) -> None:
    """Prints the settings of a command. Arguments that are not overrides are terms to search for."""
    name = invocation.name
    arguments = invocation.arguments
    if invocation.launched_command in COMMANDS:
        name, *arguments = arguments
    overrides = [argument for argument in arguments if "=" in argument]
    terms = [argument for argument in arguments if "=" not in argument]
    settings = _settings_to_list(command_for(name, arguments).settings, overrides, invocation)

    if terms and not isinstance(settings, NoSettings):
        print(search_table(settings, terms))
    elif isinstance(settings, Config) and not invocation.lists_all:
        print(short_table(settings, [override_key(override) for override in overrides]))
    else:
        print(full_table(settings))


def settings_page() -> str:
    """The text of docs/reference/settings.md."""
    names_by_kind = defaultdict(list)
    for name, command in (COMMANDS | {"visualize task=batch": VISUALIZE_BATCH}).items():
        if command.settings is not NoSettings:
            names_by_kind[command.settings].append(name)
    return markdown_reference(names_by_kind)


def _settings_to_list(kind: type, overrides: list[str], invocation: Invocation) -> Any:
    """The resolved settings of a run, if one is described. Otherwise the defaults, with those of any plug-in files."""
    plugin_files = [override for override in overrides if override.startswith("plugins=")]
    if kind is Config and overrides != plugin_files:
        return invocation.resolve_training(overrides)
    settings = kind()
    if isinstance(settings, Config | PluginSettings):
        apply_plugin_overrides(settings, plugin_files)
    return settings
