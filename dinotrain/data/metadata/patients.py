"""Recognises the columns that say which images show the same person, and merges them into groups."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from dinotrain.data.metadata.columns import UNLABELLED, Column, with_values
from dinotrain.data.metadata.csv_files import plain_name

_PEOPLE = "patient|subject|participant|case|donor|volunteer|proband|subj"
# Without a word like "id" after them, these may be findings or measurements.
_ONLY_WITH_ID = "person|individual|animal|mouse|pat|pt|sub|lesion|specimen|slide|volume|video"
_ID = "id|uid|uuid|identifier|no|nr|num|number|name|code|key|barcode|submitterid|studyid|hash|pseudonym|idx|index"
_ANONYMISED = "anon|anonymi[sz]ed|deid|hashed|pseudo|bcr|unique|orig|original"
_PATIENT_COLUMN = re.compile(
    rf"(?:{_ANONYMISED})?(?:(?:{_PEOPLE})s?|(?:{_PEOPLE}|{_ONLY_WITH_ID})(?:{_ID})s?)(?:{_ANONYMISED})?"
    r"|.*(?:patient|subject|participant|donor)id"
    rf"|id(?:{_PEOPLE})|pid|mrn|usubjid|(?:study|series)(?:instance)?uid"
)
_CASE_OR_CONTROL = {"0", "1", "true", "false", "yes", "no", "case", "control", "upper", "lower"}


def patient_columns(names: Iterable[str]) -> list[str]:
    """The `names` that suggest a patient's id. An array's name may include its group, as in `meta/patient`."""
    return [name for name in dict.fromkeys(names) if _PATIENT_COLUMN.fullmatch(plain_name(name.rpartition("/")[2]))]


def names_patients(name: str, column: Column) -> bool:
    """Whether such a column really holds ids. It may be empty, and a column `case` may tell cases from controls."""
    if plain_name(name) == "case" and {value.lower() for value in column.values} <= _CASE_OR_CONTROL:
        return False
    return bool((column.codes != UNLABELLED).any())


def merge_groups(columns: Sequence[Column]) -> Column:
    """Puts images into one group if they share a value of any column, directly or through other images.

    A group is named after its value in the earliest column. Values of later columns get brackets, to keep them apart.
    """
    if len(columns) == 1:
        return columns[0]
    # The values of all columns are numbered in one sequence. The number after the last stands for a missing value.
    names: list[str] = []
    missing = sum(len(column.values) for column in columns)
    numbers_by_column = []
    for depth, column in enumerate(columns):
        numbers_by_column.append(np.where(column.codes == UNLABELLED, missing, len(names) + column.codes))
        names += ["(" * depth + value + ")" * depth for value in column.values]

    groups = _lowest_connected_numbers(numbers_by_column, missing)
    codes = np.where(groups == missing, UNLABELLED, groups).astype(np.int32)
    is_used = np.isin(np.arange(missing), groups)
    used_names = [name if used else "" for name, used in zip(names, is_used, strict=True)]
    return with_values(Column(names, codes), used_names)


def _lowest_connected_numbers(numbers_by_column: list[np.ndarray], missing: int) -> np.ndarray:
    """For each image, the lowest number that a chain of shared values leads to."""
    lowest = np.arange(missing + 1)  # for each value
    while True:
        groups = np.min([lowest[numbers] for numbers in numbers_by_column], axis=0)
        before = lowest.copy()
        for numbers in numbers_by_column:
            np.minimum.at(lowest, numbers, groups)
        lowest[missing] = missing  # a missing value connects nothing
        lowest = lowest[lowest]
        if (lowest == before).all():
            return groups


def metadata_id(value: object) -> str:
    """An id from a dataset's metadata as text. It may be a number, a string or an array."""
    return " ".join(map(str, np.ravel(np.asarray(value)).tolist()))
