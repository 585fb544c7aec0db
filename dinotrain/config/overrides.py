"""Parses the overrides of a command line, each of which is written `key=value`, and says what is wrong with them."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import is_dataclass
from typing import Any

from dinotrain.config.fields import leaves, walk
from dinotrain.config.hints import suggestion
from dinotrain.config.schema.training import Config
from dinotrain.config.yaml_limits import MAX_DEPTH, check_yaml
from dinotrain.errors import UserError

OPEN_SECTIONS = ("cluster.environment", "cluster.sbatch")  # dicts whose entries the user names
_MAX_VALUE_LENGTH = 100_000
_GROUP_HINTS = {"data": "for a folder of images use data.path", "model": "for trained weights use init.weights"}


def override_key(override: str) -> str:
    """Hydra's `+key=value` means the same as `key=value` here."""
    return override.partition("=")[0].lstrip("+")


def override_value(override: str) -> str:
    return override.partition("=")[2]


def values_given(overrides: Sequence[str], key: str) -> list[str]:
    """The values of all overrides of `key`, in their order."""
    return [override_value(override) for override in overrides if override_key(override) == key]


def is_cluster_override(override: str) -> bool:
    return override.lstrip("+").startswith(("cluster=", "cluster."))


def is_plugin_key(key: str) -> bool:
    """These keys bypass Hydra, because their types are known only once the plug-ins are loaded."""
    return key == "plugins" or key.partition(".")[0] == "ext"


def is_open_entry(key: str) -> bool:
    return key.rpartition(".")[0] in OPEN_SECTIONS


def parse_value(text: str) -> Any:
    """Parses a value by Hydra's grammar, or raises ValueError."""
    # Most overrides do not need Hydra, which is slow to import.
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException as error:
        raise ValueError(text) from error


def unquoted(text: str) -> str:
    """Removes Hydra's quotes around the whole text, unless a file really has them in its name."""
    is_quoted = len(text) >= 2 and text[0] in "'\"" and text[-1] == text[0]
    if not is_quoted or os.path.lexists(text):
        return text
    try:
        value = parse_value(text)
    except ValueError:
        return text
    return value if isinstance(value, str) else text


def parse_overrides(overrides: Sequence[str], settings: object, groups: dict[str, list[str]]) -> dict[str, str]:
    """Checks the keys, and returns the text of each value by its key. The overrides of plug-ins are left out.

    `groups` holds the options of each Hydra group that the command takes.
    """
    keys = {key for key, _, _ in walk(settings)} | set(groups)
    path_keys = {key for key, _, info in walk(settings) if info.is_path}
    leaf_keys = [key for key, _, _ in leaves(settings)]
    given: dict[str, str] = {}
    for override in overrides:
        key = override_key(override)
        value = override_value(override)
        if key in groups or is_open_entry(key):
            value = unquoted(value)
        elif key not in path_keys:
            _check_size(key, value)
        _check_form(override, keys)
        if is_plugin_key(key) and "ext" in keys:
            continue

        if key in groups:
            _check_group_option(key, value, groups[key])
        else:
            _check_key(key, value, keys, leaf_keys)
        # A repeated key moves to the end, because an override in between may have set its whole section.
        given.pop(key, None)
        given[key] = value
    return given


def given_paths(settings: object, given: dict[str, str]) -> dict[str, str | None]:
    """The overrides that are paths.

    They bypass Hydra, whose grammar gives a meaning to commas, brackets, `$` and other characters of file names.
    """
    paths = {}
    for key, _, info in walk(settings):
        if info.is_path and key in given:
            paths[key] = None if given[key] == "null" else parse_path(key, given[key])
    return paths


def parse_path(key: str, text: str) -> str:
    path = unquoted(text)
    if not path:
        raise UserError(f"{key} is empty; give a path")
    return path


def keys_set_by(key: str, value: str) -> list[str]:
    """The keys that a valid override of training sets. `heads.cls={hidden:8}` sets only `heads.cls.hidden`."""
    if not value.startswith("{"):
        return [key]
    sections = {section_key for section_key, part, _ in walk(Config()) if is_dataclass(part)}
    if key not in sections:
        return [key]
    return _nested_keys(key, parse_value(value))


def check_repeats(overrides: Sequence[str], settings: object, only_once: Collection[str] = ()) -> list[str]:
    """Returns a notice of the keys that are given again with another value. Refuses that for those in `only_once`."""
    collecting = {key for key, value, info in walk(settings) if info.is_path and isinstance(value, list)}
    collecting.add("plugins")
    values_by_key = defaultdict(list)
    for override in overrides:
        values_by_key[override_key(override)].append(override_value(override))

    repeated = []
    for key, values in values_by_key.items():
        replaced = [value for value in values if value != values[-1]]
        if key in collecting or not replaced:
            continue
        if key in only_once:
            raise UserError(f"{key} is given twice, as {replaced[0]} and as {values[-1]}; this command takes only one")
        repeated.append(key)
    if not repeated:
        return []
    return [f"given more than once, so the last value holds: {', '.join(repeated)}"]


def _nested_keys(key: str, value: object) -> list[str]:
    if not isinstance(value, dict) or key in (*OPEN_SECTIONS, "students"):
        return [key]
    keys = []
    for name, part in value.items():
        keys += _nested_keys(f"{key}.{name}", part)
    return keys


def _check_form(override: str, keys: Collection[str]) -> None:
    key = override_key(override)
    if key.startswith("--"):
        raise UserError(f"unknown option {key}; settings are written as key=value{suggestion(key[2:], keys)}")
    if "=" not in override:
        raise UserError(f"{override!r} is not of the form key=value (quote a value that holds spaces)")


def _check_key(key: str, value: str, keys: Collection[str], leaf_keys: Sequence[str]) -> None:
    is_known = key in keys or (is_open_entry(key) and key.rpartition(".")[0] in keys)
    if not is_known:
        raise UserError(f"unknown setting {key!r}{suggestion(key, keys)}")
    parts = [part for part in leaf_keys if part.startswith(key + ".")]
    if parts and not value.startswith("{"):
        raise UserError(f"{key} is a section; set one of its parts: {', '.join(parts)}")


def _check_group_option(group: str, value: str, options: Sequence[str]) -> None:
    if value in options:
        return
    hint = suggestion(value, options)
    if not hint and group in _GROUP_HINTS:
        hint = f"; {_GROUP_HINTS[group]}={value}"
    raise UserError(f"unknown {group} {value!r}{hint} (there are: {', '.join(options)})")


def _check_size(key: str, value: str) -> None:
    """Refuses a value that would exhaust the parser's stack or memory."""
    if len(value) > _MAX_VALUE_LENGTH:
        raise UserError(f"the value of {key} is longer than {_MAX_VALUE_LENGTH:,} characters")
    depth = 0
    for character in value:
        if character in "[{(":
            depth += 1
        elif character in ")}]":
            depth -= 1
        if depth > MAX_DEPTH:
            raise UserError(f"the value of {key} is nested more than {MAX_DEPTH} levels deep")
    check_yaml(value, f"the value of {key}")
