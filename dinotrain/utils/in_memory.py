"""Holds Python objects under names for the length of a call, so that settings, which are text, can refer to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_held: list[dict[str, Any]] = []  # one entry for each open `holding`, the oldest first


@contextmanager
def holding(name: str, value: Any) -> Iterator[str]:
    """Yields `name`. Meanwhile `value` hides any other that is held under that name."""
    entry = {name: value}
    _held.append(entry)
    try:
        yield name
    finally:
        _held[:] = [other for other in _held if other is not entry]


def held(name: str) -> Any:
    """None if nothing is held under that name."""
    for entry in reversed(_held):
        if name in entry:
            return entry[name]
    return None


def held_names() -> set[str]:
    return set().union(*_held)
