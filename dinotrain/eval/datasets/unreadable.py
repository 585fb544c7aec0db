"""Refuses a score when so many images are unreadable that a score of the others would mislead."""

import numpy as np

from dinotrain.config.schema.data import DataConfig
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.unwrapping import origins_of
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.eval.datasets.labelled import LabelledImages

_MAX_SHARE_OF_SET = DataConfig().max_unreadable  # The same limit as in training.
_MAX_SHARE_OF_CLASS = 0.5


class TooManyUnreadable(UserError):
    """Too large a share of a set, or of one of its classes, could not be read."""


def require_readable(
    images: LabelledImages, readable: np.ndarray, set_name: str, tried: np.ndarray | None = None
) -> None:
    """Checks the whole set and each class. `readable` and `tried` are positions in `images`; by default, all."""
    if tried is None:
        tried = np.arange(len(images))
    lost = np.setdiff1d(tried, readable)
    if not len(lost):
        return
    if _is_too_many(len(lost), len(tried), _MAX_SHARE_OF_SET):
        raise _refusal(images.source, images.indices[lost], f"{len(tried):,} images of {set_name}")

    if images.labels.ndim == 1:
        for label in np.unique(images.labels[lost]):
            _require_enough_of_class(images, images.labels == label, lost, f"one class of {set_name}")
    elif np.isin(images.labels, (0, 1)).all():
        for has_label in images.labels.T > 0:
            _require_enough_of_class(images, has_label, lost, f"one label of {set_name}")


def _require_enough_of_class(images: LabelledImages, in_class: np.ndarray, lost: np.ndarray, class_name: str) -> None:
    lost_in_class = lost[in_class[lost]]
    size = int(in_class.sum())
    if _is_too_many(len(lost_in_class), size, _MAX_SHARE_OF_CLASS):
        raise _refusal(images.source, images.indices[lost_in_class], f"{size:,} images of {class_name}")


def require_readable_labels(images: LabelledImages, set_name: str) -> None:
    """Checks the unlabelled items of a plug-in dataset.

    Such a dataset gives no label for an item that it cannot read, so `require_readable` never sees that item.
    """
    if not images.source.plugin_names:
        return
    lost = []
    for source, indices, positions in origins_of(images.source, images.unlabelled):
        if source.plugin_names and source.classes:
            for index, position in zip(indices, positions, strict=True):
                if not _can_fetch(source, int(index)):
                    lost.append(position)
    if not lost:
        return
    tried = len(images) + len(lost)
    lacks_class = len(np.unique(images.labels)) < len(images.source.classes)
    if lacks_class or _is_too_many(len(lost), tried, _MAX_SHARE_OF_SET):
        raise _refusal(images.source, images.unlabelled[lost], f"{tried:,} images of {set_name}")


def _can_fetch(source: Source, index: int) -> bool:
    try:
        source.fetch(index)
    except UnreadableImage:
        return False
    return True


def _is_too_many(lost: int, total: int, max_share: float) -> bool:
    """A single bad file is always allowed, unless there is no other file."""
    return lost > max(max_share * total, 1) or 0 < lost == total


def _refusal(source: Source, lost: np.ndarray, among: str) -> TooManyUnreadable:
    return TooManyUnreadable(
        f"{len(lost):,} of the {among} could not be read, such as {source.locate(int(lost[0]))}; "
        "a score of the others would mislead, so restore those files or take them out"
    )
