"""Keeps images from remote shards on the local disk, in sparse copies of those shards.

Only the source's first `cache_bytes` are kept. Every pass reads every image, so evicting one for another would gain
nothing, and this way no two processes need to agree on anything. An image counts as there if its checksum is right.
"""

import hashlib
import os
import zlib
from contextlib import suppress

import numpy as np

from dinotrain.data.shards.index import Record, Shard
from dinotrain.utils.storage import Store, cache_folder, make_private


class Mirror:
    def __init__(self, store: Store, shards: list[Shard], cache_bytes: int) -> None:
        self._folder = cache_folder("shards", store.root) / hashlib.sha256(os.fsencode(shards[0].name)).hexdigest()[:12]
        starts = np.cumsum([0, *(shard.size for shard in shards)])[:-1]
        self._rooms = (cache_bytes - starts)[starts < cache_bytes]
        self._names = [shard.digest for shard in shards[: len(self._rooms)]]
        rooms = dict(zip(self._names, self._rooms.tolist(), strict=True))
        if self._folder.parent.exists():
            make_private(self._folder.parent)
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if path.stat().st_size > rooms.get(path.name, -1):  # left by other shards, or by a larger limit
                    path.unlink()

    def get(self, shard: int, record: Record) -> bytes | None:
        if self._keeps(shard, record):
            with suppress(OSError), (self._folder / self._names[shard]).open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), record.size, record.offset)
                if len(data) == record.size and zlib.crc32(data) == record.checksum:
                    return data
        return None

    def put(self, shard: int, record: Record, data: bytes) -> None:
        if self._keeps(shard, record):
            with suppress(OSError):  # a full disk only makes the run slower
                if not self._folder.exists():
                    make_private(self._folder.parent)
                    make_private(self._folder)
                descriptor = os.open(self._folder / self._names[shard], os.O_WRONLY | os.O_CREAT, 0o600)
                with os.fdopen(descriptor, "wb", buffering=0):
                    os.pwrite(descriptor, data, record.offset)

    def _keeps(self, shard: int, record: Record) -> bool:
        return shard < len(self._rooms) and record.offset + record.size <= self._rooms[shard]
