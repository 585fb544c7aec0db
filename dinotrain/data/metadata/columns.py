"""A column of metadata, such as the label or the patient, with one value for each image."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dinotrain.config.hints import suggestion
from dinotrain.errors import UserError

UNLABELLED = -1
LABEL_COLUMNS = ("label", "labels", "class", "target")


class Column(NamedTuple):
    """A categorical column: image i has the value `values[codes[i]]`."""

    values: list[str]  # the distinct values
    codes: np.ndarray  # UNLABELLED where an image has no value

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Column":
        """From each image's value. An empty string is a missing value."""
        first_seen = defaultdict[str, int](itertools.count().__next__)  # gives each new value the next number
        codes = np.fromiter(map(first_seen.__getitem__, cells), np.int32)
        values, sorted_codes = number_classes(list(first_seen))
        return cls(values, sorted_codes[codes])

    @classmethod
    def none(cls, images: int) -> "Column":
        """A column in which every value is missing."""
        return cls([], np.broadcast_to(np.int32(UNLABELLED), images))


class UnusableColumn(str):
    """A key of `Source.metadata` whose column could not be read. A loss that asks for it gets `problem` as an error."""

    problem: str

    @classmethod
    def because(cls, name: str, error: UserError) -> "UnusableColumn":
        column = cls(name)
        column.problem = str(error)
        return column


def no_column(name: str, where: str, known: Sequence[str], kind: str = "") -> UserError:
    return UserError(f"{where} has no column{kind} {name!r}{suggestion(name, known)} (there are: {', '.join(known)})")


def number_classes(names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The sorted classes, and each name's position among them. An empty name is UNLABELLED."""
    distinct = dict.fromkeys(names)  # unlike a set, this keeps the names' order, which usually sorts fast
    classes = sorted(filter(None, distinct))
    return classes, match_classes(names, classes, UNLABELLED)


def match_classes(names: Sequence[str], classes: Sequence[str], absent: int) -> np.ndarray:
    """Each name's position in `classes`, or `absent`."""
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(name, absent) for name in names], dtype=np.int32)


def with_values(column: Column, values: list[str]) -> Column:
    """Renames `column.values[i]` to `values[i]`. Values that become equal merge, and empty ones become missing."""
    if values == column.values:
        return column
    distinct, new_codes = number_classes(values)
    return Column(distinct, np.append(new_codes, np.int32(UNLABELLED))[column.codes])
