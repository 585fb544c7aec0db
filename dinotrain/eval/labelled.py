"""Labelled images to learn from, and others to score."""

from dataclasses import dataclass, replace

import numpy as np

from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import UNLABELLED, Source, match_classes
from dinotrain.errors import UserError

_LEAST_TRIED = 100_000  # in a source of which only a part has labels


@dataclass(frozen=True)
class LabelledImages:
    source: Source
    indices: np.ndarray
    labels: np.ndarray  # a class each, or [images, targets]

    @classmethod
    def some_of(cls, source: Source, wanted: int | None = None) -> "LabelledImages":
        """Shuffled, but by no run's seed, so that all are scored on the same images."""
        indices = stream_indices(0, len(source), 0, min(max(wanted or len(source), _LEAST_TRIED), len(source)))
        labels = source.labels(indices)
        return cls(source, indices[labels != UNLABELLED], labels[labels != UNLABELLED])[:wanted]

    @classmethod
    def with_targets(cls, source: Source, targets: np.ndarray) -> "LabelledImages":
        """`targets` are [images, targets], and NaN where an image has none."""
        indices = stream_indices(0, len(source), 0, len(source))
        indices = indices[np.isfinite(targets[indices]).all(1)]
        return cls(source, indices, targets[indices])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice | np.ndarray) -> "LabelledImages":
        return LabelledImages(self.source, self.indices[part], self.labels[part])

    def in_classes_of(self, other: Source) -> "LabelledImages":
        """Matched by name. A class that `other` lacks gets a number that is never predicted."""
        return replace(self, labels=match_classes(self.source.classes, other.classes, len(other.classes))[self.labels])

    def group_codes(self, column: str | None = None) -> np.ndarray:
        """Images belong together if they share a group or a value of `column`. Any other is a group of its own."""
        columns = [self.source.groups(), self.source.column(column) if column else None]
        links, joined = [one.codes[self.indices] for one in columns if one], np.arange(len(self))
        while True:
            before = joined
            for codes in links:
                least = np.full(codes.max(initial=0) + 2, len(self))
                np.minimum.at(least, codes, joined)
                joined = np.where(codes == UNLABELLED, joined, least[codes])
            if (joined == before).all():
                return joined

    def split(self, count: int, column: str | None = None) -> tuple["LabelledImages", "LabelledImages"]:
        """Those to learn from, and about `count` that are held out. A group stays whole, as do the values of
        `column`, and each class gives its share of groups."""
        codes = self.group_codes(column)
        if (codes == np.arange(len(self))).all():
            return self[count:], self[:count]
        names, firsts, owners, sizes = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
        if len(names) < 2:
            raise UserError(
                f"all labelled images have the same {self.source.group_column or column}, so none can be held out; "
                "give another column as data.group, or data.group=image"
            )
        classes, turns = self.labels[firsts] if self.labels.ndim == 1 else np.zeros(len(names)), np.empty(len(names))
        for own in (np.flatnonzero(classes == one) for one in np.unique(classes)):
            turns[own[stream_indices(0, len(own), 0, len(own))]] = np.arange(len(own)) / len(own) + (len(own) == 1)
        order = turns.argsort(kind="stable")
        taken = max(int(np.abs(sizes[order].cumsum() - count).argmin()) + 1, int((turns == 0).sum()))
        is_held = np.isin(owners, order[: min(taken, len(names) - 1)])
        return self[~is_held], self[is_held]

    def in_stored_order(self) -> "LabelledImages":
        return self[self.indices.argsort()]


def held_out_count(share: float, images: int) -> int:
    return min(max(round(share * images), 1), images - 1)
