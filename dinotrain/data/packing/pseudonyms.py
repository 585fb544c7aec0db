"""Replaces patients' ids with pseudonyms in a pack's keys, classes and groups."""

import hmac
import os
import re
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from dinotrain.data.metadata.columns import UNLABELLED, Column
from dinotrain.data.metadata.patients import names_patients, patient_columns
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.keys import file_of
from dinotrain.data.sources.mixture import parts_of
from dinotrain.utils.cache import cache_root

_SECRET_FILE = "pseudonym.key"
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_BIDS_SUBJECT = re.compile(r"\b(sub-[0-9A-Za-z]+).*\.nii(?:\.gz)?$")
_NOT_PEOPLE = ("lesion", "specimen", "slide", "video", "volume", "series")
_MIN_DISTINCTIVE_LENGTH = 4  # a shorter id may occur in a name by chance


def _load_secret() -> bytes:
    """The secret stays in the cache, so that a patient has the same pseudonym in all of a user's packs.

    Nobody without it can tell whose pseudonym that is. If the cache cannot be written, each pack gets a new secret.
    """
    path = cache_root() / _SECRET_FILE
    new_secret = secrets.token_bytes(32)
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:  # only its owner can read such a file
            file.write(new_secret)
            file.flush()
            os.fsync(file.fileno())
            path.hardlink_to(file.name)  # fails if there is a secret already
    try:
        return path.read_bytes()
    except OSError:
        return new_secret


@dataclass(frozen=True)
class Pseudonyms:
    names: Set[str] = frozenset()  # the names of the files and folders that are replaced
    classes: Set[str] = frozenset()  # the classes that are replaced
    secret: bytes = field(default_factory=_load_secret, repr=False)

    @classmethod
    def for_source(cls, source: Source) -> "Pseudonyms":
        """Replaces the names and classes that hold an id which the source knows to be a patient's."""
        names: set[str] = set()
        classes: set[str] = set()
        for part in parts_of(source):
            for patients in _patient_columns_of(part.source):
                names |= _names_with_ids(part.source.column("file"), patients)
                classes |= _classes_with_ids(part.source.column("label"), patients)
        return cls(names, classes)

    def of(self, name: str) -> str:
        return hmac.digest(self.secret, os.fsencode(name), "sha256").hex()[:20]

    def in_path(self, path: str) -> str:
        """Replaces parts of a path. A slice number or tile position after the file's name is kept."""
        if not self.names:
            return path
        file = file_of(path)
        parts = [self.of(name) if name in self.names else name for name in file.split("/")]
        return "/".join(parts) + path.removeprefix(file)

    def of_class(self, name: str) -> str:
        return self.of(name) if name in self.classes else name

    def mark(self) -> str | None:
        """Identifies the secret: packs with the same mark give a patient the same name. None if nothing is replaced."""
        return self.of("") if self.names or self.classes else None


def _patient_columns_of(source: Source) -> Iterator[Column]:
    """The source's columns of people's ids, and the subjects in the paths of a BIDS dataset."""
    for name in patient_columns(source.column_names()):
        column = source.column(name)
        if names_patients(name, column) and not any(word in name.lower() for word in _NOT_PEOPLE):
            yield column
    if ".nii" in source.key(0):
        files = source.column("file")
        matches = map(_BIDS_SUBJECT.search, files.values)
        subjects = Column.of(match[1] if match else "" for match in matches)
        yield Column(subjects.values, subjects.codes[files.codes])


def _names_with_ids(files: Column, patients: Column) -> set[str]:
    """The parts of the paths that hold their image's patient. Short ids count only if every path holds its id."""
    with_long_ids: set[str] = set()
    with_short_ids: set[str] = set()
    is_in_every_path = True
    for path, patient in _distinct_pairs(files, patients):
        if not patient or patient == path:  # a file without an id is a group by itself
            continue
        names = [name for name in path.split("/") if _holds_id(name, patient)]
        if not names:
            is_in_every_path = False
        if len(patient) >= _MIN_DISTINCTIVE_LENGTH:
            with_long_ids.update(names)
        else:
            with_short_ids.update(names)
    return with_long_ids | with_short_ids if is_in_every_path else with_long_ids


def _classes_with_ids(labels: Column, patients: Column) -> set[str]:
    """The classes that have only one patient, and are named after that patient."""
    patients_by_class = defaultdict(list)
    for label, patient in _distinct_pairs(labels, patients):
        patients_by_class[label].append(patient)
    return {label for label, ids in patients_by_class.items() if len(ids) == 1 and _holds_id(label, ids[0])}


def _distinct_pairs(first: Column, second: Column) -> Iterator[tuple[str, str]]:
    """The pairs of values that some image has. The second value may be missing, and is then empty."""
    second_values = ["", *second.values]
    has_first = first.codes != UNLABELLED
    pair_codes = first.codes[has_first].astype(np.int64) * len(second_values) + second.codes[has_first] + 1
    for pair_code in np.unique(pair_codes).tolist():
        first_code, second_code = divmod(pair_code, len(second_values))
        yield first.values[first_code], second_values[second_code]


def _holds_id(name: str, patient: str) -> bool:
    """Compares whole words and numbers, so that P-12 is in `p12_left.png` and not in `p123.png`."""
    wanted = _tokens(patient.rpartition("/")[2])  # an id that comes from file names starts with their folder
    return bool(wanted) and f" {wanted} " in f" {_tokens(name)} "


def _tokens(text: str) -> str:
    return " ".join(_TOKEN.findall(text.lower()))
