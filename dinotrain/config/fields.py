"""Dataclass fields that carry their help text, limits and flags, and functions that walk a tree of such fields.

A section is a dataclass of settings, and may hold further sections. A key is a dotted name such as `batch.size`.
"""

import copy
import dataclasses
import functools
import json
import keyword
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, TypeVar

from dinotrain.errors import UserError
from dinotrain.utils.url_secrets import take_secret

T = TypeVar("T")

# These limit the magnitude of every number, also where its field gives no limit.
MAX_INT = 2**63 - 1
MAX_FLOAT = 1e30

MAX_LIST_ENTRIES = 10_000
MAX_STEPS = 10**10
MAX_EPOCHS = 10**9
MAX_CROP_SIZE = 16_384
MAX_BATCH = 2**20
MAX_WORKERS = 1024


class Flag(IntFlag):
    """How resumes, forks, later stages and students treat a setting. A section passes its flags on to its parts."""

    NONE = 0
    INTERNAL = auto()  # set by dinotrain or a recipe, and never listed
    ONE_START = auto()  # neither a resume nor a fork takes the stored value
    NOT_FORKED = auto()  # a fork does not take its parent's value
    UNRECORDED = auto()  # a change is left out of the run's history
    FIXED = auto()  # defines the networks or their state, so no resume or fork may change it
    TRAINING_ONLY = auto()  # affects only initialisation, or the student's drop path and RoPE augmentation
    ADAPTABLE = auto()  # may differ between a backbone and the weights that it starts from
    OF_MODEL_GROUP = auto()  # set by `model=NAME`
    CARRIED = auto()  # `init.carry=everything` takes it from the earlier stage
    FROM_TEACHER = auto()  # a student takes it from `distill.teacher`
    PER_STUDENT = auto()  # may differ between students, since it changes neither the views nor the teacher's pass
    JOB_WIDE = auto()  # a resumed student takes it from the job, whatever the student has stored


@dataclass(frozen=True)
class Subject:
    """The setting whose `Condition` is being checked."""

    key: str
    settings: Any  # all settings of the command
    section: Any  # the dataclass whose field carries the condition
    section_key: str


@dataclass(frozen=True)
class Condition:
    """Says when a setting has an effect. `conditions.py` defines all of them, and `applicability.py` checks them."""

    why_not: Callable[[Subject], str | None]  # the end of "KEY has no effect ...", or None if the setting applies
    refuses: bool = False  # True refuses any value but the default; False only gives an override a notice


@dataclass(frozen=True)
class FieldInfo:
    """All that is known of a setting besides its type and default."""

    help: str
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    length: int | None = None  # of a list
    required: bool = False
    is_path: bool = False  # taken literally from the command line, and not parsed by Hydra
    takes_url: bool = False
    is_text: bool = False  # a list of strings, and not of numbers
    shapes_result: bool = True  # False: a resume may change it without `run.accept_changes`
    flags: Flag = Flag.NONE
    without: Flag = Flag.NONE  # flags of the enclosing section that do not hold for this setting
    applies_when: tuple[Condition, ...] = ()  # all must hold; those of a section also cover its parts
    common: bool = False  # listed by `--settings` without `--all`
    common_parts: tuple[str, ...] = ()  # the same for parts of a section whose class is used in several places


def setting(
    default: T, help: str, in_repr: bool = True, *, applies_when: Condition | tuple[Condition, ...] = (), **info: Any
) -> T:
    """A dataclass field with a help text, and with any of `choices`, `least`, `most`, `above`, `below` and `length`.

    `FieldInfo` lists the other keywords. `eval` and `curate` find their saved work by the `repr` of their settings,
    so a setting that is added to them later needs `in_repr=False`.
    """
    if isinstance(applies_when, Condition):
        applies_when = (applies_when,)
    metadata = {"info": FieldInfo(help, applies_when=applies_when, **info)}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), repr=in_repr, metadata=metadata)


def parts_of_section(section: Any) -> Iterator[tuple[str, Any, FieldInfo]]:
    """The name, value and info of each direct part of a section."""
    for field in dataclasses.fields(section):
        name = field.name.rstrip("_")  # the field `from_` is the setting `from`
        yield name, getattr(section, field.name), field.metadata["info"]


def walk(
    section: Any, prefix: str = "", shapes_result: bool = True, flags: Flag = Flag.NONE
) -> Iterator[tuple[str, Any, FieldInfo]]:
    """The key, value and info of every setting and section below `section`."""
    for name, value, info in parts_of_section(section):
        key = prefix + name
        if flags or not shapes_result:
            info = _inherit_from_section(info, shapes_result, flags)
        yield key, value, info
        if dataclasses.is_dataclass(value):
            yield from walk(value, key + ".", info.shapes_result, info.flags)


@functools.cache
def _inherit_from_section(info: FieldInfo, shapes_result: bool, section_flags: Flag) -> FieldInfo:
    flags = info.flags | (section_flags & ~info.without)
    return dataclasses.replace(info, shapes_result=shapes_result and info.shapes_result, flags=flags)


def leaves(section: Any) -> Iterator[tuple[str, Any, FieldInfo]]:
    """Like `walk`, without the sections themselves."""
    for key, value, info in walk(section):
        if not dataclasses.is_dataclass(value):
            yield key, value, info


def values_by_key(section: Any, prefix: str = "") -> dict[str, Any]:
    return {prefix + key: value for key, value, _ in leaves(section)}


@functools.cache
def flagged(kind: type, flags: Flag) -> frozenset[str]:
    """The keys of the settings that have any of `flags`."""
    return frozenset(key for key, _, info in leaves(kind()) if info.flags & flags)


def differing(section: Any, base: Any) -> dict[str, Any]:
    """The settings of `section` that have another value in `base`."""
    base_values = values_by_key(base)
    return {key: value for key, value, _ in leaves(section) if value != base_values[key]}


def is_within(key: str, section_key: str) -> bool:
    """Whether `key` is `section_key` itself or one of its parts."""
    return key == section_key or key.startswith(section_key + ".")


def format_value(value: Any) -> str:
    """Formats a value as it is written on the command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"))


def flattened(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted key and the value of each entry of nested dicts."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def assign(section: Any, key: str, value: Any) -> None:
    """Sets the setting with this dotted key."""
    *parents, name = key.split(".")
    for parent in parents:
        section = getattr(section, parent)
    if keyword.iskeyword(name):  # the setting `run.from` is the field `from_`
        name += "_"
    setattr(section, name, value)


def from_dict(kind: type[T], values: dict[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`. Settings that `values` lacks keep their defaults."""
    section = kind()
    _fill_section(section, values)
    return section


def _fill_section(section: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name not in vars(section):
            raise UserError(f"the stored setting {name!r} is unknown; a newer dinotrain wrote it, so upgrade")
        current = getattr(section, name)
        if dataclasses.is_dataclass(current):
            _fill_section(current, value)
        elif isinstance(value, str) and value.startswith(("http://", "https://")):
            setattr(section, name, take_secret(value, was_stored=True))  # older releases stored passwords
        else:
            setattr(section, name, value)
