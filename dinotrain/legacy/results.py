"""Checks the scores and features of a release up to 89fe6a5, which have fingerprints in place of an identity."""

import hashlib
from typing import Any

from dinotrain.data.sources.base import Source, spread
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.inference.views import Viewing
from dinotrain.legacy import fingerprints as legacy

_VIEWS_CHECKED = 64


def difference_from_older(before: dict[str, Any], data: dict[str, Any], sets: tuple[Any, Any]) -> str | None:
    """What else the file holds the results of, if not of `sets`. `data` is what a new file would say of those."""
    is_labelled = isinstance(sets[0], LabelledImages)
    for images in sets if is_labelled else ():
        if misread := legacy.misread(images.source):
            return f"other images, since {misread}"
    keys = ["train_images", "val_images"]
    if "fingerprints" not in before["data"]:  # then only their paths tell the images apart
        keys += ["train", "val"]
    if any(before["data"].get(key, data[key]) != data[key] for key in keys):
        return "other images"
    if not is_labelled or "fingerprints" not in before["data"]:
        return None
    for images, stored in zip(sets, before["data"]["fingerprints"], strict=True):
        if not legacy.has_fingerprint(images.source, stored):
            return "other images"
    if "contents" in before and before["contents"] != _contents(sets):
        return "other images or labels"
    return None


def overshoots(viewing: Viewing, source: Source) -> bool:
    """Whether the views of a sample of the images are clipped, which such a release left out."""
    if not viewing.unit_range:
        return False
    for index in spread(len(source), _VIEWS_CHECKED):
        pixels = viewing.read(source, [index]).pixels
        if pixels.is_floating_point() and (pixels.min() < 0 or pixels.max() > 1):
            return True
    return False


def _contents(sets: tuple[LabelledImages, LabelledImages]) -> str:
    digest = hashlib.sha256()
    for images in sets:
        digest.update(legacy.sampled_contents(images.source).encode())
        digest.update(images.indices.tobytes() + images.labels.tobytes() + images.group_codes().tobytes())
    return digest.hexdigest()
