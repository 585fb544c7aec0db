"""The groups that `pack` has written beside its shards. They are found from the shards, however those were named."""

import hashlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dinotrain.data.shards.index import PACK_MANIFEST
from dinotrain.data.sources.base import file_of
from dinotrain.utils.files import parse_manifest
from dinotrain.utils.storage import Store

FORMAT = 1
GROUPS = "groups.json"  # the group of each key, or of its file
_PACKED = re.compile(r"(.*/|)shard-\d{6}\.tar")


class PackGroups(NamedTuple):
    groups: dict[str, str]
    pack: str  # a digest that the copies of a pack share

    @classmethod
    def read(cls, folder: str) -> "PackGroups":
        store = Store(folder)
        data = store.read_all(GROUPS)
        groups = parse_manifest(data, store.locate(GROUPS), FORMAT)["groups"]
        return cls(groups, hashlib.sha256(store.read_all(PACK_MANIFEST) + data).hexdigest())

    def of(self, key: str) -> str:
        return self.groups.get(key) or self.groups.get(file_of(key), "")

    def scoped(self, key: str) -> str:
        """Two packs may have a file's name in common by chance, but not a patient."""
        group = self.of(key)
        return f"{self.pack}/{group}" if is_named_by_file(group, key) else group


def is_named_by_file(group: str, key: str) -> bool:
    """Whether the group of the image `key` is its file, or a part of that. A table's blank puts it in brackets."""
    return group.strip("()").partition("#")[0] == key.partition("#")[0]


def packs_with_groups(store: Store, names: Sequence[str]) -> dict[int, str]:
    """The folder of each shard's pack, by the shard's position, where that pack has groups."""
    return packs_with(store, names, [GROUPS, PACK_MANIFEST])


def packs_with(store: Store, names: Sequence[str], files: Sequence[str]) -> dict[int, str]:
    """The same for the packs that have all these `files`."""
    has_files: dict[str, bool] = {}

    def pack_of(shard: str) -> str | None:
        folder = shard.rpartition("/")[0]
        if folder not in has_files:
            has_files[folder] = _has_files(Store(folder), files)
        return folder if has_files[folder] else None

    packs = {}
    for number, name in enumerate(names):
        if store.is_remote and not _PACKED.fullmatch(name):  # which spares other shards a request
            continue
        shard = store.locate(name)
        folder = pack_of(shard)
        if not folder and not store.is_remote and os.path.islink(shard):  # noqa: PTH114 (there may be millions)
            folder = pack_of(os.path.realpath(shard))
        if folder:
            packs[number] = folder
    return packs


def _has_files(folder: Store, files: Sequence[str]) -> bool:
    try:
        for file in files:
            folder.read(file, 0, 1)
    except (FileNotFoundError, PermissionError):  # a bucket that may not be listed denies what it lacks
        return False
    return True
