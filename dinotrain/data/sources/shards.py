"""A source of images in local or remote tar shards, which are read by their offsets."""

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
from dinotrain.data.identity.files import NO_STAMP, Digest, digest_files, digest_versions, file_digest, stamp_files
from dinotrain.data.identity.shards import IndexedShard, check_index
from dinotrain.data.local_files import folders_behind
from dinotrain.data.metadata.cells import value_of
from dinotrain.data.metadata.columns import UNLABELLED, Column, number_classes
from dinotrain.data.shards.index import RECORD, ImageRecord, Shard, ShardIndex, changed_shard_error, missing_shard_error
from dinotrain.data.shards.mirror import Mirror
from dinotrain.data.shards.packs import GROUPS, PACK_MANIFEST, PackGroups, find_packs, is_pack_folder
from dinotrain.data.shards.scan import FOLDER_MARK, common_wrapper
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced, part_of
from dinotrain.data.sources.keys import Names
from dinotrain.errors import DataOutage, UserError, WarningLine
from dinotrain.legacy.shard_indexes import REBUILT_WARNING
from dinotrain.utils.storage import SCAN_BUFFER, THREADS, Store

_RECORDS_AT_ONCE = 4096
_MAX_NOTICES = 20
_LINKS_FOLLOWED = 1000
_SYNSET = re.compile(r"n[0-9]{8}")


class ShardSource(Source):
    """Keeps a few numbers in memory for each shard. Everything about an image is read from the index's tables."""

    def __init__(
        self, store: Store, index: ShardIndex, shards: list[Shard], cache_bytes: int, knows_synsets: bool = False
    ) -> None:
        """With `knows_synsets`, unlabelled shards that are named like ImageNet's `n01440764.tar` are the classes."""
        self._store = store
        self._names = Names(shard.name for shard in shards)
        self._starts = np.cumsum([0, *(shard.images for shard in shards)])
        self._mirror = Mirror(store, shards, cache_bytes) if store.is_remote else None
        self._stamps: dict[int, int] = {}  # by shard

        self._tables = index.store
        self._table_names = Names(shard.table for shard in shards)
        self._table_starts = np.array([shard.table_start for shard in shards])
        self._indexed_classes = index.classes

        self.shard_starts = self._starts
        self.fingerprint = hashlib.sha256("".join(shard.digest for shard in shards).encode()).hexdigest()
        self.notices = _notices(store, shards)
        self.classes, self._class_numbers = number_classes(_class_names(store, index, shards))
        self._shard_labels: np.ndarray | None = None
        if knows_synsets and not self.classes:
            self._label_by_synset(shards)
        self._packs = find_packs(store, [shard.name for shard in shards], [GROUPS, PACK_MANIFEST])
        self.group_column = "group" if self._packs else None

    def _label_by_synset(self, shards: list[Shard]) -> None:
        stems = [shard.name.rpartition("/")[2].rpartition(".")[0] for shard in shards]
        if all(map(_SYNSET.fullmatch, stems)):
            self.classes, self._shard_labels = number_classes(stems)
            self.shard_starts = None  # a window of shards would hold few classes, so all images are shuffled
            self.fingerprint = hashlib.sha256(f"by class {self.fingerprint}".encode()).hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fetch(self, index: int) -> bytes:
        shard, record = self._record(index)
        check_file_size(record.size)
        cached = self._mirror.get(shard, record) if self._mirror else None
        if cached is not None:
            return cached
        name = self._names[shard]
        try:
            data = self._store.read(name, record.offset, record.size)
        except FileNotFoundError as error:
            raise DataOutage(str(missing_shard_error(self._store, name))) from error
        except PermissionError as error:  # for example, an access key has expired
            raise DataOutage(*error.args) from error
        if len(data) != record.size or zlib.crc32(data) != record.checksum:
            problem = "is cut short" if len(data) < record.size else f"has changed at {self.key(index)}"
            raise changed_shard_error(self._store, name, problem)
        if self._mirror:
            self._mirror.put(shard, record, data)
        return data

    def key(self, index: int) -> str:
        shard, record = self._record(index)
        return os.fsdecode(self._read_table(shard, record.key_start, record.key_length))

    def locate(self, index: int) -> str:
        shard, _ = part_of(self._starts, index)
        return f"{self._shard_path(shard)}: {self.key(index)}"

    def folders(self) -> list[Path]:
        folders = []
        if not self._store.is_remote:
            paths = [self._shard_path(shard) for shard in evenly_spaced(len(self._names), _LINKS_FOLLOWED)]
            folders += folders_behind(Path(self._store.root), paths)
        if not self._tables.is_remote:
            folders.append(Path(self._tables.root))
        return folders

    # Labels and groups

    def label(self, index: int) -> int:
        return int(self.labels([index])[0])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        """Reads neighbouring records in one request, and makes the requests in parallel."""
        wanted = np.fromiter(indices, np.int64)
        if not self.classes or not len(wanted):
            return np.full(len(wanted), UNLABELLED)
        if self._shard_labels is not None:
            return self._shard_labels[self.shards_of(wanted)].astype(np.int64)
        distinct, positions = np.unique(wanted, return_inverse=True)
        starts_request = np.diff(self.shards_of(distinct)) | np.diff(distinct // _RECORDS_AT_ONCE)
        requests = np.split(distinct, np.flatnonzero(starts_request) + 1)
        with ThreadPoolExecutor(THREADS) as pool:
            stored = np.concatenate(list(pool.map(self._stored_labels, requests)))
        return np.append(self._class_numbers, UNLABELLED)[stored][positions].astype(np.int64)

    def column(self, name: str) -> Column:
        if self.group_column and name == "group":
            return self._groups
        return super().column(name)

    @cached_property
    def _groups(self) -> Column:
        return Column.of(self._group_names(PackGroups.group_of))

    @cached_property
    def scoped_groups(self) -> Column:
        """The groups, under names that can be compared with those of another source."""
        return Column.of(self._group_names(PackGroups.scoped_group_of))

    def _group_names(self, group_of: Callable[[PackGroups, str], str]) -> Iterator[str]:
        packs = {folder: PackGroups.read(folder) for folder in set(self._packs.values())}
        for shard, images in enumerate(np.diff(self._starts).tolist()):
            if shard in self._packs and images:
                pack = packs[self._packs[shard]]
                yield from (group_of(pack, key) for key in self._shard_keys(shard, images))
            else:
                yield from [""] * images

    # The shards behind the images

    def shards_of(self, indices: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(indices, "right") - 1

    def offset(self, index: int) -> int:
        """Where the image's bytes start in its shard."""
        _, record = self._record(index)
        return record.offset

    def size_and_checksum(self, index: int) -> tuple[int, int]:
        _, record = self._record(index)
        return record.size, record.checksum

    def pack_folders(self) -> list[str]:
        """The folders of the packs that the shards belong to."""
        packs = find_packs(self._store, list(self._names), [PACK_MANIFEST])
        return sorted(set(packs.values()))

    @contextmanager
    def open_shard(self, shard: int, is_read_through: bool) -> Iterator[tarfile.TarFile]:
        """Opens a tar, to read the files beside the images. A large buffer pays only if it spares many requests."""
        name = self._names[shard]
        buffer_size = SCAN_BUFFER if is_read_through and self._store.is_remote else io.DEFAULT_BUFFER_SIZE
        try:
            with (
                self._store.open(name, self._store.size(name), buffer_size) as file,
                tarfile.open(fileobj=file, mode="r:") as tar,
            ):
                yield tar
        except (tarfile.TarError, FileNotFoundError) as error:
            raise changed_shard_error(self._store, name, "has changed") from error

    def _shard_path(self, shard: int) -> str:
        return self._store.locate(self._names[shard])

    # Detecting changes

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        """The fingerprint covers the images as they were indexed. This covers the shards as they are today."""
        shards = range(len(self._names)) if indices is None else np.unique(self.shards_of(indices)).tolist()
        return [self._digest_remote(shards) if self._store.is_remote else self._digest_local(shards)]

    def _digest_local(self, shards: Sequence[int]) -> Digest:
        if not self.by_first_rules:
            check_index(self._store, self._tables, list(map(self._indexed_shard, shards)), self._indexed_classes)
        digest = digest_files(map(self._shard_path, shards))
        # Times are left out: a restored shard has a new one, and a changed image fails its checksum when it is read.
        return replace(digest, versions=[], place="")

    def _digest_remote(self, shards: Sequence[int]) -> Digest:
        root = self._store.root
        etags: dict[str, str] = {}
        if not self._store.protocol.startswith("http"):
            with suppress(PermissionError):  # a bucket may allow reading and forbid listing
                etags = self._store.versions()
        names = [self._names[shard] for shard in shards]
        versions = [file_digest(os.fsencode(f"{root} {etags[name]}")) for name in names if name in etags]
        place = str(file_digest(os.fsencode(root))) if versions else ""
        return Digest(None, versions=digest_versions(np.array(versions, np.int64)), place=place)

    def stamp(self, index: int) -> int:
        if self._store.is_remote:
            return NO_STAMP
        shard, _ = part_of(self._starts, index)
        if shard not in self._stamps:
            self._stamps[shard] = stamp_files([self._shard_path(shard)])
        return self._stamps[shard]

    # The index's tables

    def _indexed_shard(self, shard: int) -> IndexedShard:
        images = int(self._starts[shard + 1] - self._starts[shard])
        return IndexedShard(self._names[shard], images, self._table_names[shard], int(self._table_starts[shard]))

    def _record(self, index: int) -> tuple[int, ImageRecord]:
        """The image's shard and its record."""
        shard, position = part_of(self._starts, index)
        return shard, ImageRecord(*RECORD.unpack(self._read_table(shard, position * RECORD.size, RECORD.size)))

    def _shard_keys(self, shard: int, images: int) -> list[str]:
        """All keys of a shard, in only two reads, because the table may lie on a server."""
        records = [ImageRecord(*row) for row in RECORD.iter_unpack(self._read_table(shard, 0, images * RECORD.size))]
        block = self._read_table(shard, 0, records[-1].key_start + records[-1].key_length)
        return [os.fsdecode(block[record.key_start : record.key_start + record.key_length]) for record in records]

    def _stored_labels(self, indices: np.ndarray) -> np.ndarray:
        """The index's labels for sorted `indices` of one shard, in one read."""
        shard, position = part_of(self._starts, int(indices[0]))
        count = int(indices[-1] - indices[0] + 1)
        data = self._read_table(shard, position * RECORD.size, count * RECORD.size)
        starts = (indices - indices[0]) * RECORD.size
        return np.array([ImageRecord(*RECORD.unpack_from(data, start)).label for start in starts.tolist()])

    def _read_table(self, shard: int, start: int, size: int) -> bytes:
        """`start` counts from the beginning of the shard's block."""
        name = self._table_names[shard]
        try:
            data = self._tables.read(name, int(self._table_starts[shard]) + start, size)
        except FileNotFoundError as error:
            raise DataOutage(
                f"{self._tables.locate(name)} is missing; if it stays so, `dinotrain index` makes it anew"
            ) from error
        if len(data) != size:
            raise UserError(f"{self._tables.locate(name)} is cut short; `dinotrain index` makes it anew")
        return data


def _class_names(store: Store, index: ShardIndex, shards: list[Shard]) -> list[str]:
    """The name under which each class of the index is shown. An empty name means no label."""
    # The * stands for the class folder, so that all of a shard's wrapper can be shared.
    wrappers = {shard.wrapper + "*" for shard in shards if shard.wrapper is not None}
    wrapper_depth = common_wrapper(wrappers).count("/")
    names = []
    normalised = []  # with `1.0` as `1`, and `NaN` as no label
    for stored in index.classes:
        name = "" if stored in index.unused_classes else stored
        if name.startswith(FOLDER_MARK):
            folders = name.removeprefix(FOLDER_MARK).split("/")[wrapper_depth:]
            names.append(folders[0] if folders else "")
            normalised.append(names[-1])
        else:
            names.append(name)
            normalised.append(value_of(name))
    if "-1" in index.classes:
        normalised = without_minus_one(normalised)
    if normalised == names or is_pack_folder(store):  # a pack keeps the classes of its source
        return names
    return normalised


def _notices(store: Store, shards: list[Shard]) -> list[str]:
    lines = set()
    for notice in {shard.notice for shard in shards}:
        lines.update(notice.splitlines())
    notices = [f"{store.root}: {line}" for line in sorted(lines)[-_MAX_NOTICES:]]
    return [WarningLine(notice) if notice.endswith(REBUILT_WARNING) else notice for notice in notices]
