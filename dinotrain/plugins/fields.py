"""A plug-in's dataclass fields as settings. They are stored as plain values, which need no import to be read."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dinotrain.config.fields import Rule, as_typed
from dinotrain.config.hints import suggestion
from dinotrain.config.overrides import unquoted
from dinotrain.config.validate import broken_demand, check_path
from dinotrain.errors import UserError

_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class Typed(str):
    """A value from the command line. What it means depends on the type of its field."""


def settings_of(kind: type) -> Iterator[tuple[str, Any, Any, Rule]]:
    """Each field's name, type, default (or MISSING) and rule."""
    try:
        hints = get_type_hints(kind)
    except NameError as error:
        raise UserError(f"cannot read the types of {kind.__name__}'s fields: {error}") from error
    for field in (field for field in dataclasses.fields(kind) if field.init):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield field.name, hints[field.name], default, field.metadata.get("rule", Rule(""))


def plain_section(key: str, values: Any, kind: type, also: Sequence[str] = ()) -> dict[str, Any]:
    """`values`, checked against the dataclass `kind` and filled up with its defaults. A message offers `also` too."""
    values, fields = _parsed(key, values), {name: rest for name, *rest in settings_of(kind)}
    values = dataclasses.asdict(values) if isinstance(values, kind) else values  # type: ignore[call-overload]
    if not isinstance(values, Mapping):
        raise UserError(f"{key} is a section; set one of its parts: {', '.join(fields)}")
    for name in (name for name in values if name not in fields):
        known = f" (there are: {', '.join(every)})" if (every := dict.fromkeys([*fields, *also])) else ""
        raise UserError(f"unknown setting '{key}.{name}'{suggestion(str(name), every)}{known}")
    section = {}
    for name, (hint, default, rule) in fields.items():
        if (value := values.get(name, default)) is dataclasses.MISSING:
            raise UserError(f"give {key}.{name}=, which has no default")
        section[name] = plain_value(f"{key}.{name}", value, hint, rule)
    return section


def plain_value(key: str, value: Any, hint: Any, rule: Rule | None = None) -> Any:
    if is_path(hint) and isinstance(value, str):
        check_path(f"{key}=", unquoted(value))
    value = _converted(key, value, hint)
    is_checked = isinstance(value, str | int | float) or (isinstance(value, list) and rule and rule != Rule(""))
    if is_checked and (demand := broken_demand(value, rule or Rule(""))):
        raise UserError(f"{key}={as_typed(value)} must be {demand}")
    return value


def built(value: Any, hint: Any) -> Any:
    """The inverse of `plain_value`."""
    if value is None:
        return None
    hint, origin, inner = _parts(hint)
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        return hint(**{name: built(value[name], own) for name, own, _, _ in settings_of(hint)})
    if origin in (list, tuple):
        return origin(map(built, value, _item_types(origin, inner, len(value))))
    if origin is dict:
        return {name: built(one, inner[1] if inner else Any) for name, one in value.items()}
    return Path(value) if hint is Path else value


def is_path(hint: Any) -> bool:
    return _parts(hint)[0] is Path


def _converted(key: str, value: Any, declared: Any) -> Any:
    hint, origin, inner = _parts(declared)
    if dataclasses.is_dataclass(hint) and isinstance(hint, type) and value is not None:
        return plain_section(key, value, hint)
    is_text = hint in (str, Path) and isinstance(value, Typed) and value != "null"
    value = str(unquoted(value)) if is_text else _parsed(key, value)
    if value is None and (hint is Any or NoneType in get_args(declared)):
        return None
    if origin is Literal:
        if value not in inner:
            raise UserError(f"{key}={as_typed(value)} must be one of {', '.join(map(as_typed, inner))}")
        return value
    if origin in (list, tuple):
        kinds = _item_types(origin, inner, len(value)) if isinstance(value, list | tuple) else None
        if kinds is None or len(kinds) != len(value):
            raise UserError(f"{key}={value} must be a list{f' of {len(kinds)}' if kinds else ''}, like [1,2]")
        return [plain_value(key, one, kind) for one, kind in zip(value, kinds, strict=True)]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UserError(f"{key}={value} must be entries, like {{name:value}}")
        return {str(name): plain_value(f"{key}.{name}", one, inner[1] if inner else Any) for name, one in value.items()}
    if hint is Any and isinstance(value, list | tuple | dict | bool | int | float | str):
        return _converted(key, value, type(value))
    if hint not in _WANTED:
        raise UserError(
            f"{key} cannot be a setting, because its type is {getattr(hint, '__name__', hint)}. Use bool, int, float, "
            "str, Path, Literal or a list of them, or make it in __post_init__"
        )
    if hint in (str, Path) and isinstance(value, str | Path):  # a resume may begin in another folder
        return str(Path(value).expanduser().absolute() if hint is Path else value)
    if type(value) is hint or (hint is float and type(value) is int and abs(value) < 2**1023):
        return hint(value)
    raise UserError(f"{key}={value if isinstance(value, str) else as_typed(value)} must be {_WANTED[hint]}")


def _parts(hint: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """The type without `| None`, its container and that one's arguments."""
    if get_origin(hint) in (Union, UnionType):
        options = set(get_args(hint)) - {NoneType}
        hint = options.pop() if len(options) == 1 else Path if options == {str, Path} else hint
    origin = get_origin(hint) or hint
    return hint, {"Sequence": list, "Mapping": dict}.get(getattr(origin, "__name__", ""), origin), get_args(hint)


def _item_types(origin: type, inner: tuple[Any, ...], count: int) -> list[Any]:
    return list(inner) if origin is tuple and inner and ... not in inner else [inner[0] if inner else Any] * count


def _parsed(key: str, value: Any) -> Any:
    if not isinstance(value, Typed):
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


def parsed_section(key: str, value: Any) -> Any:
    """Entries in braces and `null` are read at once, so that they can be merged with others."""
    return _parsed(key, value) if isinstance(value, Typed) and (value.startswith("{") or value == "null") else value
