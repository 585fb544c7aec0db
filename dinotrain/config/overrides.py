"""Reads the `key=value` words of a command line, and says what is wrong with them or with the files they choose."""

import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import is_dataclass
from typing import Any, get_type_hints

from omegaconf.errors import ConfigAttributeError, ConfigKeyError, ValidationError

from dinotrain.config.fields import leaves, walk
from dinotrain.config.groups import GROUPS, group_options
from dinotrain.config.hints import suggestion
from dinotrain.config.schema.training import Config
from dinotrain.config.yaml_limits import MOST_DEPTH, check_yaml
from dinotrain.errors import UserError

DEFAULTS_EXAMPLE = "defaults: [dinov3_vits16, _self_, {override /model: vit_b}]"
_TYPE_WORDS = {
    "dict": "entries, like {name:value}",
    "list": "a list, like [1,2]",
    "bool": "true or false",
    "int": "a whole number, like 1000",
    "float": "a number, like 0.5 or 1e-4",
}
OPEN_SECTIONS = ("cluster.environment", "cluster.sbatch")  # the user names their entries
_LONGEST_VALUE = 100_000


def parsed_value(text: str) -> Any:
    """By Hydra's grammar; ValueError if it breaks that. Hydra is imported late, since most words do not need it."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException as error:
        raise ValueError(text) from error


def unquoted(text: str) -> str:
    """Without Hydra's quotes around the whole, unless a file really has them in its name."""
    if len(text) < 2 or text[0] not in "'\"" or text[-1] != text[0] or os.path.lexists(text):
        return text
    try:
        value = parsed_value(text)
    except ValueError:
        return text
    return value if isinstance(value, str) else text


def is_plugin_key(key: str) -> bool:
    """These are read apart from Hydra, because their types are known only once the plug-ins are loaded."""
    return key == "plugins" or key.partition(".")[0] == "ext"


def paths_among(settings: object, given: dict[str, str]) -> dict[str, str | None]:
    """They bypass Hydra, whose grammar gives a meaning to commas, brackets, `$` and more that occur in file names."""
    paths = {key: given[key] for key, _, rule in walk(settings) if rule.is_path and key in given}
    for key in (key for key, path in paths.items() if not unquoted(path)):
        raise UserError(f"{key} is empty; give a path")
    return {key: None if path == "null" else unquoted(path) for key, path in paths.items()}


def parse_words(words: Sequence[str], settings: object, groups: dict[str, list[str]]) -> dict[str, str]:
    keys = {key for key, _, _ in walk(settings)} | set(groups)
    given: dict[str, str] = {}
    paths = {key for key, _, rule in walk(settings) if rule.is_path}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lstrip("+")
        if key in groups or key.rpartition(".")[0] in OPEN_SECTIONS:
            value = unquoted(value)
        elif key not in paths:
            _check_size(key, value)
        if key.startswith("--"):
            raise UserError(f"unknown option {key}; settings are written as key=value{suggestion(key[2:], keys)}")
        if not equals:
            raise UserError(f"{word!r} is not of the form key=value (quote a value that holds spaces)")
        if is_plugin_key(key) and "ext" in keys:
            continue
        if key not in keys and key.rpartition(".")[0] not in keys.intersection(OPEN_SECTIONS):
            raise UserError(f"unknown setting {key!r}{suggestion(key, keys)}")
        parts = [part for part, _, _ in leaves(settings) if part.startswith(key + ".")]
        if parts and key not in groups and not value.startswith("{"):
            raise UserError(f"{key} is a section; set one of its parts: {', '.join(parts)}")
        if key in groups and value not in (options := groups[key]):
            instead = {"data": "a folder of images use data.path", "model": "trained weights use init.weights"}
            hint = suggestion(value, options) or (f"; for {instead[key]}={value}" if key in instead else "")
            raise UserError(f"unknown {key} {value!r}{hint} (there are: {', '.join(options)})")
        given.pop(key, None)  # a later word also comes after those between, which may set a whole section
        given[key] = value
    return given


def keys_within(key: str, value: str) -> list[str]:
    """Those that a word sets: of `heads.cls={hidden:8}` only heads.cls.hidden. Hydra has read the word before."""

    def within(key: str, value: object) -> list[str]:
        if not isinstance(value, dict) or key in (*OPEN_SECTIONS, "students"):
            return [key]
        return [inner for name, part in value.items() for inner in within(f"{key}.{name}", part)]

    sections = {key for key, value, _ in walk(Config()) if is_dataclass(value)} if value.startswith("{") else ()
    return within(key, parsed_value(value)) if key in sections else [key]


def _check_size(key: str, value: str) -> None:
    if len(value) > _LONGEST_VALUE:
        raise UserError(f"the value of {key} is longer than {_LONGEST_VALUE:,} characters")
    if max(itertools.accumulate((letter in "[{(") - (letter in ")}]") for letter in value), default=0) > MOST_DEPTH:
        raise UserError(f"the value of {key} is nested more than {MOST_DEPTH} levels deep")
    check_yaml(value, f"the value of {key}")


def repeats(words: Sequence[str], settings: object, only_once: Collection[str] = ()) -> list[str]:
    """A notice of the keys that a later word gives another value. The keys in `only_once` are refused instead."""
    collecting = {key for key, value, rule in walk(settings) if rule.is_path and isinstance(value, list)} | {"plugins"}
    values: dict[str, list[str]] = {}
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        values.setdefault(key, []).append(value)
    replaced = []
    for key, (*earlier, last) in values.items():
        if key not in collecting and (dropped := [value for value in earlier if value != last]):
            if key in only_once:
                raise UserError(f"{key} is given twice, as {dropped[0]} and as {last}; this command takes only one")
            replaced.append(key)
    return [f"given more than once, so the last value holds: {', '.join(replaced)}"] * bool(replaced)


def composition_error(error: Exception, given: dict[str, str]) -> UserError:
    from hydra.errors import MissingConfigException

    cause, keys = error.__cause__ or error.__context__ or error, {key for key, _, _ in walk(Config())}
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        known = group_options(group) if group in GROUPS else []
        return UserError(f"`defaults` names {error.missing_cfg_file}, which does not exist{suggestion(name, known)}")
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and (key := str(cause.full_key)):
        hint = "; a file nests its parts, like run: {steps: 2}" if key in keys else suggestion(key, keys)
        return UserError(f"a recipe or profile has the unknown setting {key!r}{hint}")
    if isinstance(cause, ValidationError) and cause.full_key in given.keys() - set(GROUPS):
        return wrong_type(Config, str(cause.full_key), given[str(cause.full_key)])
    if "is not a subclass of" in str(cause):
        return UserError(f"a file gives one value for a whole section; to choose a model, write {DEFAULTS_EXAMPLE}")
    lines = (line.strip() for link in (error, cause) for line in str(link).splitlines()[:3])
    return UserError(": ".join(dict.fromkeys(line.rstrip(":") for line in lines if line and "_type=" not in line)))


def wrong_type(kind: Any, key: str, value: str) -> UserError:
    for name in key.split("."):
        kind = get_type_hints(kind).get(name, str) if is_dataclass(kind) else str
    wanted = next((words for start, words in _TYPE_WORDS.items() if start in str(kind)), "text, in quotes if need be")
    return UserError(f"{key}={value} must be {wanted}")
