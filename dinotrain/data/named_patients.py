"""Finds the names of files, folders and classes that hold a patient's id, where the source knows it as one."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dinotrain.data.sources.base import UNLABELLED, Column, Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.patients import names_patients, patient_columns

_WORD = re.compile(r"\d+|[^\W\d_]+")
_BIDS_SUBJECT = re.compile(r"\b(sub-[0-9A-Za-z]+).*\.nii(?:\.gz)?$")
_NO_PEOPLE = ("lesion", "specimen", "slide", "video", "volume", "series")
_LEAST_UNMISTAKABLE = 4  # a shorter id may stand in a name by chance


def names_with_ids(source: Source) -> tuple[set[str], set[str]]:
    """The parts of the keys' paths that hold one, and the classes."""
    names: set[str] = set()
    classes: set[str] = set()
    for part in parts_of(source):
        for patients in _patients(part.source):
            names |= _in_paths(part.source.column("file"), patients)
            classes |= _in_classes(part.source.column("label"), patients)
    return names, classes


def _patients(source: Source) -> Iterator[Column]:
    for name in patient_columns(source.column_names()):
        column = source.column(name)
        if names_patients(name, column) and not any(word in name.lower() for word in _NO_PEOPLE):
            yield column
    if ".nii" in source.key(0):
        files = source.column("file")
        matches = map(_BIDS_SUBJECT.search, files.values)
        subjects = Column.of(match[1] if match else "" for match in matches)
        yield Column(subjects.values, subjects.codes[files.codes])


def _in_paths(files: Column, patients: Column) -> set[str]:
    certain: set[str] = set()
    doubtful: set[str] = set()
    is_in_every_path = True
    for path, patient in _pairs(files, patients):
        if not patient or patient == path:  # a file without an id is a group by itself
            continue
        found = [name for name in path.split("/") if _holds(name, patient)]
        is_in_every_path = is_in_every_path and bool(found)
        if len(patient) >= _LEAST_UNMISTAKABLE:
            certain.update(found)
        else:
            doubtful.update(found)
    return certain | doubtful if is_in_every_path else certain


def _in_classes(labels: Column, patients: Column) -> set[str]:
    """A class of several patients is named after none of them."""
    members = defaultdict(list)
    for label, patient in _pairs(labels, patients):
        members[label].append(patient)
    return {label for label, own in members.items() if len(own) == 1 and _holds(label, own[0])}


def _pairs(first: Column, second: Column) -> Iterator[tuple[str, str]]:
    """The values that occur together. The second may be empty."""
    seconds = ["", *second.values]
    has_first = first.codes != UNLABELLED
    pairs = first.codes[has_first].astype(np.int64) * len(seconds) + second.codes[has_first] + 1
    for pair in np.unique(pairs).tolist():
        one, other = divmod(pair, len(seconds))
        yield first.values[one], seconds[other]


def _holds(name: str, patient: str) -> bool:
    """As whole words and numbers, so that P-12 is in `p12_left.png` and not in `p123.png`."""
    wanted = _words(patient.rpartition("/")[2])  # a case that is known by its files' names starts with their folder
    return bool(wanted) and f" {wanted} " in f" {_words(name)} "


def _words(text: str) -> str:
    return " ".join(_WORD.findall(text.lower()))
