"""The files that `dinotrain pack` writes beside its shards, and how a reader finds them from a shard's path."""

import functools
import hashlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dinotrain.data.sources.keys import file_of
from dinotrain.utils.files import parse_manifest
from dinotrain.utils.storage import Store

PACK_MANIFEST = "pack.json"
UNFINISHED = "UNFINISHED"  # exists while `pack` is writing the shards
GROUPS = "groups.json"  # the group of each key, or of its file
GROUPS_FORMAT = 1
PACKED_SHARD = re.compile(r"(.*/|)shard-\d{6}\.tar")  # group 1 is the folder


class PackGroups(NamedTuple):
    """Which images of a pack a holdout must keep together."""

    groups: dict[str, str]
    pack_digest: str  # the same for all copies of the pack

    @classmethod
    def read(cls, folder: str) -> "PackGroups":
        store = Store(folder)
        data = store.read_all(GROUPS)
        groups = parse_manifest(data, store.locate(GROUPS), GROUPS_FORMAT)["groups"]
        return cls(groups, hashlib.sha256(store.read_all(PACK_MANIFEST) + data).hexdigest())

    def group_of(self, key: str) -> str:
        return self.groups.get(key) or self.groups.get(file_of(key), "")

    def scoped_group_of(self, key: str) -> str:
        """A name that can be compared across packs. Two packs may share a file name by chance, but not a patient."""
        group = self.group_of(key)
        return f"{self.pack_digest}/{group}" if is_named_by_file(group, key) else group


def is_named_by_file(group: str, key: str) -> bool:
    """Whether `group` is the file of the image `key`, or a part of it. It has brackets if a table's cell was blank."""
    return group.strip("()").partition("#")[0] == key.partition("#")[0]


def find_packs(store: Store, shard_names: Sequence[str], required_files: Sequence[str]) -> dict[int, str]:
    """Maps a shard's position to the folder of its pack, for the packs that have all `required_files`."""

    @functools.cache
    def is_pack(folder: str) -> bool:
        return _has_files(Store(folder), required_files)

    packs = {}
    for position, name in enumerate(shard_names):
        if store.is_remote and not PACKED_SHARD.fullmatch(name):  # this spares other shards a request
            continue
        shard = store.locate(name)
        folder = shard.rpartition("/")[0]
        if not is_pack(folder) and not store.is_remote and os.path.islink(shard):  # noqa: PTH114 (may be millions)
            folder = os.path.realpath(shard).rpartition("/")[0]
        if folder and is_pack(folder):
            packs[position] = folder
    return packs


def is_pack_folder(store: Store) -> bool:
    try:
        store.size(PACK_MANIFEST)
    except (FileNotFoundError, PermissionError):
        return False
    return True


def _has_files(folder: Store, files: Sequence[str]) -> bool:
    try:
        for file in files:
            folder.read(file, 0, 1)
    except (FileNotFoundError, PermissionError):  # a bucket that may not be listed answers "denied" for a missing file
        return False
    return True
