"""A subset of a source's images with their labels, and its split into training and validation images."""

from dataclasses import dataclass, field, replace

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.metadata.columns import UNLABELLED, match_classes
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.eval.datasets.groups import find_groupings, grouping_from_paths, merge_groupings

_MIN_SEARCHED = 100_000  # At least this many images are searched for labels, because only a few may have one.


class CannotHoldOut(UserError):
    """All images, or all images of a class, form one group, so none of them can be held out."""


def fixed_shuffle(images: int, count: int | None = None) -> np.ndarray:
    """Returns the first `count` of the indices in a random order that is the same for every run and seed."""
    return stream_indices(0, images, 0, images if count is None else min(count, images))


def held_out_count(share: float, images: int) -> int:
    """Returns how many images to hold out, leaving at least one on each side."""
    return min(max(round(share * images), 1), images - 1)


@dataclass(frozen=True)
class LabelledImages:
    """An *index* refers to the source, and a *position* to this subset."""

    source: Source
    indices: np.ndarray
    labels: np.ndarray  # [images] of class numbers, or [images, targets]
    detected_groups: np.ndarray | None = None  # Set by `with_detected_groups`.
    unlabelled: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # Indices that had no label.

    @classmethod
    def some_of(cls, source: Source, limit: int | None = None) -> "LabelledImages":
        """Returns up to `limit` labelled images in a fixed random order, so that all runs are scored on the same."""
        indices = fixed_shuffle(len(source), max(limit or len(source), _MIN_SEARCHED))
        labels = source.labels(indices)
        has_label = labels != UNLABELLED
        images = cls(source, indices[has_label], labels[has_label], unlabelled=indices[~has_label])
        return images[:limit]

    @classmethod
    def with_targets(cls, source: Source, targets: np.ndarray) -> "LabelledImages":
        """Returns the images that have all their `targets` [images, targets], in which NaN marks a missing value."""
        indices = fixed_shuffle(len(source))
        indices = indices[np.isfinite(targets[indices]).all(1)]
        return cls(source, indices, targets[indices])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice | np.ndarray) -> "LabelledImages":
        groups = None if self.detected_groups is None else self.detected_groups[part]
        return replace(self, indices=self.indices[part], labels=self.labels[part], detected_groups=groups)

    def locate(self, position: int) -> str:
        return self.source.locate(int(self.indices[position]))

    def in_stored_order(self) -> "LabelledImages":
        return self[self.indices.argsort()]

    def in_classes_of(self, other: Source) -> "LabelledImages":
        """Renumbers the classes as `other` does. A class that `other` lacks gets a number that is never predicted."""
        numbers = match_classes(self.source.classes, other.classes, len(other.classes))
        return replace(self, labels=numbers[self.labels])

    def with_detected_groups(self, settings: SourceConfig) -> "LabelledImages":
        """Searches for copies, and for images of one patient, volume or video. This reads from the storage."""
        groupings = find_groupings([(self.source, self.indices)], settings)
        if len(np.unique(groupings["image"])) == 1:
            del groupings["image"]  # If all classes show the same picture, a copy cannot give a label away.
        if not settings.group:
            groupings["path"] = grouping_from_paths(self.source, self.indices, self.labels)
        return replace(self, detected_groups=merge_groupings(list(groupings.values()), len(self)))

    def group_codes(self, column: str | None = None) -> np.ndarray:
        """Returns each image's group, which joins the source's groups, the detected ones and the values of `column`."""
        groupings = []
        if source_groups := self.source.groups():
            groupings.append(source_groups.codes[self.indices])
        if column:
            groupings.append(self.source.column(column).codes[self.indices])
        if self.detected_groups is not None:
            groupings.append(self.detected_groups)
        return merge_groupings(groupings, len(self))

    def hold_out(
        self,
        count: int,
        settings: SourceConfig,
        max_train: int | None = None,
        max_val: int | None = None,
        column: str | None = None,
    ) -> tuple["LabelledImages", "LabelledImages"]:
        """Like `split`, but keeps detected groups whole too. Only the images within the limits are searched."""
        train, val = self.split(count, column)
        train = train[:max_train]
        val = val[:max_val]
        indices = np.concatenate([val.indices, train.indices])
        labels = np.concatenate([val.labels, train.labels])
        both = replace(self, indices=indices, labels=labels).with_detected_groups(settings)

        val_codes, train_codes = np.split(both.group_codes(column), [len(val)])
        if not np.isin(val_codes, train_codes).any():
            return both[len(val) :], both[: len(val)]
        train, val = both.split(len(val), column)
        return train[:max_train], val[:max_val]

    def split(self, count: int, column: str | None = None) -> tuple["LabelledImages", "LabelledImages"]:
        """Returns the training images, and about `count` validation images.

        No group and no value of `column` is on both sides, and each class gives the same share of its groups.
        """
        codes = self.group_codes(column)
        if (codes == np.arange(len(self))).all():  # Every image is a group by itself.
            return self[count:], self[:count]
        _, first_images, groups, sizes = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise self._cannot_hold_out("all labelled images", column)

        classes = self.labels if self.labels.ndim == 1 else np.zeros(len(self), int)
        priorities = _hold_out_priorities(classes[first_images])
        order = priorities.argsort(kind="stable")
        closest_to_count = int(np.abs(sizes[order].cumsum() - count).argmin()) + 1
        one_for_each_class = int((priorities == 0).sum())
        held_groups = min(max(closest_to_count, one_for_each_class), len(sizes) - 1)
        is_held = np.isin(groups, order[:held_groups])

        # A class that was held out entirely gets its last group back, so that it can be learnt.
        for label in np.setdiff1d(classes, classes[~is_held]):
            in_class = classes == label
            if is_held[in_class].all():
                class_groups = groups[in_class]
                is_held &= groups != class_groups[priorities[class_groups].argmax()]

        self._require_scored_classes(classes, groups, is_held, column)
        return self[~is_held], self[is_held]

    def _require_scored_classes(
        self, classes: np.ndarray, groups: np.ndarray, is_held: np.ndarray, column: str | None
    ) -> None:
        """Refuses a split whose groups have left no class to score, or only one of several."""
        scored = np.unique(classes[is_held])
        if len(scored) >= 2:
            return
        for label in np.setdiff1d(classes, scored):
            class_groups = groups[classes == label]
            is_one_group = len(class_groups) > 1 and (class_groups == class_groups[0]).all()
            if is_one_group or not len(scored):
                example = self.locate(int((groups == class_groups[0]).argmax()))
                raise self._cannot_hold_out(f"the images of a class, such as {example},", column)

    def _cannot_hold_out(self, images: str, column: str | None) -> CannotHoldOut:
        if shared := self.source.group_column or column:
            return CannotHoldOut(
                f"{images} have the same {shared}, or copies join them, so none can be held out; "
                "give another column as data.group, or data.group=image"
            )
        return CannotHoldOut(
            f"{images} are copies of one, or of one patient, so none can be held out; "
            "data.group=image turns patients off"
        )


def _hold_out_priorities(group_classes: np.ndarray) -> np.ndarray:
    """Returns a number from 0 to 1 for each group. Groups with low numbers are held out first.

    The groups of each class are spaced evenly in a random order. The only group of a class gets 1.
    """
    priorities = np.ones(len(group_classes))
    for label in np.unique(group_classes):
        groups = np.flatnonzero(group_classes == label)
        if len(groups) > 1:
            priorities[groups[fixed_shuffle(len(groups))]] = np.arange(len(groups)) / len(groups)
    return priorities
