"""The index of a folder's shards: a manifest with a line for each shard, and tables with a record for each image.

A shard's block in a table is its records, then its keys. Tables are named by their content and never change, so
shards can join an index while jobs read it.

The manifest's `shards` hold the images that the first release took, which may still be reading them; `corrected` has
the rows that differ today. That release writes no `unchecked`, so all of its rows are.
"""

import hashlib
import math
import os
import re
import shutil
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dinotrain.data.file_types import MissingData
from dinotrain.data.shards.finding import Found
from dinotrain.data.shards.samples import FOLDER_MARK
from dinotrain.data.shards.scan import Member, wrapper
from dinotrain.data.shards.scan import scan_by_both_rules as scan
from dinotrain.errors import UserError
from dinotrain.runs.lock import claim
from dinotrain.utils.cache import cache_folder, make_private
from dinotrain.utils.files import NewerFormat, naming, parse_manifest, write_manifest
from dinotrain.utils.parallel import in_processes
from dinotrain.utils.storage import THREADS, Store
from dinotrain.utils.terminal import progress

FORMAT = 1
INDEX_FOLDER, MANIFEST = "dinotrain-index", "index.json"
UNFINISHED = "UNFINISHED"  # lies beside the shards while `pack` writes them
PACK_MANIFEST = "pack.json"
_PACKED, _TABLE = re.compile(r"(.*/|)shard-\d{6}\.tar"), re.compile(r"table-[0-9a-f]{24}\.bin")
WAS_WRONG = "warning: an older index had other images or labels, and was rebuilt; runs that used it keep their images"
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
    first: dict[str, Shard] = field(default_factory=dict)  # by the first release's rules, where those differ
    unchecked: set[str] = field(default_factory=set)  # shards that only that release has scanned
    unused: set[str] = field(default_factory=set)  # classes that only that release found

    def write(self) -> None:
        content = {
            "classes": self.classes,
            "columns": Shard._fields,
            "shards": list((self.shards | self.first).values()),
            "corrected": [self.shards[name] for name in self.first],
            "unchecked": sorted(self.unchecked),
            "unused": sorted(self.unused),
        }
        write_manifest(Path(self.store.locate(MANIFEST)), FORMAT, content, indent=None)


@dataclass(frozen=True)
class Indexing:
    allowed: bool = True
    anew: bool = False  # forget what the index says about these shards
    workers: int | None = None
    while_packing: bool = False


def stale(store: Store, name: str, problem: str) -> UserError:
    return (MissingData if problem == "is missing" else UserError)(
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
        if found.names is None:
            with suppress(FileNotFoundError):
                store.within(INDEX_FOLDER).read_all(MANIFEST)  # raises if the server wants a password
        hint = "; a web server cannot be listed, so name them, as in {000..099}.tar" * (found.names is None)
        raise MissingData(f"{given} holds no shards; looked for .tar files and {INDEX_FOLDER}/{MANIFEST}{hint}")
    sizes = dict(zip(names, _sizes(store, names), strict=True))
    for name, size in sizes.items():
        known = known_shards.get(name)
        if size is None:
            raise stale(store, name, "is missing") if known else MissingData(f"{store.locate(name)} does not exist")
        if known and known.size != size:
            raise stale(store, name, f"has {size:,} bytes, and had {known.size:,} when it was indexed")
    doubtful = _not_packed(store, index.unchecked & sizes.keys()) if indexing.allowed else set()
    if indexing.anew or doubtful or not index.shards.keys() >= sizes.keys():
        if not indexing.allowed:
            raise UserError(f"{given} is not indexed yet; `dinotrain index` or a launch does that")
        index = _extend(found, {name: size or 0 for name, size in sizes.items()}, indexing, index, doubtful)
    return index, [index.shards[name] for name in names]


def _not_packed(store: Store, names: set[str]) -> set[str]:
    """All rules agree on what `pack` wrote, which spares reading it again."""
    folders = {name: match[1] for name in names if (match := _PACKED.fullmatch(name))}
    packs = set()
    for folder in set(folders.values()):
        with suppress(FileNotFoundError, PermissionError):
            store.size(folder + PACK_MANIFEST)
            packs.add(folder)
    return {name for name in names if folders.get(name) not in packs}


def _in_subfolders(store: Store, names: list[str]) -> dict[str, Shard]:
    """What the indexes of the shards' own folders know, so that a loss shows from above too."""
    folders = set() if store.is_remote else {name.rpartition("/")[0] for name in names} - {""}
    return {f"{one}/{name}": shard for one in folders for name, shard in _read(Store(store.locate(one))).shards.items()}


def _read(store: Store, forgiving: bool = False) -> Index:
    """One in the cache wins: it is there because the one beside the data is absent, or stale and read-only."""
    for folder in (Store(str(cache_folder("indexes", store.root))), store.within(INDEX_FOLDER)):
        with suppress(FileNotFoundError, PermissionError):
            return _read_folder(folder, forgiving)
    return Index(store)


def _read_folder(folder: Store, forgiving: bool) -> Index:
    data = folder.read_all(MANIFEST)
    try:
        stored = parse_manifest(data, folder.locate(MANIFEST), FORMAT)
        shards = {row[0]: Shard(*row) for row in stored["shards"]}
        corrected = {row[0]: Shard(*row) for row in stored.get("corrected", ())}
        # A stranger's index must not lead out of its folder.
        rows = (*shards.values(), *corrected.values())
        if any(".." in shard.name.split("/") or "/" in shard.table or "/" in shard.digest for shard in rows):
            raise ValueError("it points outside its folder")
        first, unchecked = {name: shards[name] for name in corrected}, set(stored.get("unchecked", shards))
        return Index(folder, shards | corrected, stored["classes"], first, unchecked, set(stored.get("unused", ())))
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


def _extend(found: Found, sizes: dict[str, int], indexing: Indexing, before: Index, doubtful: set[str]) -> Index:
    """`doubtful` are shards that the first release has indexed in `before`, perhaps wrongly."""
    store, cached = found.store, cache_folder("indexes", found.store.root)
    beside = Path(store.locate(INDEX_FOLDER))
    is_writable = not store.is_remote and os.access(beside if beside.exists() else beside.parent, os.W_OK)
    if is_writable:
        beside.mkdir(exist_ok=True)  # and no folder above it, which would take the place of one that is away
    else:
        make_private(cached)  # it holds the images' names and classes
    folder = beside if is_writable else cached
    with claim(folder, patience_s=math.inf):  # another job may be indexing the same shards
        index = Index(Store(str(folder)))
        with suppress(FileNotFoundError):
            index = _read_folder(index.store, forgiving=indexing.anew)
        if indexing.anew:
            index.shards = {name: shard for name, shard in index.shards.items() if not found.covers(name)}
            index.first = {name: shard for name, shard in index.first.items() if name in index.shards}
            index.unchecked &= index.shards.keys()
            index.classes = index.classes if index.shards else []
        again = doubtful & index.unchecked
        waiting = {name: size for name, size in sizes.items() if name not in index.shards or name in again}
        _scan_into(index, store, waiting, indexing, replace(before, unchecked=doubtful))
        used = {shard.table for shard in (*index.shards.values(), *index.first.values())}
        for table in folder.iterdir() if indexing.anew else ():  # otherwise a job may be reading an older one
            if _TABLE.fullmatch(table.name) and table.name not in used:
                table.unlink()
    if is_writable:
        shutil.rmtree(cached, ignore_errors=True)
    return index


def _scan_into(index: Index, store: Store, sizes: dict[str, int], indexing: Indexing, before: Index) -> None:
    """After Ctrl-C or a damaged shard, those that were scanned stay in the index."""
    partial = Path(index.store.locate(".table.partial"))
    numbers, met = {name: number for number, name in enumerate(index.classes)}, set[str]()
    added, first, content = list[Shard](), list[Shard](), hashlib.sha256()
    scans = in_processes(lambda name: scan(store, name, sizes[name]), list(sizes), indexing.workers)

    def row(name: str, members: list[Member]) -> Shard:
        start, block = table.tell(), table_block(members, numbers)
        table.write(block)
        content.update(block)
        return Shard(name, sizes[name], len(members), _digest(members), "", start, *_remarks(members))

    with naming(partial), partial.open("wb") as table:
        try:
            for name, (members, older) in zip(sizes, progress(scans, "indexing", " shards", len(sizes)), strict=True):
                shard, is_checked = row(name, members), name in before.unchecked
                if is_checked and before.shards[name].digest != _digest(older):
                    if not indexing.anew:
                        raise stale(store, name, "has changed since it was indexed")
                elif is_checked and not _has_block(before, name, members):
                    shard = shard._replace(notice=f"{shard.notice}\n{WAS_WRONG}".strip())
                first += [row(name, older)] if _digest(older) != shard.digest else []
                added.append(shard)
                met.update(member.class_name for member in members)
        finally:
            # Half of a fresh index would hide that the other half's shards have changed.
            if len(added) == len(sizes) or not indexing.anew:
                table.flush()
                os.fsync(table.fileno())
                final = partial.replace(partial.with_name(f"table-{content.hexdigest()[:24]}.bin"))
                index.shards |= {shard.name: shard._replace(table=final.name) for shard in added}
                index.first |= {shard.name: shard._replace(table=final.name) for shard in first}
                index.unchecked -= {shard.name for shard in added}
                vouched = set(index.classes) - index.unused if len(added) < len(index.shards) else set()
                index.classes, index.unused = list(numbers), numbers.keys() - met - vouched
                index.write()


def _digest(members: list[Member]) -> str:
    return hashlib.sha256(repr([member[2:4] for member in members]).encode()).hexdigest()[:24]


def _has_block(index: Index, name: str, members: list[Member]) -> bool:
    """Whether its table has these images and labels for that shard."""
    shard, block = index.shards[name], table_block(members, {one: number for number, one in enumerate(index.classes)})
    with suppress(FileNotFoundError):
        return shard.images == len(members) and index.store.read(shard.table, shard.table_start, len(block)) == block
    return shard.digest == _digest(members)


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
