"""Checks packs of format 1, which stored no identity of their source and no digests of its images."""

import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.identity.files import file_digest
from dinotrain.data.identity.images import Seen
from dinotrain.data.identity.record import first_of_group
from dinotrain.data.metadata.columns import Column
from dinotrain.data.packing.groups import groups_to_store, patient_ids_among
from dinotrain.data.shards.packs import GROUPS, GROUPS_FORMAT, UNFINISHED
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.keys import file_of
from dinotrain.legacy.fingerprints import has_labelling
from dinotrain.utils.files import read_manifest


def find_mismatch(source: Source, out: Path, manifest: dict[str, Any]) -> str | None:
    """What the pack in `out` was made with, if its labels or groups are not those of `source`."""
    if not has_labelling(source, manifest["settings"]["labelling"]):
        return "another labelling"
    if not (out / UNFINISHED).exists():
        packed, wanted = _packed_and_wanted_groups(source, out)
        if not np.array_equal(wanted, wanted[packed]):  # the source separates images that the pack keeps together
            return "another data.group"
    return None


def has_outdated_groups(source: Source, out: Path) -> bool:
    """Whether the pack's groups show plain ids, or lack some that the source has today."""
    stored = _read_groups(out)
    if not stored.get("pseudonyms") and patient_ids_among(stored["groups"]):
        return True
    packed, wanted = _packed_and_wanted_groups(source, out)
    return not np.array_equal(packed, wanted)


def digests_in_shard(path: Path) -> dict[int, Seen]:
    """Digests of the images as they were packed, by the samples' positions."""
    digests = {}
    with tarfile.open(path, "r:") as tar:
        for member in tar:
            position, _, suffix = member.name.partition(".")
            if suffix in ("json", "cls"):
                continue
            if file := tar.extractfile(member):
                digests[int(position)] = Seen(file_digest(file.read()))
    return digests


def _read_groups(out: Path) -> dict[str, Any]:
    return read_manifest(out / GROUPS, GROUPS_FORMAT) if (out / GROUPS).exists() else {"groups": {}}


def _packed_and_wanted_groups(source: Source, out: Path) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the first image of its group: in the pack, whose keys have no pseudonyms, and in the source."""
    groups = _read_groups(out)["groups"]
    packed = Column.of(groups.get(key, groups.get(file_of(key), "")) for key in source.keys())  # noqa: SIM118
    wanted = groups_to_store(source) or Column.none(len(source))
    return first_of_group(packed.codes), first_of_group(wanted.codes)
