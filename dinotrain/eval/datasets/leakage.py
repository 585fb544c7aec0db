"""Whether the images to score are among those to learn from."""

from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sources.base import UNLABELLED
from dinotrain.data.sources.copies import equal_codes
from dinotrain.errors import UserError
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.groups import find_ties, named_groups


class Overlap(NamedTuple):
    is_shared: np.ndarray  # for each image of train
    example: str
    is_of_groups: bool  # and not of the images themselves

    def describe(self, train: str, val: str) -> str:
        return f"{train} and {val} share {self.example} ({self.is_shared.sum():,} of the images to learn from overlap)"

    def refusal(self, prefix: str, train: str = "train") -> UserError:
        """`prefix` is that of the settings."""
        remedies = f"use {prefix}holdout=0.2 in place of {prefix}val"
        if not self.is_shared.all():
            remedies += f", or {prefix}overlap=drop to learn without those"
        if self.is_of_groups:
            remedies += "; data.group=image turns groups off"
        return UserError(f"{self.describe(train, prefix + 'val')}; {remedies}")


def find_overlap(
    train: LabelledImages, val: LabelledImages, settings: SourceConfig, pool: str | None = None
) -> Overlap | None:
    """By path, link or copy, by group, or by a value of the column `pool`."""
    ties = find_ties([(train.source, train.indices), (val.source, val.indices)], settings)
    names = {"group": named_groups(train.source, train.indices) + named_groups(val.source, val.indices)}
    if pool and pool not in ("file", "image", "label") and settings.group != "image":
        names[pool] = _values(train, pool) + _values(val, pool)
    is_shared = np.zeros(len(train), bool)
    has_copies = _first_crossing(ties["image"], is_shared) is not None
    examples = []
    for kind, codes in ties.items():
        if pair := _first_crossing(codes, is_shared):
            examples.append(f"{kind}s, as with {train.locate(pair[0])} and {val.locate(pair[1])}")
    for kind, values in names.items():
        if pair := _first_crossing(equal_codes(values), is_shared):
            column = (train.source.group_column or kind) if kind == "group" else kind
            examples.append(f"the {column} {values[pair[0]]!r}")
    return Overlap(is_shared, examples[0], not has_copies) if examples else None


def _first_crossing(codes: np.ndarray, is_shared: np.ndarray) -> tuple[int, int] | None:
    """An image of train and one of val with the same code. All such images of train are marked in `is_shared`."""
    of_train, of_val = np.split(codes, [len(is_shared)])
    crosses = np.isin(of_train, of_val) & (of_train != UNLABELLED)
    if not crosses.any():
        return None
    is_shared |= crosses
    first = int(crosses.argmax())
    return first, int((of_val == of_train[first]).argmax())


def _values(images: LabelledImages, name: str) -> list[str | None]:
    column = images.source.column(name)
    return [None if code == UNLABELLED else column.values[code] for code in column.codes[images.indices].tolist()]
