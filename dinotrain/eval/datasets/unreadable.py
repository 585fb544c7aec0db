"""When so many images are unreadable that a score of the others would mislead."""

import numpy as np

from dinotrain.config.schema.data import DataConfig
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.origins import origins_of
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.eval.datasets.labelled import LabelledImages

_MOST_SHARE = DataConfig().max_unreadable  # as in training


class TooManyUnreadable(UserError):
    pass


def require_readable(images: LabelledImages, readable: np.ndarray, what: str, tried: np.ndarray | None = None) -> None:
    """`readable` and `tried` are places in `images`. By default all were tried."""
    tried = np.arange(len(images)) if tried is None else tried
    lost = np.setdiff1d(tried, readable)
    if not len(lost):
        return
    if _is_many(len(lost), len(tried), _MOST_SHARE):
        raise _refusal(images.source, images.indices[lost], f"{len(tried):,} images of {what}")
    if images.labels.ndim == 1:
        sizes = np.bincount(images.labels)
        for label, count in zip(*np.unique(images.labels[lost], return_counts=True), strict=True):
            if _is_many(count, sizes[label], 0.5):
                own = images.indices[lost[images.labels[lost] == label]]
                raise _refusal(images.source, own, f"{sizes[label]:,} images of one class of {what}")
    elif np.isin(images.labels, (0, 1)).all():
        for is_positive in images.labels.T > 0:
            if _is_many(is_positive[lost].sum(), is_positive.sum(), 0.5):
                own = images.indices[lost[is_positive[lost]]]
                raise _refusal(images.source, own, f"{is_positive.sum():,} images of one label of {what}")


def require_readable_labels(images: LabelledImages, what: str) -> None:
    """A user's dataset gives no label for an item that it cannot read, so such items never reach a probe."""
    if not images.source.plugin_names:
        return
    lost = []
    for source, indices, places in origins_of(images.source, images.unlabelled):
        if source.plugin_names and source.classes:
            lost += [place for index, place in zip(indices, places, strict=True) if not _can_fetch(source, int(index))]
    if not lost:
        return
    tried = len(images) + len(lost)
    lacks_class = len(np.unique(images.labels)) < len(images.source.classes)
    if _is_many(len(lost), tried, _MOST_SHARE) or lacks_class:
        raise _refusal(images.source, images.unlabelled[lost], f"{tried:,} images of {what}")


def _can_fetch(source: Source, index: int) -> bool:
    try:
        source.fetch(index)
    except UnreadableImage:
        return False
    return True


def _is_many(lost: int, total: int, share: float) -> bool:
    """One bad file is not many, unless it is the only one."""
    return lost > max(share * total, 1) or 0 < lost == total


def _refusal(source: Source, lost: np.ndarray, among: str) -> TooManyUnreadable:
    return TooManyUnreadable(
        f"{len(lost):,} of the {among} could not be read, such as {source.locate(int(lost[0]))}; "
        "a score of the others would mislead, so restore those files or take them out"
    )
