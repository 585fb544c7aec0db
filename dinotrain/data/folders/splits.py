"""Recognises data that is already divided into splits, such as `train/` and `val/`."""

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
    """The classes that are really splits: their names differ only in a word for a split.

    `seg_train` and `seg_test` are splits, while `bullet_train` and `test_tube` are not.
    """
    by_rest = defaultdict[str, dict[str, str]](dict)  # by the rest of the name, then by the split
    for name in classes:
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # as for TrainImages
        match = _SPLIT.search(snake_case) or _NNUNET_SPLIT.search(name.lower())
        if match:
            rest = match.string[: match.start()] + match.string[match.end() :]
            by_rest[re.sub(r"[\W\d_]", "", rest)].setdefault(match[1], name)
    names: list[str] = []
    for splits in by_rest.values():
        if len(splits) > 1:
            names += splits.values()
    return sorted(names)


def splits_among_files(names: Iterable[str]) -> list[str]:
    """The splits that the names of shards, tables or arrays mention, if there are several."""
    matches = (_SPLIT.search(name.lower()) for name in names)
    splits = {match[1] for match in matches if match}
    return sorted(splits) if len(splits) > 1 else []


def splits_as_classes(source: Source) -> list[str]:
    return [] if source.has_chosen_label else splits_among_classes(source.classes)


def refuse_splits_as_classes(source: Source, given: str, train: str = "train", val: str = "val") -> None:
    """`train` and `val` are the settings that take one split each."""
    if splits := splits_as_classes(source):
        raise UserError(
            f"{given} holds the splits {' and '.join(splits)}, which are no classes; give one as {train}= and another "
            f"as {val}=, or name the column of the classes with data.label="
        )
