"""Whether local shards still hold what their index says. A tar keeps its size through most small changes."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.identity.cache import DigestCache
from dinotrain.data.identity.files import file_digest, stamp_files
from dinotrain.data.shards.index import stale, table_block
from dinotrain.data.shards.scan import scan
from dinotrain.utils.storage import Store

MOST_BYTES_SCANNED = 1 << 30


class IndexedShard(NamedTuple):
    name: str
    images: int
    table: str
    table_start: int


def check_index(store: Store, tables: Store, shards: Sequence[IndexedShard], classes: Sequence[str]) -> None:
    """Scans the shards that were written after their index, newest first. After a copy, that may be all of them."""
    indexed_ns = {table: Path(tables.locate(table)).stat().st_mtime_ns for table in {shard.table for shard in shards}}
    newer = []
    for shard in shards:
        status = Path(store.locate(shard.name)).stat()
        if status.st_ctime_ns >= indexed_ns[shard.table]:  # `mv` and `rsync` bring an old modification time along
            newer.append((status, shard))
    if not newer:
        return
    newer.sort(key=lambda pair: pair[0].st_ctime_ns, reverse=True)

    cache = DigestCache(store.locate(shards[0].name), store.locate(shards[-1].name), "indexed")
    room = MOST_BYTES_SCANNED
    for status, shard in newer:
        if room <= 0:
            break
        room -= status.st_size
        age_ns = time.time_ns() - status.st_ctime_ns
        stamp = np.array([file_digest(f"{stamp_files([store.locate(shard.name)])} {shard.table}".encode())])
        if cache.look_up(stamp)[1].all():
            continue
        members = scan(store, shard.name, status.st_size)
        block = table_block(members, {name: number for number, name in enumerate(classes)})
        # With another number of images, it was indexed by older rules, or else reading it will fail.
        if len(members) == shard.images and block != tables.read(shard.table, shard.table_start, len(block)):
            raise stale(store, shard.name, "has changed since it was indexed")
        cache.remember(stamp, np.ones(1, np.int64), np.array([age_ns]))
