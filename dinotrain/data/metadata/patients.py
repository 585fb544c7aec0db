"""The columns that say which images show the same person, and the groups that follow from them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from dinotrain.data.sources.base import UNLABELLED, Column
from dinotrain.data.metadata.cells import with_values
from dinotrain.data.metadata.csv_files import plain_name

_PEOPLE = "patient|subject|participant|case|donor|volunteer|proband|subj"
# Alone, these may be findings or measurements.
_ONLY_WITH_ID = "person|individual|animal|mouse|pat|pt|sub|lesion|specimen|slide|volume|video"
_ID = "id|uid|uuid|identifier|no|nr|num|number|name|code|key|barcode|submitterid|studyid|hash|pseudonym|idx|index"
_DISGUISED = "anon|anonymi[sz]ed|deid|hashed|pseudo|bcr|unique|orig|original"
_PATIENT_COLUMN = re.compile(
    rf"(?:{_DISGUISED})?(?:(?:{_PEOPLE})s?|(?:{_PEOPLE}|{_ONLY_WITH_ID})(?:{_ID})s?)(?:{_DISGUISED})?"
    r"|.*(?:patient|subject|participant|donor)id"
    rf"|id(?:{_PEOPLE})|pid|mrn|usubjid|(?:study|series)(?:instance)?uid"
)
_CASE_OR_CONTROL = {"0", "1", "true", "false", "yes", "no", "case", "control", "upper", "lower"}


def patient_columns(names: Iterable[str]) -> list[str]:
    """An array's name may start with its group, like `meta/patient`."""
    return [name for name in dict.fromkeys(names) if _PATIENT_COLUMN.fullmatch(plain_name(name.rpartition("/")[2]))]


def names_patients(name: str, column: Column) -> bool:
    """A column `case` may only tell cases from controls."""
    if plain_name(name) == "case" and {value.lower() for value in column.values} <= _CASE_OR_CONTROL:
        return False
    return bool((column.codes != UNLABELLED).any())


def joined_groups(columns: Sequence[Column]) -> Column:
    """Images belong together if they share a value of any column. A group is named by its first column with one."""
    if len(columns) == 1:
        return columns[0]
    starts = np.cumsum([0, *(len(column.values) for column in columns)])
    nothing = int(starts[-1])
    # All values are numbered through. Each image takes the least number that a chain of shared values leads to.
    links = [
        np.where(column.codes == UNLABELLED, nothing, start + column.codes)
        for column, start in zip(columns, starts[:-1], strict=True)
    ]
    least = np.arange(nothing + 1)
    while True:
        groups = np.min([least[link] for link in links], axis=0)
        before = least.copy()
        for link in links:
            np.minimum.at(least, link, groups)
        least[nothing] = nothing
        least = least[least]
        if (least == before).all():
            break
    names = list(columns[0].values)
    for depth, column in enumerate(columns[1:], 1):
        names += ["(" * depth + value + ")" * depth for value in column.values]
    is_used = np.isin(np.arange(nothing), groups)
    codes = np.where(groups == nothing, UNLABELLED, groups).astype(np.int32)
    return with_values(Column(names, codes), [name if used else "" for name, used in zip(names, is_used, strict=True)])


def metadata_id(value: object) -> str:
    return " ".join(map(str, np.ravel(np.asarray(value)).tolist()))
