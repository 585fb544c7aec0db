"""Images in tar shards, local or remote, read by their offsets."""

import hashlib
import io
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dinotrain.data.file_types import check_file_size
from dinotrain.data.formats.columns import without_minus_one
from dinotrain.data.identity.files import Digest, digest_files, file_digest, grouped, stamp_files
from dinotrain.data.identity.shards import IndexedShard, check_index
from dinotrain.data.shards.index import PACK_MANIFEST, RECORD, WAS_WRONG, Index, Record, Shard, stale
from dinotrain.data.shards.mirror import Mirror
from dinotrain.data.shards.samples import FOLDER_MARK
from dinotrain.data.shards.scan import wrapper
from dinotrain.data.sources.base import (
    NO_STAMP,
    UNLABELLED,
    Column,
    Names,
    Source,
    folders_behind,
    number_classes,
    part_of,
    spread,
)
from dinotrain.data.metadata.cells import value_of
from dinotrain.data.shards.packs import PackGroups, packs_with, packs_with_groups
from dinotrain.errors import DataOutage, UserError, WarningLine
from dinotrain.utils.storage import SCAN_BUFFER, THREADS, Store

_RECORDS_AT_ONCE, _MOST_NOTICES = 4096, 20
_SYNSET = re.compile(r"n[0-9]{8}")


class ShardSource(Source):
    """It holds a few numbers for each shard, and nothing for an image."""

    def __init__(
        self, store: Store, index: Index, shards: list[Shard], cache_bytes: int, knows_synsets: bool = False
    ) -> None:
        self._store, self._tables = store, index.store
        self._names = Names(shard.name for shard in shards)
        self._table_names = Names(shard.table for shard in shards)
        self._table_starts = np.array([shard.table_start for shard in shards])
        self._starts = self.shard_starts = np.cumsum([0, *(shard.images for shard in shards)])
        depth = wrapper({shard.wrapper + "*" for shard in shards if shard.wrapper is not None}).count("/")
        names = [
            [*name[1:].split("/")[depth:], ""][0] if name.startswith(FOLDER_MARK) else name
            for name in ("" if name in index.unused else name for name in index.classes)
        ]
        are_folders = [name.startswith(FOLDER_MARK) for name in index.classes]
        values = [name if is_folder else value_of(name) for name, is_folder in zip(names, are_folders, strict=True)]
        if "-1" in index.classes:
            values = without_minus_one(values)
        if values != names and not _is_pack(store):  # a pack has its source's classes
            names = values
        self.classes, self._class_numbers = number_classes(names)
        notices = {notice for own in {shard.notice for shard in shards} for notice in own.splitlines()}
        self.notices = [f"{store.root}: {notice}" for notice in sorted(notices)[-_MOST_NOTICES:]]
        self.notices = [WarningLine(notice) if notice.endswith(WAS_WRONG) else notice for notice in self.notices]
        self.fingerprint = hashlib.sha256("".join(shard.digest for shard in shards).encode()).hexdigest()
        stems = [shard.name.rpartition("/")[2].rpartition(".")[0] for shard in shards]
        self._shard_labels = None
        if knows_synsets and not self.classes and all(map(_SYNSET.fullmatch, stems)):  # ImageNet's tar for each class
            self.classes, self._shard_labels = number_classes(stems)
            self.shard_starts = None  # a window of shards would hold few classes, so all images are shuffled
            self.fingerprint = hashlib.sha256(f"by class {self.fingerprint}".encode()).hexdigest()
        self._mirror = Mirror(store, shards, cache_bytes) if store.is_remote else None
        self._packs = packs_with_groups(store, [shard.name for shard in shards])
        self.group_column = "group" if self._packs else None
        self._stamps: dict[int, int] = {}  # by shard
        self._indexed_classes = index.classes

    def __len__(self) -> int:
        return int(self._starts[-1])

    def key(self, index: int) -> str:
        shard, record = self._record(index)
        return os.fsdecode(self._read_table(shard, record.key_start, record.key_length))

    def label(self, index: int) -> int:
        return int(self.labels([index])[0])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        """Neighbouring records are read together, and the others side by side."""
        wanted = np.fromiter(indices, np.int64)
        if not self.classes or not len(wanted):
            return np.full(len(wanted), UNLABELLED)
        if self._shard_labels is not None:
            return self._shard_labels[self._starts.searchsorted(wanted, "right") - 1].astype(np.int64)
        distinct, places = np.unique(wanted, return_inverse=True)
        shards = self._starts.searchsorted(distinct, "right")
        cuts = np.flatnonzero(np.diff(shards) | np.diff(distinct // _RECORDS_AT_ONCE)) + 1
        with ThreadPoolExecutor(THREADS) as pool:
            stored = np.concatenate(list(pool.map(self._stored_labels, np.split(distinct, cuts))))
        return np.append(self._class_numbers, UNLABELLED)[stored][places].astype(np.int64)

    def column(self, name: str) -> Column:
        if not (self.group_column and name == "group"):
            return super().column(name)
        return self._groups

    @cached_property
    def _groups(self) -> Column:
        return Column.of(self._of_packs(PackGroups.of))

    @cached_property
    def scoped_groups(self) -> Column:
        """By names that mean the same in any source."""
        return Column.of(self._of_packs(PackGroups.scoped))

    def _of_packs(self, group: Callable[[PackGroups, str], str]) -> Iterator[str]:
        packs = {folder: PackGroups.read(folder) for folder in set(self._packs.values())}
        for shard, count in enumerate(np.diff(self._starts).tolist()):
            if shard in self._packs and count:
                yield from (group(packs[self._packs[shard]], key) for key in self._keys_of(shard, count))
            else:
                yield from [""] * count

    def _keys_of(self, shard: int, count: int) -> list[str]:
        """In two reads, because the table may lie on a server."""
        records = [Record(*row) for row in RECORD.iter_unpack(self._read_table(shard, 0, count * RECORD.size))]
        block = self._read_table(shard, 0, records[-1].key_start + records[-1].key_length)
        return [os.fsdecode(block[one.key_start : one.key_start + one.key_length]) for one in records]

    @contextmanager
    def open_shard(self, shard: int, is_read_through: bool) -> Iterator[tarfile.TarFile]:
        """For the files beside the images. Reading ahead pays only where it spares many requests."""
        name = self._names[shard]
        ahead = SCAN_BUFFER if is_read_through and self._store.is_remote else io.DEFAULT_BUFFER_SIZE
        try:
            with (
                self._store.open(name, self._store.size(name), ahead) as file,
                tarfile.open(fileobj=file, mode="r:") as tar,
            ):
                yield tar
        except (tarfile.TarError, FileNotFoundError) as error:
            raise stale(self._store, name, "has changed") from error

    def shards_of(self, indices: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(indices, "right") - 1

    def offset(self, index: int) -> int:
        """Of the image's bytes in its shard."""
        return self._record(index)[1].offset

    def size_and_checksum(self, index: int) -> tuple[int, int]:
        record = self._record(index)[1]
        return record.size, record.checksum

    def locate(self, index: int) -> str:
        return f"{self._store.locate(self._names[part_of(self._starts, index)[0]])}: {self.key(index)}"

    def pack_folders(self) -> list[str]:
        """Of the packs that its shards belong to, however those were named."""
        names = [self._names[shard] for shard in range(len(self._names))]
        return sorted(set(packs_with(self._store, names, [PACK_MANIFEST]).values()))

    def folders(self) -> list[Path]:
        shards = [self._store.locate(self._names[one]) for one in spread(len(self._starts) - 1, 1000)]
        own = [] if self._store.is_remote else folders_behind(Path(self._store.root), shards)
        return own + ([] if self._tables.is_remote else [Path(self._tables.root)])

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        """The fingerprint covers the images as they were indexed, and this the shards as they are now."""
        shards: Sequence[int] = range(len(self._names))
        if indices is not None:
            shards = np.unique(self._starts.searchsorted(indices, "right") - 1).tolist()
        names = [self._names[shard] for shard in shards]
        if not self._store.is_remote:
            if not self.by_first_rules:
                check_index(
                    self._store, self._tables, [self._indexed(shard) for shard in shards], self._indexed_classes
                )
            # A shard that was restored has a new time, and a changed image fails its checksum when it is read.
            return [replace(digest_files(map(self._store.locate, names)), versions=[], place="")]
        etags: dict[str, str] = {}
        if not self._store.protocol.startswith("http"):
            with suppress(PermissionError):  # a bucket that may be read, and not listed
                etags = self._store.versions()
        versions = [file_digest(os.fsencode(f"{self._store.root} {etags[name]}")) for name in names if name in etags]
        place = str(file_digest(os.fsencode(self._store.root))) if versions else ""
        return [Digest(None, versions=grouped(np.array(versions, np.int64)), place=place)]

    def stamp(self, index: int) -> int:
        if self._store.is_remote:
            return NO_STAMP
        shard = part_of(self._starts, index)[0]
        if shard not in self._stamps:
            self._stamps[shard] = stamp_files([self._store.locate(self._names[shard])])
        return self._stamps[shard]

    def fetch(self, index: int) -> bytes:
        shard, record = self._record(index)
        check_file_size(record.size)
        if self._mirror and (kept := self._mirror.get(shard, record)) is not None:
            return kept
        name = self._names[shard]
        try:
            data = self._store.read(name, record.offset, record.size)
        except FileNotFoundError as error:
            raise DataOutage(*stale(self._store, name, "is missing").args) from error
        except PermissionError as error:  # such as a key that has expired
            raise DataOutage(*error.args) from error
        if len(data) != record.size or zlib.crc32(data) != record.checksum:
            problem = "is cut short" if len(data) < record.size else f"has changed at {self.key(index)}"
            raise stale(self._store, name, problem)
        if self._mirror:
            self._mirror.put(shard, record, data)
        return data

    def _indexed(self, shard: int) -> IndexedShard:
        images = int(self._starts[shard + 1] - self._starts[shard])
        return IndexedShard(self._names[shard], images, self._table_names[shard], int(self._table_starts[shard]))

    def _record(self, index: int) -> tuple[int, Record]:
        shard, place = part_of(self._starts, index)
        return shard, Record(*RECORD.unpack(self._read_table(shard, place * RECORD.size, RECORD.size)))

    def _stored_labels(self, rising: np.ndarray) -> np.ndarray:
        shard, place = part_of(self._starts, int(rising[0]))
        data = self._read_table(shard, place * RECORD.size, int(rising[-1] - rising[0] + 1) * RECORD.size)
        starts = (rising - rising[0]) * RECORD.size
        return np.array([Record(*RECORD.unpack_from(data, start)).label for start in starts.tolist()])

    def _read_table(self, shard: int, start: int, size: int) -> bytes:
        name = self._table_names[shard]
        try:
            data = self._tables.read(name, int(self._table_starts[shard]) + start, size)
        except FileNotFoundError as error:
            lost = f"{self._tables.locate(name)} is missing; if it stays so, `dinotrain index` makes it anew"
            raise DataOutage(lost) from error
        if len(data) != size:
            raise UserError(f"{self._tables.locate(name)} is cut short; `dinotrain index` makes it anew")
        return data


def _is_pack(store: Store) -> bool:
    try:
        store.size(PACK_MANIFEST)
    except (FileNotFoundError, PermissionError):
        return False
    return True
