"""Checks that local shards still hold what their index says. Sizes are not enough, since a tar pads its files."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.identity.cache import DigestCache
from dinotrain.data.identity.files import file_digest, stamp_files
from dinotrain.data.shards.index import changed_shard_error, table_block
from dinotrain.data.shards.scan import scan
from dinotrain.utils.storage import Store

MAX_BYTES_SCANNED = 1 << 30


class IndexedShard(NamedTuple):
    name: str
    images: int
    table: str
    table_start: int


def check_index(store: Store, tables: Store, shards: Sequence[IndexedShard], classes: Sequence[str]) -> None:
    """Scans the shards that were written after their index, newest first. After a copy, that may be all of them."""
    suspects = _written_after_index(store, tables, shards)
    if not suspects:
        return
    cache = DigestCache(store.locate(shards[0].name), store.locate(shards[-1].name), "indexed")
    bytes_left = MAX_BYTES_SCANNED
    for status, shard in suspects:
        if bytes_left <= 0:
            break
        bytes_left -= status.st_size
        age_ns = time.time_ns() - status.st_ctime_ns
        stamp = np.array([file_digest(f"{stamp_files([store.locate(shard.name)])} {shard.table}".encode())])
        _, is_checked = cache.look_up(stamp)
        if is_checked.all():
            continue
        members = scan(store, shard.name, status.st_size)
        block = table_block(members, {name: number for number, name in enumerate(classes)})
        # A shard with another number of images was indexed by older rules, or else its reads will fail.
        if len(members) == shard.images and block != tables.read(shard.table, shard.table_start, len(block)):
            raise changed_shard_error(store, shard.name, "has changed since it was indexed")
        cache.remember(stamp, np.ones(1, np.int64), np.array([age_ns]))


def _written_after_index(
    store: Store, tables: Store, shards: Sequence[IndexedShard]
) -> list[tuple[os.stat_result, IndexedShard]]:
    """Newest first. The change time decides, because `mv` and `rsync` bring an old modification time along."""
    table_names = {shard.table for shard in shards}
    indexed_ns = {table: Path(tables.locate(table)).stat().st_mtime_ns for table in table_names}
    newer = []
    for shard in shards:
        status = Path(store.locate(shard.name)).stat()
        if status.st_ctime_ns >= indexed_ns[shard.table]:
            newer.append((status, shard))
    return sorted(newer, key=lambda pair: pair[0].st_ctime_ns, reverse=True)
