"""The index of a folder's shards: a manifest with a line for each shard, and tables with a record for each image.

A shard's block in a table is its records, then its keys. Tables are named by their content and never change, so
shards can join an index while jobs read it.
"""

import hashlib
import math
import os
import shutil
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dinotrain.data.shards.finding import Found
from dinotrain.data.shards.scan import FOLDER_MARK, Member, scan, wrapper
from dinotrain.data.shards.storage import THREADS, Store, cache_folder
from dinotrain.errors import UserError
from dinotrain.parallel import in_processes, progress
from dinotrain.runs.claim import claim
from dinotrain.runs.files import NewerFormat, parse_manifest, write_manifest

FORMAT = 1
INDEX_FOLDER, MANIFEST = "dinotrain-index", "index.json"
UNFINISHED = "UNFINISHED"  # lies beside the shards while `pack` writes them
_NEAR_S = 1e-4
RECORD = struct.Struct("<QIIiQI")


class Record(NamedTuple):
    offset: int
    size: int
    checksum: int  # CRC-32
    label: int  # a position in the manifest's classes, or -1
    key_start: int  # from the start of the shard's block
    key_length: int


class Shard(NamedTuple):
    name: str
    size: int
    images: int
    digest: str  # of its images' sizes and checksums
    table: str
    table_start: int
    wrapper: str | None = None  # of the folders that stand for its classes, if any do
    notice: str = ""


@dataclass
class Index:
    store: Store
    shards: dict[str, Shard] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)  # in the order in which they were met

    def write(self) -> None:
        content = {"classes": self.classes, "columns": Shard._fields, "shards": list(self.shards.values())}
        write_manifest(Path(self.store.locate(MANIFEST)), FORMAT, content, indent=None)


@dataclass(frozen=True)
class Indexing:
    allowed: bool = True
    anew: bool = False  # forget what the index says about these shards
    workers: int | None = None
    while_packing: bool = False


def stale(store: Store, name: str, problem: str) -> UserError:
    return UserError(
        f"the shard {store.locate(name)} {problem}. Restore it; or, if that is meant, run `dinotrain index` again"
    )


def indexed(found: Found, indexing: Indexing, given: str) -> tuple[Index, list[Shard]]:
    """The shards in the order of their names, checked against the index, and added to it if they are new."""
    store = found.store
    index = _read(store, forgiving=indexing.anew)
    known_shards = {} if indexing.anew else _in_subfolders(store, found.names or []) | index.shards
    expected = filter(found.covers, index.shards if found.names is None else known_shards)
    names = sorted({*(found.names or ()), *expected})
    if not indexing.while_packing:
        _refuse_unfinished(store, names)
    if not names:
        hint = "; a web server cannot be listed, so name them, as in {000..099}.tar" * (found.names is None)
        raise UserError(f"{given} holds no shards; looked for .tar files and {INDEX_FOLDER}/{MANIFEST}{hint}")
    sizes = dict(zip(names, _sizes(store, names), strict=True))
    for name, size in sizes.items():
        known = known_shards.get(name)
        if size is None:
            raise stale(store, name, "is missing") if known else UserError(f"{store.locate(name)} does not exist")
        if known and known.size != size:
            raise stale(store, name, f"has {size:,} bytes, and had {known.size:,} when it was indexed")
    if indexing.anew or not index.shards.keys() >= sizes.keys():
        if not indexing.allowed:
            raise UserError(f"{given} is not indexed yet; `dinotrain index` or a launch does that")
        index = _extend(found, {name: size or 0 for name, size in sizes.items()}, indexing)
    return index, [index.shards[name] for name in names]


def _in_subfolders(store: Store, names: list[str]) -> dict[str, Shard]:
    """What the indexes of the shards' own folders know, so that a loss shows from above too."""
    folders = set() if store.is_remote else {name.rpartition("/")[0] for name in names} - {""}
    return {f"{one}/{name}": shard for one in folders for name, shard in _read(Store(store.locate(one))).shards.items()}


def _read(store: Store, forgiving: bool = False) -> Index:
    """One in the cache wins: it is there because the one beside the data is absent, or stale and read-only."""
    for folder in (Store(str(cache_folder("indexes", store.root))), Store(store.locate(INDEX_FOLDER))):
        with suppress(FileNotFoundError, PermissionError):
            return _read_folder(folder, forgiving)
    return Index(store)


def _read_folder(folder: Store, forgiving: bool) -> Index:
    data = folder.read_all(MANIFEST)
    try:
        stored = parse_manifest(data, folder.locate(MANIFEST), FORMAT)
        shards = {row[0]: Shard(*row) for row in stored["shards"]}
        # A stranger's index must not lead out of its folder.
        if any(".." in shard.name.split("/") or "/" in shard.table or "/" in shard.digest for shard in shards.values()):
            raise ValueError("it points outside its folder")
        return Index(folder, shards, stored["classes"])
    except NewerFormat:
        raise
    except (UserError, ValueError, KeyError, TypeError, AttributeError) as error:
        if forgiving:
            return Index(folder)
        raise UserError(f"{folder.locate(MANIFEST)} is damaged; `dinotrain index` makes it anew") from error


def _refuse_unfinished(store: Store, names: list[str]) -> None:
    for folder in {name.rpartition("/")[0] for name in names} | {""}:
        if not store.is_remote and Path(store.locate(folder), UNFINISHED).exists():
            raise UserError(f"{store.locate(folder)} is not fully packed; run the same `dinotrain pack` again")


def _sizes(store: Store, names: list[str]) -> list[int | None]:
    def size(name: str) -> int | None:
        with suppress(FileNotFoundError):
            return store.size(name)
        return None

    started = time.perf_counter()
    tried = len([size(name) for name in names[:: max(len(names) // 4, 1)] if not store.is_remote])
    is_near = time.perf_counter() - started < tried * _NEAR_S  # then threads would only get in each other's way
    each = len(names) if is_near else -(-len(names) // THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        parts = pool.map(lambda first: list(map(size, names[first : first + each])), range(0, len(names), each))
        return [size for part in parts for size in part]


def _extend(found: Found, sizes: dict[str, int], indexing: Indexing) -> Index:
    store, cached = found.store, cache_folder("indexes", found.store.root)
    beside = Path(store.locate(INDEX_FOLDER))
    is_writable = not store.is_remote and os.access(beside if beside.exists() else beside.parent, os.W_OK)
    folder = beside if is_writable else cached
    with claim(folder, patience_s=math.inf):  # another job may be indexing the same shards
        index = Index(Store(str(folder)))
        with suppress(FileNotFoundError):
            index = _read_folder(index.store, forgiving=indexing.anew)
        if indexing.anew:
            index.shards = {name: shard for name, shard in index.shards.items() if not found.covers(name)}
            index.classes = index.classes if index.shards else []
        _scan_into(index, store, {name: size for name, size in sizes.items() if name not in index.shards}, indexing)
        used = {shard.table for shard in index.shards.values()}
        for table in folder.glob("table-*.bin"):
            if table.name not in used:
                table.unlink()
    if is_writable:
        shutil.rmtree(cached, ignore_errors=True)
    return index


def _scan_into(index: Index, store: Store, sizes: dict[str, int], indexing: Indexing) -> None:
    """After Ctrl-C or a damaged shard, those that were scanned stay in the index."""
    partial = Path(index.store.locate(".table.partial"))
    numbers = {name: number for number, name in enumerate(index.classes)}
    added, content = [], hashlib.sha256()
    scans = in_processes(lambda name: scan(store, name, sizes[name]), list(sizes), indexing.workers)
    with partial.open("wb") as table:
        try:
            for name, members in zip(sizes, progress(scans, "indexing", " shards", len(sizes)), strict=True):
                start, block = table.tell(), table_block(members, numbers)
                table.write(block)
                content.update(block)
                digest = hashlib.sha256(repr([member[2:4] for member in members]).encode()).hexdigest()[:24]
                added.append(Shard(name, sizes[name], len(members), digest, "", start, *_remarks(members)))
        finally:
            # Half of a fresh index would hide that the other half's shards have changed.
            if len(added) == len(sizes) or not indexing.anew:
                table.flush()
                os.fsync(table.fileno())
                final = partial.replace(partial.with_name(f"table-{content.hexdigest()[:24]}.bin"))
                index.shards |= {shard.name: shard._replace(table=final.name) for shard in added}
                index.classes = list(numbers)
                index.write()


def _remarks(members: list[Member]) -> tuple[str | None, str]:
    folders = {member.class_name[1:] for member in members if member.class_name.startswith(FOLDER_MARK)}
    return wrapper(folders) if folders else None, max((member.notice for member in members), default="")


def table_block(members: list[Member], numbers: dict[str, int]) -> bytes:
    records, keys, key_start = [], [], len(members) * RECORD.size
    for member in members:
        label = numbers.setdefault(member.class_name, len(numbers)) if member.class_name else -1
        keys.append(os.fsencode(member.key))
        records.append(RECORD.pack(member.offset, member.size, member.checksum, label, key_start, len(keys[-1])))
        key_start += len(keys[-1])
    return b"".join(records + keys)
