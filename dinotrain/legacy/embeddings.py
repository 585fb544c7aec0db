"""Checks folders of features from releases up to 89fe6a5, whose manifests have fingerprints instead of an identity."""

from typing import Any

from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.inference.views import Viewing
from dinotrain.legacy.fingerprints import content_id, has_fingerprint

_VIEWS_CHECKED = 64


def matches_old_manifest(manifest: dict[str, Any], source: Source) -> bool:
    """Whether the folder was made from the images of `source`."""
    return has_fingerprint(source, manifest.get("names")) or manifest["data_fingerprint"] == content_id(source)


def has_unclipped_views(viewing: Viewing, source: Source) -> bool:
    """Whether the views of a sample of the images exceed the range from 0 to 1. Those releases did not clip them."""
    if not viewing.unit_range:
        return False
    for index in evenly_spaced(len(source), _VIEWS_CHECKED):
        pixels = viewing.read(source, [index]).pixels
        if pixels.is_floating_point() and (pixels.min() < 0 or pixels.max() > 1):
            return True
    return False
