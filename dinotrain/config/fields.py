"""Dataclass fields that carry their own help text and limits."""

import copy
import dataclasses
import json
import keyword
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from dinotrain.errors import UserError

T = TypeVar("T")
MOST_WHOLE, MOST_REAL = 2**63 - 1, 1e30  # in size, for a number whose rule has no limit of its own
MOST_ENTRIES = 10_000  # of a list
MOST_STEPS, MOST_EPOCHS, MOST_SIDE, MOST_BATCH, MOST_WORKERS = 10**10, 10**9, 16_384, 2**20, 1024


@dataclass(frozen=True)
class Rule:
    help: str
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    length: int | None = None
    required: bool = False
    is_path: bool = False  # taken from the command line letter for letter
    takes_url: bool = False  # images, a run or its weights
    is_text: bool = False  # a list of words, not of numbers
    shapes_result: bool = True  # False: may change between the starts of one run


def setting(default: T, help: str, **rule: Any) -> T:
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata={"rule": Rule(help, **rule)})


def walk(section: Any, prefix: str = "", shapes_result: bool = True) -> Iterator[tuple[str, Any, Rule]]:
    """Every setting and section below `section`, as (dotted key, value, rule)."""
    for field in dataclasses.fields(section):
        key, value, rule = prefix + field.name.rstrip("_"), getattr(section, field.name), field.metadata["rule"]
        if not shapes_result:
            rule = dataclasses.replace(rule, shapes_result=False)
        yield key, value, rule
        if dataclasses.is_dataclass(value):
            yield from walk(value, key + ".", rule.shapes_result)


def leaves(section: Any) -> Iterator[tuple[str, Any, Rule]]:
    return (entry for entry in walk(section) if not dataclasses.is_dataclass(entry[1]))


def as_typed(value: Any) -> str:
    """A value as one would type it on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def assign(section: Any, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        section = getattr(section, parent)
    setattr(section, name + "_" * keyword.iskeyword(name), value)  # as run.from, which no field can be called


def from_dict(kind: type[T], values: dict[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`. Settings that `values` lacks keep their defaults."""
    section = kind()

    def fill(target: Any, source: dict[str, Any]) -> None:
        for name, value in source.items():
            if name not in vars(target):
                raise UserError(f"the stored setting {name!r} is unknown; a newer dinotrain wrote it, so upgrade")
            if dataclasses.is_dataclass(current := getattr(target, name)):
                fill(current, value)
            else:
                setattr(target, name, value)

    fill(section, values)
    return section
