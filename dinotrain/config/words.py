"""Reads the `key=value` words of a command line, and says what is wrong with them or with the files they choose."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import is_dataclass
from typing import Any, get_type_hints

from hydra.errors import MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, ValidationError

from dinotrain.config.fields import leaves, walk
from dinotrain.config.groups import GROUPS, group_options
from dinotrain.config.schema import Config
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


def paths_among(settings: object, given: dict[str, str]) -> dict[str, str | None]:
    """They bypass Hydra, whose grammar gives a meaning to commas, brackets, `$` and more that occur in file names."""
    paths = {key: given[key] for key, _, rule in walk(settings) if rule.is_path and key in given}
    for key in (key for key, path in paths.items() if not path):
        raise UserError(f"{key} is empty; give a path")
    return {key: None if path == "null" else path for key, path in paths.items()}


def parse_words(words: Sequence[str], settings: object, groups: dict[str, list[str]]) -> dict[str, str]:
    keys = {key for key, _, _ in walk(settings)} | set(groups)
    given = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lstrip("+")
        if key.startswith("--"):
            raise UserError(f"unknown option {key}; settings are written as key=value{suggestion(key[2:], keys)}")
        if not equals:
            raise UserError(f"{word!r} is not of the form key=value (quote a value that holds spaces)")
        if key not in keys and key.rpartition(".")[0] not in keys.intersection(OPEN_SECTIONS):
            raise UserError(f"unknown setting {key!r}{suggestion(key, keys)}")
        parts = [part for part, _, _ in leaves(settings) if part.startswith(key + ".")]
        if parts and key not in groups and not value.startswith("{"):
            raise UserError(f"{key} is a section; set one of its parts: {', '.join(parts)}")
        if key in groups and value not in (options := groups[key]):
            instead = {"data": "a folder of images use data.path", "model": "trained weights use init.weights"}
            hint = suggestion(value, options) or (f"; for {instead[key]}={value}" if key in instead else "")
            raise UserError(f"unknown {key} {value!r}{hint} (there are: {', '.join(options)})")
        given[key] = value
    return given


def suggestion(word: str, known: Collection[str]) -> str:
    close = sorted(key for key in known if key.endswith("." + word)) or difflib.get_close_matches(word, known, n=1)
    close = [f"{key}.peak" if f"{key}.peak" in known else key for key in sorted(close, key=len)]
    return f"; did you mean {' or '.join(close[:3])}?" if close else ""


def composition_error(error: Exception, given: dict[str, str]) -> UserError:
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
