"""Turns the values of a Python caller into those that a setting can hold, and refuses all others."""

import os
from enum import Enum
from typing import Any

from dinotrain.errors import UserError


def type_name(value: Any) -> str:
    """Names a value in a message. Its `repr` could fill a screen."""
    if value is None:
        return "None"
    return f"an object of the type {type(value).__name__}"


def wrong_value(key: str, takes: str, value: Any) -> UserError:
    return UserError(f"{key} takes {takes}, not {type_name(value)}")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def plain_path(key: str, value: Any, takes: str = "a path") -> str:
    if not is_path(value):
        raise wrong_value(key, takes, value)
    return os.fspath(value)


def plain_value(key: str, value: Any, takes: str) -> Any:
    """The value in the types of JSON. `takes` says what the setting takes, for the message."""
    if isinstance(value, Enum):
        value = value.value
    value = _without_numpy(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if is_path(value):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [plain_value(key, item, takes) for item in value]
    if isinstance(value, dict) and all(isinstance(name, str | int) for name in value):
        return {name: plain_value(key, item, takes) for name, item in value.items()}
    raise wrong_value(key, takes, value)


def plain_count(key: str, value: Any) -> int | None:
    """For an argument that is None, or a whole number of at least 1."""
    takes = "a whole number or None"
    count = _without_numpy(value)
    if count is not None and type(count) is not int:
        raise wrong_value(key, takes, value)
    if count is not None and count < 1:
        raise UserError(f"{key}={count} must be at least 1")
    return count


def plain_number(key: str, value: Any) -> float:
    number = _without_numpy(value)
    if type(number) not in (int, float):
        raise wrong_value(key, "a number", value)
    return number


def _without_numpy(value: Any) -> Any:
    """Turns a scalar of NumPy into Python's. NumPy is slow to import, and most values do not need it."""
    if type(value).__module__ != "numpy":
        return value
    import numpy as np

    if isinstance(value, np.floating):
        return float(str(value))  # so that float32(0.1) is 0.1, and not 0.10000000149
    return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else value
