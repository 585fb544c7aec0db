"""Opens the shard indexes that earlier releases wrote.

Release 0.1 chose a shard's images by other rules. Each row that it wrote is "unchecked" until the shard has been
scanned once more. If today's rules then give other images, the index keeps a second row for that shard, with which
the runs that the release began can resume. Shards that it never indexed get no such row.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dinotrain.data.errors import UnclearData
from dinotrain.data.file_types import FIRST_SUFFIXES, is_image
from dinotrain.data.shards.index import Shard, ShardIndex, digest_members, table_block
from dinotrain.data.shards.packs import PACK_MANIFEST, PACKED_SHARD
from dinotrain.data.shards.samples import TarEntry, field_rank, is_surely_mask, sample_key
from dinotrain.data.shards.scan import Member, TarContents
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.utils.storage import Store

REBUILT_WARNING = (
    "warning: an older index had other images or labels, and was rebuilt; runs that used it keep their images"
)
_KEYS_CHECKED = 4


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """An index's manifest in today's layout.

    Release 0.1 wrote no `unchecked`. The next releases kept its rows in `shards`, and their own in `corrected`.
    """
    if "first_release_shards" in stored:
        return stored
    rows = {row[0]: row for row in stored["shards"]}
    corrected = {row[0]: row for row in stored.get("corrected", ())}
    return {
        "classes": stored["classes"],
        "shards": list((rows | corrected).values()),
        "first_release_shards": [rows[name] for name in corrected],
        "unchecked": stored.get("unchecked", list(rows)),
        "unused": stored.get("unused", []),
    }


def shards_to_check(store: Store, unchecked: set[str]) -> set[str]:
    """The unchecked shards that need a scan. All releases read the shards of `dinotrain pack` alike."""
    folders = {}
    for name in unchecked:
        if match := PACKED_SHARD.fullmatch(name):
            folders[name] = match[1]
    packs = set()
    for folder in set(folders.values()):
        with suppress(FileNotFoundError, PermissionError):
            store.size(folder + PACK_MANIFEST)
            packs.add(folder)
    return {name for name in unchecked if folders.get(name) not in packs}


def lists_same_members(index: ShardIndex, name: str, members: list[Member]) -> bool:
    """Whether the index has exactly these images and labels for the shard `name`."""
    shard = index.shards[name]
    block = table_block(members, index.class_numbers())
    try:
        return shard.images == len(members) and index.store.read(shard.table, shard.table_start, len(block)) == block
    except FileNotFoundError:
        return shard.digest == digest_members(members)


def first_release_members(contents: TarContents) -> list[Member]:
    """The images that release 0.1 took from a shard, with today's labels."""
    labels = {(entry.key, entry.offset): label for entry, label in contents.images}
    return [contents.member(entry, labels.get((entry.key, entry.offset))) for entry in _choose_images(contents.entries)]


def _choose_images(entries: Sequence[TarEntry]) -> list[TarEntry]:
    """Stored runs depend on this choice, so it must not change."""
    images = [entry for entry in entries if is_image(entry.key, FIRST_SUFFIXES)]
    with_sidecar = {entry.stem for entry in entries if entry.is_sidecar}
    if not with_sidecar:  # an appended file replaced the earlier one of its name
        images = list({image.key: image for image in images}.values())
    samples = [list(group) for _, group in itertools.groupby(images, lambda image: sample_key(image.key))]
    field_sets = {frozenset(image.field for image in sample) for sample in samples}
    are_alike = len(samples) > 1 and len(field_sets) == 1
    chosen = []
    for sample in samples:
        is_numbered = any(map(str.isdigit, "".join(image.field for image in sample)))
        if not is_numbered and (are_alike or sample_key(sample[0].key) in with_sidecar):
            chosen.append(min(sample, key=lambda image: field_rank(image.field)))
        else:
            chosen += sample
    return chosen


def as_first_release_saw(index: ShardIndex, shards: Sequence[Shard]) -> tuple[ShardIndex, list[Shard]]:
    """The index with all of its classes, and the shards' rows as release 0.1 had them."""
    first_rows = [index.first_release_shards.get(shard.name, shard) for shard in shards]
    return replace(index, unused_classes=set()), first_rows


def refuse_indexed_masks(source: Source, shards: Sequence[Shard], given: str) -> None:
    """Refuses an older index that lists masks as images. It is not rebuilt unasked, since that reads every shard."""
    if not any(shard.notice for shard in shards):  # a shard with several images in a sample always has a notice
        return
    for index in evenly_spaced(len(source), _KEYS_CHECKED):
        key = source.key(index)
        if is_surely_mask(key):
            raise UnclearData(f"an older index of {given} takes masks such as {key} for images; run `dinotrain index`")
