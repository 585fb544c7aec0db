"""Turns the arguments of the Python functions into overrides. Modules and lists of paths get names for the call."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import is_dataclass
from typing import Any, get_args

from dinotrain.config.fields import assign, format_value, leaves, walk
from dinotrain.config.parse_errors import type_description, type_hint
from dinotrain.config.python_values import is_path, plain_path, plain_value, type_name, wrong_value
from dinotrain.config.schema.inference import PredictSettings
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

_MODEL_KEYS = ("model", "compare", "backbone")
_DATA_KEYS = ("data.path", "train", "val")
_REPEATED_KEYS = ("plugins", "compare")  # each entry of their lists is an override
_ANY_PLAIN_VALUE = "text, a number, true or false, or a list or dict of those"


def as_overrides(kind: type, positional: Sequence[Any], keywords: dict[str, Any], names: ExitStack) -> list[str]:
    """`kind` is the class of the settings. The names of modules and lists are valid until `names` is closed."""
    if len(positional) == 1 and isinstance(positional[0], list | tuple):  # the overrides were passed as one list
        positional = positional[0]
    for override in positional:
        if not isinstance(override, str):
            raise UserError(
                f'settings are given as "key=value" or as keyword arguments, not as {type_name(override)} alone'
            )

    overrides = list(positional)
    converter = _Converter(kind, names)
    for key, value in keywords.items():
        overrides += converter.overrides(key, value)
    return overrides


def make_plain(config: Config) -> None:
    """Checks the types of the values that the caller of `fit` may have assigned, and converts them in place."""
    for key, value, info in leaves(config):
        if isinstance(value, dict) or key.startswith("record."):
            continue
        if value is None:
            if type(None) not in get_args(type_hint(Config, key)):
                raise wrong_value(key, type_description(Config, key), value)
        elif info.is_path:
            assign(config, key, _path_of_run(key, value))
        else:
            assign(config, key, plain_value(key, value, type_description(Config, key)))


class _Converter:
    def __init__(self, kind: type, names: ExitStack) -> None:
        self._kind = kind
        self._names = names
        self._defaults = {key: default for key, default, _ in walk(kind())}
        self._infos = {key: info for key, _, info in leaves(kind())}

    def overrides(self, key: str, value: Any) -> list[str]:
        """A dict is a section."""
        overrides = []
        if isinstance(value, dict) and self._has_parts(key):
            for name, part in value.items():
                overrides += self.overrides(f"{key}.{name}", part)
            return overrides
        if key == "data":
            key = "data.path"
        items = [value]
        if key in _REPEATED_KEYS and isinstance(value, list | tuple | None):
            items = list(value or [])
        return [f"{key}={format_value(self._plain(key, item))}" for item in items]

    def _has_parts(self, key: str) -> bool:
        """An unknown key may be a plug-in's section. If it is not, the parser refuses it."""
        default = self._defaults.get(key, {})
        return is_dataclass(default) or isinstance(default, dict)

    def _plain(self, key: str, value: Any) -> Any:
        if key == "plugins":
            return plain_path(key, value, "a file or a list of files")
        if key not in self._infos:
            return plain_value(key, value, _ANY_PLAIN_VALUE)
        if self._infos[key].is_path:
            return self._path(key, value)
        return plain_value(key, value, type_description(self._kind, key))

    def _path(self, key: str, value: Any) -> str | None:
        if value is None and self._defaults[key] in (None, ""):  # the parser asks for a required one
            return None
        if self._kind is Config:
            return _path_of_run(key, value)
        if key in _MODEL_KEYS and not is_path(value):
            return self._name_of_module(key, value)
        if key in _DATA_KEYS and isinstance(value, list | tuple):
            from dinotrain.data.sources.path_lists import PathList

            return self._names.enter_context(PathList.of(value, key).holding())
        return plain_path(key, value, "a path or a list of paths" if key in _DATA_KEYS else "a path")

    def _name_of_module(self, key: str, value: Any) -> str:
        from dinotrain.weights.loaded import holding_backbone
        from dinotrain.weights.module_check import plain_backbone

        if self._kind is PredictSettings and key == "model":
            raise UserError(
                f"model takes the `out` folder of an evaluation, which holds a head, not {type_name(value)}. "
                "A backbone has no head; give it as backbone=, beside that folder"
            )
        return self._names.enter_context(holding_backbone(plain_backbone(value, key), key))


def _path_of_run(key: str, value: Any) -> str:
    """A run resumes from its stored settings, so they cannot refer to an object of this process."""
    if is_path(value):
        return plain_path(key, value)
    message = f"{key} takes a path, not {type_name(value)}"
    if key in ("data.path", "eval.train", "eval.val") and isinstance(value, list | tuple):
        message += "; write the paths into a .txt file, one on each line, and give that file"
    elif hasattr(value, "state_dict"):
        message += "; write the module with dinotrain.export, and give that folder"
    raise UserError(message)
