"""Opens the index of a set of shards: checks the shards against it, and scans those that it lacks."""

import hashlib
import math
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

from dinotrain.data.errors import MissingData
from dinotrain.data.shards.finding import FoundShards
from dinotrain.data.shards.index import (
    FORMAT,
    INDEX_FOLDER,
    MANIFEST,
    Shard,
    ShardIndex,
    changed_shard_error,
    digest_members,
    missing_shard_error,
    table_block,
)
from dinotrain.data.shards.packs import UNFINISHED
from dinotrain.data.shards.scan import FOLDER_MARK, Member, common_wrapper, read_tar
from dinotrain.errors import UserError
from dinotrain.legacy import shard_indexes as legacy
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.cache import cache_folder, make_private
from dinotrain.utils.files import NewerFormat, naming, parse_manifest
from dinotrain.utils.parallel import in_processes, in_threads
from dinotrain.utils.storage import THREADS, Store
from dinotrain.utils.terminal import progress

_TABLE_NAME = re.compile(r"table-[0-9a-f]{24}\.bin")
_FAST_STAT_S = 1e-4  # on storage that answers faster, threads would only get in each other's way


@dataclass(frozen=True)
class Indexing:
    """What opening shards may do to their index."""

    allowed: bool = True  # whether shards that the index lacks may be scanned
    anew: bool = False  # whether to scan the shards again, whatever the index says
    workers: int | None = None
    while_packing: bool = False  # whether an unfinished pack is accepted


def open_index(found: FoundShards, indexing: Indexing, given: str) -> tuple[ShardIndex, list[Shard]]:
    """Returns the index, and its rows for the `found` shards in the order of their names."""
    store = found.store
    index = _read_index(store, ignore_damage=indexing.anew)
    known = {} if indexing.anew else _rows_of_subfolders(store, found.names or []) | index.shards
    expected = filter(found.covers, index.shards if found.names is None else known)
    names = sorted({*(found.names or ()), *expected})
    if not indexing.while_packing:
        _refuse_unfinished_packs(store, names)
    if not names:
        raise _no_shards_error(found, given)
    sizes = _check_sizes(store, names, known)
    unchecked = legacy.shards_to_check(store, index.unchecked & sizes.keys()) if indexing.allowed else set()
    if indexing.anew or unchecked or not index.shards.keys() >= sizes.keys():
        if not indexing.allowed:
            raise UserError(f"{given} is not indexed yet; `dinotrain index` or a launch does that")
        index = _update_index(found, sizes, indexing, replace(index, unchecked=unchecked))
    return index, [index.shards[name] for name in names]


def _read_index(store: Store, ignore_damage: bool = False) -> ShardIndex:
    """An index in the cache wins: it exists because the one beside the shards is absent, or stale and read-only."""
    for folder in (Store(str(cache_folder("indexes", store.root))), store.within(INDEX_FOLDER)):
        with suppress(FileNotFoundError, PermissionError):
            return _read_index_folder(folder, ignore_damage)
    return ShardIndex(store)


def _read_index_folder(folder: Store, ignore_damage: bool) -> ShardIndex:
    data = folder.read_all(MANIFEST)
    try:
        stored = parse_manifest(data, folder.locate(MANIFEST), FORMAT)
        return ShardIndex.from_manifest(folder, legacy.upgrade_manifest(stored))
    except NewerFormat:
        raise
    except (UserError, ValueError, KeyError, TypeError, AttributeError) as error:
        if ignore_damage:
            return ShardIndex(folder)
        raise UserError(f"{folder.locate(MANIFEST)} is damaged; `dinotrain index` makes it anew") from error


def _rows_of_subfolders(store: Store, names: list[str]) -> dict[str, Shard]:
    """The rows of the indexes in the shards' own folders, so that opening a parent folder notices a lost shard too."""
    if store.is_remote:
        return {}
    rows = {}
    for folder in {name.rpartition("/")[0] for name in names} - {""}:
        for name, shard in _read_index(Store(store.locate(folder))).shards.items():
            rows[f"{folder}/{name}"] = shard
    return rows


def _refuse_unfinished_packs(store: Store, names: list[str]) -> None:
    if store.is_remote:
        return
    for folder in {name.rpartition("/")[0] for name in names} | {""}:
        if Path(store.locate(folder), UNFINISHED).exists():
            raise UserError(f"{store.locate(folder)} is not fully packed; run the same `dinotrain pack` again")


def _no_shards_error(found: FoundShards, given: str) -> MissingData:
    message = f"{given} holds no shards; looked for .tar files and {INDEX_FOLDER}/{MANIFEST}"
    if found.names is None:
        with suppress(FileNotFoundError):
            found.store.within(INDEX_FOLDER).read_all(MANIFEST)  # raises if the server wants a password
        message += "; a web server cannot be listed, so name them, as in {000..099}.tar"
    return MissingData(message)


def _check_sizes(store: Store, names: list[str], known: dict[str, Shard]) -> dict[str, int]:
    """Returns each shard's size. Refuses a shard that is missing, or whose size differs from its `known` row."""
    sizes = {}
    for name, size in zip(names, _read_sizes(store, names), strict=True):
        row = known.get(name)
        if size is None:
            raise missing_shard_error(store, name) if row else MissingData(f"{store.locate(name)} does not exist")
        if row and row.size != size:
            raise changed_shard_error(store, name, f"has {size:,} bytes, and had {row.size:,} when it was indexed")
        sizes[name] = size
    return sizes


def _read_sizes(store: Store, names: list[str]) -> list[int | None]:
    def size_if_present(name: str) -> int | None:
        try:
            return store.size(name)
        except FileNotFoundError:
            return None

    if not store.is_remote:
        probes = names[:: max(len(names) // 4, 1)]
        started = time.perf_counter()
        for name in probes:
            size_if_present(name)
        if time.perf_counter() - started < len(probes) * _FAST_STAT_S:
            return list(map(size_if_present, names))
    return in_threads(size_if_present, names, THREADS)


def _update_index(found: FoundShards, sizes: dict[str, int], indexing: Indexing, before: ShardIndex) -> ShardIndex:
    """Writes the index beside the shards, or into the cache if their folder is remote or read-only."""
    store = found.store
    beside = Path(store.locate(INDEX_FOLDER))
    cached = cache_folder("indexes", store.root)
    is_writable = not store.is_remote and os.access(beside if beside.exists() else beside.parent, os.W_OK)
    if is_writable:
        beside.mkdir(exist_ok=True)  # without its parents: during an outage they would take the data's place
    else:
        make_private(cached)  # the index holds the images' names and classes
    folder = beside if is_writable else cached

    with lock_folder(folder, patience_s=math.inf):  # another job may be indexing the same shards
        index = ShardIndex(Store(str(folder)))
        with suppress(FileNotFoundError):
            index = _read_index_folder(index.store, ignore_damage=indexing.anew)
        if indexing.anew:
            _forget_shards(index, found)
        unchecked = before.unchecked & index.unchecked
        to_scan = {name: size for name, size in sizes.items() if name not in index.shards or name in unchecked}
        _add_shards(index, store, to_scan, indexing, before)
        if indexing.anew:  # otherwise a job may still be reading an older table
            _delete_unused_tables(index, folder)
    if is_writable:
        shutil.rmtree(cached, ignore_errors=True)
    return index


def _forget_shards(index: ShardIndex, found: FoundShards) -> None:
    index.shards = {name: row for name, row in index.shards.items() if not found.covers(name)}
    index.first_release_shards = {name: row for name, row in index.first_release_shards.items() if name in index.shards}
    index.unchecked &= index.shards.keys()
    if not index.shards:
        index.classes = []


def _delete_unused_tables(index: ShardIndex, folder: Path) -> None:
    used = {row.table for row in (*index.shards.values(), *index.first_release_shards.values())}
    for file in folder.iterdir():
        if _TABLE_NAME.fullmatch(file.name) and file.name not in used:
            file.unlink()


class _ScannedShard(NamedTuple):
    name: str
    members: list[Member]
    first_release_members: list[Member]  # the same as `members`, unless release 0.1 has indexed the shard


def _add_shards(index: ShardIndex, store: Store, sizes: dict[str, int], indexing: Indexing, before: ShardIndex) -> None:
    """Scans the shards in `sizes` into one new table. After Ctrl-C or a damaged shard, finished scans are kept."""

    def scan_shard(name: str) -> _ScannedShard:
        contents = read_tar(store, name, sizes[name])
        members = contents.members()
        if name in before.unchecked or name in before.first_release_shards:
            return _ScannedShard(name, members, legacy.first_release_members(contents))
        return _ScannedShard(name, members, members)

    scans = in_processes(scan_shard, list(sizes), indexing.workers)
    path = Path(index.store.locate(".table.partial"))
    with naming(path), path.open("wb") as file:
        table = _NewTable(index, file, path)
        try:
            for scanned in progress(scans, "indexing", " shards", len(sizes)):
                warning = _compare_with_unchecked_row(store, before, scanned, indexing.anew)
                table.add(scanned, sizes[scanned.name], warning)
        finally:
            # Half of a fresh index would hide that the shards of the other half have changed.
            if len(table.rows) == len(sizes) or not indexing.anew:
                table.commit()


def _compare_with_unchecked_row(store: Store, before: ShardIndex, scanned: _ScannedShard, anew: bool) -> str:
    """Refuses a shard that has changed since release 0.1 indexed it. Returns a warning if that row was wrong."""
    if scanned.name not in before.unchecked:
        return ""
    valid_digests = digest_members(scanned.first_release_members), digest_members(scanned.members)
    if before.shards[scanned.name].digest not in valid_digests:
        if anew:
            return ""
        raise changed_shard_error(store, scanned.name, "has changed since it was indexed")
    return "" if legacy.lists_same_members(before, scanned.name, scanned.members) else legacy.REBUILT_WARNING


class _NewTable:
    """A table that is being written, and the rows that `commit` adds to the index."""

    def __init__(self, index: ShardIndex, file: IO[bytes], path: Path) -> None:
        self.rows: list[Shard] = []
        self._first_release_rows: list[Shard] = []
        self._index = index
        self._file = file
        self._path = path
        self._hash = hashlib.sha256()
        self._class_numbers = index.class_numbers()
        self._classes_met: set[str] = set()

    def add(self, scanned: _ScannedShard, size: int, warning: str) -> None:
        row = self._write_block(scanned.name, size, scanned.members)
        if warning:
            row = row._replace(notice=f"{row.notice}\n{warning}".strip())
        first_members = scanned.first_release_members
        if first_members is not scanned.members and digest_members(first_members) != row.digest:
            self._first_release_rows.append(self._write_block(scanned.name, size, first_members))
        self.rows.append(row)
        self._classes_met.update(member.class_name for member in scanned.members)

    def _write_block(self, name: str, size: int, members: list[Member]) -> Shard:
        start = self._file.tell()
        block = table_block(members, self._class_numbers)
        self._file.write(block)
        self._hash.update(block)
        folders = {member.class_name[1:] for member in members if member.class_name.startswith(FOLDER_MARK)}
        return Shard(
            name,
            size,
            images=len(members),
            digest=digest_members(members),
            table="",  # the name follows from the whole table's content
            table_start=start,
            wrapper=common_wrapper(folders) if folders else None,
            notice=max((member.notice for member in members), default=""),
        )

    def commit(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        table = f"table-{self._hash.hexdigest()[:24]}.bin"
        self._path.replace(self._path.with_name(table))

        index = self._index
        index.shards |= {row.name: row._replace(table=table) for row in self.rows}
        index.first_release_shards |= {row.name: row._replace(table=table) for row in self._first_release_rows}
        index.unchecked -= {row.name for row in self.rows}
        used_classes = set(self._classes_met)
        if len(self.rows) < len(index.shards):  # the other shards keep their classes
            used_classes |= set(index.classes) - index.unused_classes
        index.classes = list(self._class_numbers)
        index.unused_classes = set(index.classes) - used_classes
        index.write()
