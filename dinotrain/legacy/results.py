"""Checks a `results.json` from releases up to 89fe6a5, which has fingerprints instead of an identity."""

import hashlib
from collections.abc import Sequence
from typing import Any

from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.legacy.fingerprints import has_fingerprint, misread, sampled_contents


def difference_from_old_results(
    stored: dict[str, Any], data: dict[str, Any], labelled_sets: Sequence[LabelledImages]
) -> str | None:
    """Describes how the images of the `stored` results differ from today's, or returns None if they are the same.

    `data` is the entry of that name for a new file. `labelled_sets` are train and val, or empty for a dense task.
    """
    for images in labelled_sets:
        if reason := misread(images.source):
            return f"other images, since {reason}"

    has_fingerprints = "fingerprints" in stored["data"]
    keys = ["train_images", "val_images"]
    if not has_fingerprints:  # Then only their paths tell the images apart.
        keys += ["train", "val"]
    if any(stored["data"].get(key, data[key]) != data[key] for key in keys):
        return "other images"
    if not labelled_sets or not has_fingerprints:
        return None

    for images, fingerprint in zip(labelled_sets, stored["data"]["fingerprints"], strict=True):
        if not has_fingerprint(images.source, fingerprint):
            return "other images"
    if "contents" in stored and stored["contents"] != _contents_digest(labelled_sets):
        return "other images or labels"
    return None


def _contents_digest(labelled_sets: Sequence[LabelledImages]) -> str:
    digest = hashlib.sha256()
    for images in labelled_sets:
        digest.update(sampled_contents(images.source).encode())
        digest.update(images.indices.tobytes() + images.labels.tobytes() + images.group_codes().tobytes())
    return digest.hexdigest()
