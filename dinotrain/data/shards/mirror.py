"""Keeps images from remote shards on the local disk, in sparse copies of those shards.

Only the source's first `cache_bytes` are kept. Every pass reads every image, so evicting one for another would gain
nothing. All patterns within one remote folder share that room. An image is cached if its checksum is right.
"""

import hashlib
import os
import re
import shutil
import zlib
from contextlib import suppress

from dinotrain.data.shards.index import ImageRecord, Shard
from dinotrain.utils.cache import CacheRoom, cache_folder, make_private
from dinotrain.utils.storage import Store

_COPY_NAME = re.compile(r"[0-9a-f]{16}-\w+")  # a hash of the shard's name, and its digest
_FORMER_FOLDER = re.compile(r"[0-9a-f]{12}")  # earlier releases kept one folder for each pattern


class Mirror:
    def __init__(self, store: Store, shards: list[Shard], cache_bytes: int) -> None:
        self._folder = cache_folder("shards", store.root)
        self._room = CacheRoom(self._folder, cache_bytes, _COPY_NAME)
        self._names: list[str] = []
        self._sizes: list[int] = []  # of the part of each shard that is kept
        spare_bytes = cache_bytes
        for shard in shards:
            if spare_bytes <= 0:
                break
            self._names.append(f"{hashlib.sha256(os.fsencode(shard.name)).hexdigest()[:16]}-{shard.digest}")
            self._sizes.append(min(shard.size, spare_bytes))
            spare_bytes -= self._sizes[-1]
        if self._folder.exists():
            with suppress(OSError):  # the cache may be read-only
                make_private(self._folder)
                self._make_room(spare_bytes)

    def get(self, shard: int, record: ImageRecord) -> bytes | None:
        if self._keeps(shard, record):
            with suppress(OSError), (self._folder / self._names[shard]).open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), record.size, record.offset)
                if len(data) == record.size and zlib.crc32(data) == record.checksum:
                    return data
        return None

    def put(self, shard: int, record: ImageRecord, data: bytes) -> None:
        if not self._keeps(shard, record):
            return
        path = self._folder / self._names[shard]
        size = self._sizes[shard]
        with suppress(OSError):  # a full disk only makes the run slower
            if not path.exists() or path.stat().st_size < size:
                make_private(self._folder)
                if not self._room.reserve(path, size):
                    return
            with path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), data, record.offset)

    def _keeps(self, shard: int, record: ImageRecord) -> bool:
        return shard < len(self._sizes) and record.offset + record.size <= self._sizes[shard]

    def _make_room(self, spare_bytes: int) -> None:
        """Deletes outdated copies of this source's shards, and copies of other shards beyond `spare_bytes`."""
        for path in self._folder.iterdir():
            if _FORMER_FOLDER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        wanted_sizes = dict(zip(self._names, self._sizes, strict=True))
        wanted_shards = {name.partition("-")[0] for name in self._names}
        for name, size in sorted(self._room.recount().items()):
            if name.partition("-")[0] in wanted_shards:
                stays = size <= wanted_sizes.get(name, -1)
            else:
                stays = size <= spare_bytes
                if stays:
                    spare_bytes -= size
            if not stays:
                self._room.remove(self._folder / name)
