"""Treats the dataclass fields of a plug-in as settings.

Their values are kept as plain data (numbers, strings, lists and dicts), so that stored settings can be read without
importing the plug-in. `plain_value` checks a value and makes it plain, and `build_value` is its inverse.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from dinotrain.config.fields import FieldInfo, format_value
from dinotrain.config.hints import suggestion
from dinotrain.config.overrides import unquoted
from dinotrain.config.paths import check_path
from dinotrain.config.validate import check_limits
from dinotrain.errors import UserError

_SCALAR_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_NO_INFO = FieldInfo("")
_LARGEST_INT_AS_FLOAT = 2**1023  # `float` overflows a little above it


class OverrideText(str):
    """The unparsed text of an override. How it is parsed depends on the type of its field."""


class PluginField(NamedTuple):
    name: str
    hint: Any
    default: Any  # or dataclasses.MISSING
    info: FieldInfo


class _TypeParts(NamedTuple):
    """A type hint without its `| None`. For `list[int]`, `origin` is `list` and `arguments` is `(int,)`."""

    hint: Any
    origin: Any
    arguments: tuple[Any, ...]

    @property
    def is_section(self) -> bool:
        return isinstance(self.hint, type) and dataclasses.is_dataclass(self.hint)

    @property
    def entry_type(self) -> Any:
        """The type of a dict's values."""
        return self.arguments[1] if self.arguments else Any

    def item_types(self, count: int) -> list[Any]:
        """The type of each item of a list or tuple. Only a tuple of fixed length may have another `count`."""
        if not self.arguments:
            return [Any] * count
        if self.origin is tuple and ... not in self.arguments:
            return list(self.arguments)
        return [self.arguments[0]] * count


def settings_of(cls: type) -> Iterator[PluginField]:
    try:
        hints = get_type_hints(cls)
    except NameError as error:
        raise UserError(f"cannot read the types of {cls.__name__}'s fields: {error}") from error
    for field in dataclasses.fields(cls):
        if not field.init:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield PluginField(field.name, hints[field.name], default, field.metadata.get("info", _NO_INFO))


def is_path(hint: Any) -> bool:
    return _split_type(hint).hint is Path


def plain_section(key: str, values: Any, cls: type, also: Sequence[str] = ()) -> dict[str, Any]:
    """Checks `values` against the dataclass `cls`, and fills in its defaults.

    The message about an unknown name offers the names in `also` besides those of the fields.
    """
    fields = {field.name: field for field in settings_of(cls)}
    values = _parse_override(key, values)
    if isinstance(values, cls):
        values = dataclasses.asdict(values)  # type: ignore[call-overload]
    if not isinstance(values, Mapping):
        raise UserError(f"{key} is a section; set one of its parts: {', '.join(fields)}")
    for name in values:
        if name not in fields:
            known = list(dict.fromkeys([*fields, *also]))
            raise UserError(f"unknown setting '{key}.{name}'{suggestion(str(name), known)}{list_known(known)}")

    section = {}
    for name, field in fields.items():
        value = values.get(name, field.default)
        if value is dataclasses.MISSING:
            raise UserError(f"give {key}.{name}=, which has no default")
        section[name] = plain_value(f"{key}.{name}", value, field.hint, field.info)
    return section


def plain_value(key: str, value: Any, hint: Any, info: FieldInfo = _NO_INFO) -> Any:
    """Checks a value against its type and its limits, and returns it as plain data."""
    if is_path(hint) and isinstance(value, str):
        check_path(f"{key}=", unquoted(value))
    value = _to_plain(key, value, hint)
    # The items of a list have been checked against their types. Only `setting(...)` gives them further limits.
    if isinstance(value, str | int | float) or (isinstance(value, list) and info != _NO_INFO):
        check_limits(key, value, info)
    return value


def build_value(value: Any, hint: Any) -> Any:
    """Turns plain data into a value of the declared type."""
    if value is None:
        return None
    parts = _split_type(hint)
    if parts.is_section:
        arguments = {field.name: build_value(value[field.name], field.hint) for field in settings_of(parts.hint)}
        return parts.hint(**arguments)
    if parts.origin in (list, tuple):
        return parts.origin(map(build_value, value, parts.item_types(len(value))))
    if parts.origin is dict:
        return {name: build_value(entry, parts.entry_type) for name, entry in value.items()}
    return Path(value) if parts.hint is Path else value


def parse_if_section(key: str, value: Any) -> Any:
    """Parses `{...}` and `null` before the field's type is known, so that they can be merged with other entries."""
    if isinstance(value, OverrideText) and (value.startswith("{") or value == "null"):
        return _parse_override(key, value)
    return value


def list_known(names: Sequence[str]) -> str:
    """The end of a message about an unknown name."""
    return f" (there are: {', '.join(names)})" if names else ""


def _to_plain(key: str, value: Any, declared: Any) -> Any:
    parts = _split_type(declared)
    if parts.is_section and value is not None:
        return plain_section(key, value, parts.hint)

    if parts.hint in (str, Path) and isinstance(value, OverrideText) and value != "null":
        value = str(unquoted(value))  # text is taken literally
    else:
        value = _parse_override(key, value)
    if value is None and (parts.hint is Any or NoneType in get_args(declared)):
        return None

    if parts.origin is Literal:
        return _plain_choice(key, value, parts.arguments)
    if parts.origin in (list, tuple):
        return _plain_list(key, value, parts)
    if parts.origin is dict:
        return _plain_dict(key, value, parts)
    if parts.hint is Any and isinstance(value, list | tuple | dict | bool | int | float | str):
        return _to_plain(key, value, type(value))
    return _plain_scalar(key, value, parts.hint)


def _plain_choice(key: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise UserError(f"{key}={format_value(value)} must be one of {', '.join(map(format_value, choices))}")
    return value


def _plain_list(key: str, value: Any, parts: _TypeParts) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise UserError(f"{key}={value} must be a list, like [1,2]")
    item_types = parts.item_types(len(value))
    if len(item_types) != len(value):
        raise UserError(f"{key}={value} must be a list of {len(item_types)}, like [1,2]")
    return [plain_value(key, item, item_type) for item, item_type in zip(value, item_types, strict=True)]


def _plain_dict(key: str, value: Any, parts: _TypeParts) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UserError(f"{key}={value} must be entries, like {{name:value}}")
    return {str(name): plain_value(f"{key}.{name}", entry, parts.entry_type) for name, entry in value.items()}


def _plain_scalar(key: str, value: Any, hint: Any) -> Any:
    if hint not in _SCALAR_DESCRIPTIONS:
        raise UserError(
            f"{key} cannot be a setting, because its type is {getattr(hint, '__name__', hint)}. Use bool, int, float, "
            "str, Path, Literal or a list of them, or make it in __post_init__"
        )
    if hint is Path and isinstance(value, str | Path):
        return str(Path(value).expanduser().absolute())  # a resume may begin in another folder
    if hint is str and isinstance(value, str | Path):
        return str(value)
    if hint is float and type(value) is int and abs(value) < _LARGEST_INT_AS_FLOAT:
        return float(value)
    if type(value) is hint:
        return value
    raise UserError(f"{key}={format_value(value)} must be {_SCALAR_DESCRIPTIONS[hint]}")


def _split_type(hint: Any) -> _TypeParts:
    if get_origin(hint) in (Union, UnionType):
        options = set(get_args(hint)) - {NoneType}
        if options == {str, Path}:
            hint = Path
        elif len(options) == 1:
            hint = options.pop()
    origin = get_origin(hint) or hint
    if origin is Sequence:
        origin = list
    elif origin is Mapping:
        origin = dict
    return _TypeParts(hint, origin, get_args(hint))


def _parse_override(key: str, value: Any) -> Any:
    """Parses the text of an override by Hydra's grammar. Any other value is returned as it is."""
    if not isinstance(value, OverrideText):
        return value
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException as error:
        raise UserError(f"cannot read {key}={value}; a list is written like [0.1,0.5]") from error
    if override.is_sweep_override():
        raise UserError(f"{key}={value} gives several values; add --multirun to try each, or write a list as [a,b]")
    return override.value()
