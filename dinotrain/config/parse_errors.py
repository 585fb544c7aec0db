"""Turns the errors of Hydra and OmegaConf into one-line messages that name the setting."""

from dataclasses import is_dataclass
from typing import Any, get_type_hints

from omegaconf.errors import ConfigAttributeError, ConfigKeyError, ValidationError

from dinotrain.config.fields import walk
from dinotrain.config.groups import GROUPS, group_options
from dinotrain.config.hints import suggestion
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

DEFAULTS_EXAMPLE = "defaults: [dinov3_vits16, _self_, {override /model: vit_b}]"

# Containers come first, because `list[int]` also contains "int".
_TYPE_DESCRIPTIONS = {
    "dict": "entries, like {name:value}",
    "list": "a list, like [1,2]",
    "bool": "true or false",
    "int": "a whole number, like 1000",
    "float": "a number, like 0.5 or 1e-4",
}


def composition_error(error: Exception, given: dict[str, str]) -> UserError:
    """Explains why the files and the overrides in `given` could not be composed."""
    from hydra.errors import MissingConfigException  # the commands without a recipe do not import Hydra otherwise

    if isinstance(error, MissingConfigException):
        return _missing_file(error.missing_cfg_file or "")
    cause = error.__cause__ or error.__context__ or error
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and str(cause.full_key):
        return _unknown_key(str(cause.full_key))
    if isinstance(cause, ValidationError) and cause.full_key in given and cause.full_key not in GROUPS:
        key = str(cause.full_key)
        return wrong_type(Config, key, given[key])
    if "is not a subclass of" in str(cause):
        return UserError(f"a file gives one value for a whole section; to choose a model, write {DEFAULTS_EXAMPLE}")
    return UserError(_summarise(error, cause))


def wrong_type(kind: Any, key: str, value: str) -> UserError:
    """The error for a value that does not have the type of its field. `kind` is the class of the settings."""
    return UserError(f"{key}={value} must be {type_description(kind, key, 'text, in quotes if need be')}")


def type_description(kind: Any, key: str, of_text: str = "text") -> str:
    """What the setting `key` of the class `kind` takes, in words."""
    hint = type_hint(kind, key)
    for type_name, description in _TYPE_DESCRIPTIONS.items():
        if type_name in str(hint):
            return description
    return of_text


def type_hint(kind: Any, key: str) -> Any:
    hint = kind
    for name in key.split("."):
        hints = get_type_hints(hint) if is_dataclass(hint) else {}
        hint = hints.get(name) or hints.get(f"{name}_", str)  # the setting `from` is the field `from_`
    return hint


def _missing_file(file: str) -> UserError:
    group, _, name = file.rpartition("/")
    options = group_options(group) if group in GROUPS else []
    return UserError(f"`defaults` names {file}, which does not exist{suggestion(name, options)}")


def _unknown_key(key: str) -> UserError:
    keys = {known for known, _, _ in walk(Config())}
    # A known key is unknown to Hydra if the file wrote it with dots.
    hint = "; a file nests its parts, like run: {steps: 2}" if key in keys else suggestion(key, keys)
    return UserError(f"a recipe or profile has the unknown setting {key!r}{hint}")


def _summarise(*errors: BaseException) -> str:
    """The first lines of these errors as one line, without repeats and without OmegaConf's notes on types."""
    parts = []
    for error in errors:
        for line in str(error).splitlines()[:3]:
            part = line.strip().rstrip(":")
            if part and "_type=" not in part and part not in parts:
                parts.append(part)
    return ": ".join(parts)
