"""Refuses values that are out of range, and settings that cannot work together."""

import math
import operator
from typing import Any

from dinotrain.config.applicability import refuse_inapplicable
from dinotrain.config.conflicts import check_conflicts
from dinotrain.config.fields import MAX_CROP_SIZE, MAX_FLOAT, MAX_INT, MAX_LIST_ENTRIES, FieldInfo, format_value, leaves
from dinotrain.config.paths import check_path
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

MAX_SIZE_ROWS = 256  # of `crops.sizes`


def check(config: Config) -> None:
    """All checks of a training run that need nothing but its settings."""
    check_values(config)
    check_conflicts(config)
    refuse_inapplicable(config)


def check_values(settings: object) -> None:
    """Checks each setting by itself against the limits of its field."""
    for key, value, info in leaves(settings):
        if key.startswith("record."):
            continue
        if info.required and not value:
            raise UserError(f"give {key}=: {help_as_clause(info)}")
        if info.is_path and value:
            for path in _as_list(value):
                check_path(f"{key}=", path, info.takes_url)
        if isinstance(value, list | dict) and len(value) > MAX_LIST_ENTRIES:
            raise UserError(f"{key} must have at most {MAX_LIST_ENTRIES:,} entries")
        if key == "crops.sizes":
            _check_crop_sizes(value)
        elif value is not None:
            check_limits(key, value, info)


def check_limits(key: str, value: Any, info: FieldInfo) -> None:
    requirement = _unmet_requirement(value, info)
    if requirement:
        raise UserError(f"{key}={format_value(value)} must be {requirement}")


def help_as_clause(info: FieldInfo) -> str:
    """A help text without its capital and its full stop, for the end of a message."""
    return info.help[0].lower() + info.help[1:-1]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unmet_requirement(value: Any, info: FieldInfo) -> str | None:
    """The end of the sentence "KEY=VALUE must be ...", or None for a valid value."""
    is_list = isinstance(value, list)
    if info.choices and any(item not in info.choices for item in _as_list(value)):
        choices = ", ".join(info.choices)
        return f"a list out of {choices}" if is_list else f"one of {choices}"
    if info.length and len(value) != info.length:
        return f"a list of {info.length} numbers"
    for item in _as_list(value):
        if is_list and info.is_text and not isinstance(item, str):
            return "a list of quoted lines"
        if is_list and not info.is_text and not isinstance(item, int | float):
            return "a list of numbers"
        if requirement := _unmet_range(item, info):
            return requirement
    return None


def _unmet_range(value: Any, info: FieldInfo) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    limits = (
        (info.least, operator.ge, "at least"),
        (info.most, operator.le, "at most"),
        (info.above, operator.gt, "above"),
        (info.below, operator.lt, "below"),
    )
    for limit, compare, phrase in limits:
        if limit is not None and not compare(value, limit):
            return f"{phrase} {limit:,}"
    if isinstance(value, int | float):
        largest = MAX_INT if isinstance(value, int) else MAX_FLOAT
        if abs(value) > largest:
            return f"at most {largest:,} in size"
    return None


def _check_crop_sizes(rows: list[Any]) -> None:
    if not all(_is_valid_size_row(row) for row in rows):
        raise UserError(
            f"each row of crops.sizes must be three whole sides up to {MAX_CROP_SIZE:,} and a share, all above 0"
        )
    if len(rows) > MAX_SIZE_ROWS:
        raise UserError(f"crops.sizes must have at most {MAX_SIZE_ROWS} rows")


def _is_valid_size_row(row: Any) -> bool:
    if not isinstance(row, list) or len(row) != 4:
        return False
    *sides, share = row
    has_valid_sides = all(type(side) is int and 0 < side <= MAX_CROP_SIZE for side in sides)
    return has_valid_sides and type(share) in (int, float) and 0 < share <= MAX_FLOAT
