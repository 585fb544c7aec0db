"""Dataclass fields that carry their own help text and limits."""

import copy
import dataclasses
import functools
import json
import keyword
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, TypeVar

from dinotrain.errors import UserError
from dinotrain.utils.url_secrets import take_secret

T = TypeVar("T")
MOST_WHOLE, MOST_REAL = 2**63 - 1, 1e30  # in size, for a number whose rule has no limit of its own
MOST_ENTRIES = 10_000  # of a list
MOST_STEPS, MOST_EPOCHS, MOST_SIDE, MOST_BATCH, MOST_WORKERS = 10**10, 10**9, 16_384, 2**20, 1024


class Flag(IntFlag):
    """How a setting is treated beyond one start of one run. A section's flags hold for its parts."""

    NONE = 0
    INTERNAL = auto()  # dinotrain or a recipe sets it, so it is not listed
    ONE_START = auto()  # neither a resume nor a fork takes the stored value
    NOT_FORKED = auto()  # a fork does not take its parent's value
    UNRECORDED = auto()  # a change of it is left out of the run's history
    FIXED = auto()  # it defines the networks or their state, so no resume or fork may change it
    TRAINING_ONLY = auto()  # it acts only at initialisation, or as the student's noise
    ADAPTABLE = auto()  # a backbone may differ in it from the weights that it starts as
    OF_MODEL_GROUP = auto()  # `model=NAME` sets it
    CARRIED = auto()  # init.carry=everything takes it from the earlier stage
    FROM_TEACHER = auto()  # a student takes it from `distill.teacher`
    PER_STUDENT = auto()  # students may differ in it, since it changes neither the views nor the teacher's pass
    JOB_WIDE = auto()  # a resumed student takes it from the job, whatever it has stored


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
    flags: Flag = Flag.NONE
    without: Flag = Flag.NONE  # those of its section's flags that do not hold for it


def setting(default: T, help: str, in_repr: bool = True, **rule: Any) -> T:
    """A dataclass field with a help text, and with any of `choices`, `least`, `most`, `above`, `below` and `length`.

    `eval` and `curate` find their saved work by the `repr` of their settings.
    """
    metadata = {"rule": Rule(help, **rule)}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), repr=in_repr, metadata=metadata)


def walk(
    section: Any, prefix: str = "", shapes_result: bool = True, flags: Flag = Flag.NONE
) -> Iterator[tuple[str, Any, Rule]]:
    """Every setting and section below `section`, as (dotted key, value, rule)."""
    for field in dataclasses.fields(section):
        key, value, rule = prefix + field.name.rstrip("_"), getattr(section, field.name), field.metadata["rule"]
        if flags or not shapes_result:
            rule = _within(rule, shapes_result, flags)
        yield key, value, rule
        if dataclasses.is_dataclass(value):
            yield from walk(value, key + ".", rule.shapes_result, rule.flags)


@functools.cache
def _within(rule: Rule, shapes_result: bool, flags: Flag) -> Rule:
    flags = rule.flags | (flags & ~rule.without)
    return dataclasses.replace(rule, shapes_result=shapes_result and rule.shapes_result, flags=flags)


@functools.cache
def flagged(kind: type, flags: Flag) -> frozenset[str]:
    """The keys of the settings that have any of `flags`."""
    return frozenset(key for key, _, rule in leaves(kind()) if rule.flags & flags)


def leaves(section: Any) -> Iterator[tuple[str, Any, Rule]]:
    return (entry for entry in walk(section) if not dataclasses.is_dataclass(entry[1]))


def differing(section: Any, base: Any) -> dict[str, Any]:
    """The settings of `section` that have another value in `base`."""
    before = {key: value for key, value, _ in leaves(base)}
    return {key: value for key, value, _ in leaves(section) if value != before[key]}


def as_typed(value: Any) -> str:
    """A value as one would type it on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def flattened(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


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
            elif isinstance(value, str) and value.startswith(("http://", "https://")):
                setattr(target, name, take_secret(value, was_stored=True))  # older releases stored passwords
            else:
                setattr(target, name, value)

    fill(section, values)
    return section
