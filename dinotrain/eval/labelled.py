"""Labelled images to learn from, and others to score."""

from dataclasses import dataclass, replace

import numpy as np

from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import UNLABELLED, Source, match_classes

_LEAST_TRIED = 100_000  # in a source of which only a part has labels


@dataclass(frozen=True)
class LabelledImages:
    source: Source
    indices: np.ndarray
    labels: np.ndarray

    @classmethod
    def some_of(cls, source: Source, wanted: int | None = None) -> "LabelledImages":
        """Shuffled, but by no run's seed, so that all are scored on the same images."""
        indices = stream_indices(0, len(source), 0, min(max(wanted or len(source), _LEAST_TRIED), len(source)))
        labels = source.labels(indices)
        return cls(source, indices[labels != UNLABELLED], labels[labels != UNLABELLED])[:wanted]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice | np.ndarray) -> "LabelledImages":
        return LabelledImages(self.source, self.indices[part], self.labels[part])

    def in_classes_of(self, other: Source) -> "LabelledImages":
        """Matched by name. A class that `other` lacks gets a number that is never predicted."""
        return replace(self, labels=match_classes(self.source.classes, other.classes, len(other.classes))[self.labels])

    def in_stored_order(self) -> "LabelledImages":
        return self[self.indices.argsort()]


def held_out_count(share: float, images: int) -> int:
    return min(max(round(share * images), 1), images - 1)
