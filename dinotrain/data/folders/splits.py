"""Data that is already divided into a training set and a set to score."""

import re
from collections import defaultdict
from collections.abc import Iterable

from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError

_SPLIT = re.compile(
    r"(?<![a-z])(trainval|train|val|valid|validation|test|eval|dev|holdout)(?:ing)?(?:set|data)?(?![a-z])"
)
_NNUNET_SPLIT = re.compile(r"(?<=images)(tr|ts)$")


def is_split(folder: str) -> bool:
    return _SPLIT.fullmatch(folder.lower()) is not None


def splits_among_classes(classes: Iterable[str]) -> list[str]:
    """`seg_train` and `seg_test` are splits, while `bullet_train` and `test_tube` are not."""
    by_rest = defaultdict[str, dict[str, str]](dict)
    for name in classes:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # as in TrainImages
        found = _SPLIT.search(words) or _NNUNET_SPLIT.search(name.lower())
        if found:
            rest = re.sub(r"[\W\d_]", "", found.string[: found.start()] + found.string[found.end() :])
            by_rest[rest].setdefault(found[1], name)
    return sorted(name for splits in by_rest.values() if len(splits) > 1 for name in splits.values())


def splits_among_files(names: Iterable[str]) -> list[str]:
    """The words by which files that each hold many images name their splits."""
    words = {found[1] for name in names if (found := _SPLIT.search(name.lower()))}
    return sorted(words) if len(words) > 1 else []


def splits_as_classes(source: Source) -> list[str]:
    return [] if source.has_chosen_label else splits_among_classes(source.classes)


def refuse_splits_as_classes(source: Source, given: str, train: str = "train", val: str = "val") -> None:
    """`train` and `val` are the settings that take one split each."""
    if splits := splits_as_classes(source):
        raise UserError(
            f"{given} holds the splits {' and '.join(splits)}, which are no classes; give one as {train}= and another "
            f"as {val}=, or name the column of the classes with data.label="
        )
