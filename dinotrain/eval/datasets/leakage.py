"""Finds training images that are also in the validation set, or that share a group with a validation image."""

from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.identity.copies import equal_codes
from dinotrain.data.metadata.columns import UNLABELLED
from dinotrain.errors import UserError
from dinotrain.eval.datasets.groups import find_groupings, group_names
from dinotrain.eval.datasets.labelled import LabelledImages


class Overlap(NamedTuple):
    """What a training set and a validation set have in common."""

    is_shared: np.ndarray  # bool, for each training image
    example: str
    is_of_groups: bool  # The sets share only groups, and no image.

    def describe(self, train: str, val: str) -> str:
        return f"{train} and {val} share {self.example} ({self.is_shared.sum():,} of the images to learn from overlap)"

    def refusal(self, prefix: str, train: str = "train") -> UserError:
        """Returns the error. `prefix` goes before the settings' names, and is `eval.` during a training run."""
        remedies = f"use {prefix}holdout=0.2 in place of {prefix}val"
        if not self.is_shared.all():
            remedies += f", or {prefix}overlap=drop to learn without those"
        if self.is_of_groups:
            remedies += "; data.group=image turns groups off"
        return UserError(f"{self.describe(train, prefix + 'val')}; {remedies}")


def find_overlap(
    train: LabelledImages, val: LabelledImages, settings: SourceConfig, pool: str | None = None
) -> Overlap | None:
    """Compares the sets by path, link and content, by group, and by the values of the column `pool`."""
    is_shared = np.zeros(len(train), bool)
    examples = []
    has_copies = False

    groupings = find_groupings([(train.source, train.indices), (val.source, val.indices)], settings)
    for kind, codes in groupings.items():
        leaks = _leaking_images(codes, len(train))
        if leaks.any():
            is_shared |= leaks
            has_copies |= kind == "image"
            in_train = int(leaks.argmax())
            in_val = int((codes[len(train) :] == codes[in_train]).argmax())
            examples.append(f"{kind}s, as with {train.locate(in_train)} and {val.locate(in_val)}")

    groups = group_names(train.source, train.indices) + group_names(val.source, val.indices)
    columns = [(train.source.group_column or "group", groups)]
    if pool and pool not in ("file", "image", "label") and settings.group != "image":
        columns.append((pool, _column_values(train, pool) + _column_values(val, pool)))
    for column, values in columns:
        leaks = _leaking_images(equal_codes(values), len(train))
        if leaks.any():
            is_shared |= leaks
            examples.append(f"the {column} {values[int(leaks.argmax())]!r}")

    if not examples:
        return None
    return Overlap(is_shared, examples[0], is_of_groups=not has_copies)


def _leaking_images(codes: np.ndarray, train_count: int) -> np.ndarray:
    """Marks each training image that has the code of a validation image. `codes` lists the training images first."""
    train_codes, val_codes = np.split(codes, [train_count])
    return np.isin(train_codes, val_codes) & (train_codes != UNLABELLED)


def _column_values(images: LabelledImages, name: str) -> list[str | None]:
    column = images.source.column(name)
    codes = column.codes[images.indices].tolist()
    return [None if code == UNLABELLED else column.values[code] for code in codes]
