"""The stored format of a shard index: a manifest with a row for each shard, and tables with a record for each image.

A shard's block in a table holds its records, then its keys. Tables are named by their content and never change, so
shards can join an index while jobs read it.
"""

import hashlib
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.data.errors import MissingData
from dinotrain.data.shards.scan import Member
from dinotrain.errors import UserError
from dinotrain.utils.files import write_manifest
from dinotrain.utils.storage import Store

FORMAT = 1
INDEX_FOLDER = "dinotrain-index"
MANIFEST = "index.json"
RECORD = struct.Struct("<QIIiQI")  # the fields of ImageRecord
_REMEDY = "Restore it; or, if that is meant, run `dinotrain index` again"


class ImageRecord(NamedTuple):
    offset: int  # of the image's bytes in its shard
    size: int
    checksum: int  # CRC-32
    label: int  # a position in the manifest's classes, or -1
    key_start: int  # from the start of the shard's block
    key_length: int


class Shard(NamedTuple):
    """A row of the manifest. The names and the order of the fields are stored."""

    name: str
    size: int
    images: int
    digest: str  # of its images' sizes and checksums
    table: str  # the file that holds its block
    table_start: int
    wrapper: str | None = None  # if folders give its classes: the path above those folders, such as `train/`
    notice: str = ""


@dataclass
class ShardIndex:
    store: Store  # the folder of the manifest and the tables
    shards: dict[str, Shard] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)  # in the order in which the scans met them
    unused_classes: set[str] = field(default_factory=set)  # these keep their numbers, but no image has them any more
    # See `legacy/shard_indexes.py`. Both are empty unless an earlier release began the index.
    first_release_shards: dict[str, Shard] = field(default_factory=dict)
    unchecked: set[str] = field(default_factory=set)

    @classmethod
    def from_manifest(cls, store: Store, stored: dict[str, Any]) -> "ShardIndex":
        return cls(
            store,
            shards=_parse_rows(stored["shards"]),
            classes=stored["classes"],
            unused_classes=set(stored["unused"]),
            first_release_shards=_parse_rows(stored["first_release_shards"]),
            unchecked=set(stored["unchecked"]),
        )

    def write(self) -> None:
        content = {
            "classes": self.classes,
            "columns": Shard._fields,
            "shards": list(self.shards.values()),
            "unused": sorted(self.unused_classes),
            "first_release_shards": list(self.first_release_shards.values()),
            "unchecked": sorted(self.unchecked),
        }
        write_manifest(Path(self.store.locate(MANIFEST)), FORMAT, content, indent=None)

    def class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}


def _parse_rows(rows: list[list[Any]]) -> dict[str, Shard]:
    shards = [Shard(*row) for row in rows]
    for shard in shards:
        # An index may come from a stranger, and must not make us read or write elsewhere.
        if ".." in shard.name.split("/") or "/" in shard.table or "/" in shard.digest:
            raise ValueError("it points outside its folder")
    return {shard.name: shard for shard in shards}


def table_block(members: list[Member], class_numbers: dict[str, int]) -> bytes:
    """A shard's block. New classes are added to `class_numbers`."""
    records = []
    keys = []
    key_start = len(members) * RECORD.size
    for member in members:
        label = class_numbers.setdefault(member.class_name, len(class_numbers)) if member.class_name else -1
        key = os.fsencode(member.key)
        records.append(RECORD.pack(member.offset, member.size, member.checksum, label, key_start, len(key)))
        keys.append(key)
        key_start += len(key)
    return b"".join(records + keys)


def digest_members(members: list[Member]) -> str:
    """The value of `Shard.digest`."""
    sizes_and_checksums = [(member.size, member.checksum) for member in members]
    return hashlib.sha256(repr(sizes_and_checksums).encode()).hexdigest()[:24]


def changed_shard_error(store: Store, name: str, problem: str) -> UserError:
    return UserError(f"the shard {store.locate(name)} {problem}. {_REMEDY}")


def missing_shard_error(store: Store, name: str) -> MissingData:
    return MissingData(f"the shard {store.locate(name)} is missing. {_REMEDY}")
