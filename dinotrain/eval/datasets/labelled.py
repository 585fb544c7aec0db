"""Labelled images to learn from, and others to score."""

from dataclasses import dataclass, field, replace

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import UNLABELLED, Source, match_classes
from dinotrain.errors import UserError
from dinotrain.eval.named_wholes import named_wholes
from dinotrain.eval.datasets.groups import find_ties, join

_LEAST_TRIED = 100_000  # in a source of which only a part has labels


class OneGroup(UserError):
    """All images, or all of a class, belong together, so none of them can be held out."""


@dataclass(frozen=True)
class LabelledImages:
    source: Source
    indices: np.ndarray
    labels: np.ndarray  # a class each, or [images, targets]
    ties: np.ndarray | None = None  # from `tied`
    unlabelled: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # the indices that `some_of` passed over

    @classmethod
    def some_of(cls, source: Source, wanted: int | None = None) -> "LabelledImages":
        """Shuffled, but by no run's seed, so that all are scored on the same images."""
        indices = stream_indices(0, len(source), 0, min(max(wanted or len(source), _LEAST_TRIED), len(source)))
        labels = source.labels(indices)
        has_label = labels != UNLABELLED
        return cls(source, indices[has_label], labels[has_label], unlabelled=indices[~has_label])[:wanted]

    @classmethod
    def with_targets(cls, source: Source, targets: np.ndarray) -> "LabelledImages":
        """`targets` are [images, targets], and NaN where an image has none."""
        indices = stream_indices(0, len(source), 0, len(source))
        indices = indices[np.isfinite(targets[indices]).all(1)]
        return cls(source, indices, targets[indices])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice | np.ndarray) -> "LabelledImages":
        ties = None if self.ties is None else self.ties[part]
        return replace(self, indices=self.indices[part], labels=self.labels[part], ties=ties)

    def locate(self, place: int) -> str:
        return self.source.locate(int(self.indices[place]))

    def tied(self, settings: SourceConfig) -> "LabelledImages":
        """The same images, whose groups now hold copies together too. It reads from the storage."""
        ties = find_ties([(self.source, self.indices)], settings)
        if len(np.unique(ties["image"])) == 1:  # where all classes show one picture, it gives no label away
            del ties["image"]
        if not settings.group:
            ties["name"] = named_wholes(self.source, self.indices, self.labels)
        return replace(self, ties=join(list(ties.values()), len(self)))

    def in_classes_of(self, other: Source) -> "LabelledImages":
        """Matched by name. A class that `other` lacks gets a number that is never predicted."""
        return replace(self, labels=match_classes(self.source.classes, other.classes, len(other.classes))[self.labels])

    def group_codes(self, column: str | None = None) -> np.ndarray:
        """Images belong together if they share a group, a tie or a value of `column`. Any other is alone."""
        columns = [self.source.groups(), self.source.column(column) if column else None]
        ties = [one.codes[self.indices] for one in columns if one]
        return join(ties if self.ties is None else [*ties, self.ties], len(self))

    def hold_out(
        self,
        count: int,
        settings: SourceConfig,
        max_train: int | None = None,
        max_val: int | None = None,
        column: str | None = None,
    ) -> tuple["LabelledImages", "LabelledImages"]:
        """As `split`, with copies on one side. Only the images that the limits leave are searched for those."""
        train, val = self.split(count, column)
        train = train[:max_train]
        val = val[:max_val]
        indices = np.concatenate([val.indices, train.indices])
        used = replace(self, indices=indices, labels=np.concatenate([val.labels, train.labels])).tied(settings)
        codes = used.group_codes(column)
        if not np.isin(codes[: len(val)], codes[len(val) :]).any():
            return used[len(val) :], used[: len(val)]
        train, val = used.split(len(val), column)
        return train[:max_train], val[:max_val]

    def split(self, count: int, column: str | None = None) -> tuple["LabelledImages", "LabelledImages"]:
        """Those to learn from, and about `count` that are held out. A group stays whole, as do the values of
        `column`, and each class gives its share of groups."""
        codes = self.group_codes(column)
        if (codes == np.arange(len(self))).all():
            return self[count:], self[:count]
        _, firsts, owners, sizes = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise self._one_group("all labelled images", column)
        classes = self.labels if self.labels.ndim == 1 else np.zeros(len(self), int)
        turns = _turns(classes[firsts])
        order = turns.argsort(kind="stable")
        taken = max(int(np.abs(sizes[order].cumsum() - count).argmin()) + 1, int((turns == 0).sum()))
        is_held = np.isin(owners, order[: min(taken, len(sizes) - 1)])

        for lost in np.setdiff1d(classes, classes[~is_held]):  # each class keeps a group to learn from
            own = classes == lost
            if is_held[own].all():
                is_held &= owners != owners[own][turns[owners[own]].argmax()]
        scored = np.unique(classes[is_held])
        for unscored in np.setdiff1d(classes, scored) if len(scored) < 2 else ():
            own = owners[classes == unscored]
            if not len(scored) or (len(own) > 1 and (own == own[0]).all()):
                raise self._one_group(f"the images of a class, such as {self.locate(firsts[own[0]])},", column)
        return self[~is_held], self[is_held]

    def _one_group(self, images: str, column: str | None) -> OneGroup:
        if shared := self.source.group_column or column:
            return OneGroup(
                f"{images} have the same {shared}, or copies join them, so none can be held out; "
                "give another column as data.group, or data.group=image"
            )
        return OneGroup(
            f"{images} are copies of one, or of one patient, so none can be held out; "
            "data.group=image turns patients off"
        )

    def in_stored_order(self) -> "LabelledImages":
        return self[self.indices.argsort()]


def _turns(classes: np.ndarray) -> np.ndarray:
    """When each group is held out, from 0 to 1. All classes take turns, and the only group of a class comes last."""
    turns = np.ones(len(classes))
    for one in np.unique(classes):
        own = np.flatnonzero(classes == one)
        if len(own) > 1:
            turns[own[stream_indices(0, len(own), 0, len(own))]] = np.arange(len(own)) / len(own)
    return turns


def held_out_count(share: float, images: int) -> int:
    return min(max(round(share * images), 1), images - 1)
