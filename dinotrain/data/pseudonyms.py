"""The pseudonyms that a pack has in place of patients' ids: in its names, and in `groups.json`, by which a holdout
keeps a slide or a patient whole."""

import hmac
import os
import secrets
import tempfile
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.identity.record import first_of_group
from dinotrain.data.sources.base import UNLABELLED, Column, Source, file_of
from dinotrain.data.sources.origins import origins_of
from dinotrain.data.sources.pack_groups import GROUPS, is_named_by_file
from dinotrain.data.sources.patients import joined_groups
from dinotrain.data.sources.stated_patients import stated_patients
from dinotrain.utils.cache import cache_root
from dinotrain.utils.files import read_manifest, write_manifest

FORMAT = 1
_KEY_FILE = "pseudonym.key"


def _secret() -> bytes:
    """It stays in the cache, so that a patient has one pseudonym in all of a user's packs, and nobody else can tell
    whose it is. Where the cache cannot be written, each pack has a secret of its own."""
    path = cache_root() / _KEY_FILE
    secret = secrets.token_bytes(32)
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:  # which only its owner can read
            file.write(secret)
            file.flush()
            os.fsync(file.fileno())
            path.hardlink_to(file.name)  # fails if there is one already
    with suppress(OSError):
        return path.read_bytes()
    return secret


@dataclass(frozen=True)
class Pseudonyms:
    names: Set[str] = frozenset()  # of the files and folders that get one
    classes: Set[str] = frozenset()
    secret: bytes = field(default_factory=_secret, repr=False)

    def of(self, name: str) -> str:
        return hmac.digest(self.secret, os.fsencode(name), "sha256").hex()[:20]

    def in_path(self, path: str) -> str:
        """It may be a key that goes on with a place in the file."""
        if not self.names:
            return path
        file = file_of(path)
        parts = [self.of(name) if name in self.names else name for name in file.split("/")]
        return "/".join(parts) + path.removeprefix(file)

    def of_class(self, name: str) -> str:
        return self.of(name) if name in self.classes else name

    def mark(self) -> str | None:
        """Shards with the same mark give a patient the same name. None if they keep all names."""
        return self.of("") if self.names or self.classes else None


def write_groups(source: Source, out: Path, pseudonyms: Pseudonyms) -> None:
    if not (column := _groups_to_keep(source)):
        (out / GROUPS).unlink(missing_ok=True)
        return
    groups: dict[str, str] = {}
    for key, code in zip(map(pseudonyms.in_path, source.keys()), column.codes.tolist(), strict=True):
        group = "" if code == UNLABELLED else column.values[code]
        if groups.setdefault(file_of(key), group) != group:
            groups[key] = group
    replacements = {name: pseudonyms.of(name) for name in _ids_among(groups)}
    hidden = {key: replacements.get(group, group) for key, group in groups.items()}
    write_manifest(out / GROUPS, FORMAT, {"pseudonyms": True, "groups": hidden}, indent=None)


def parts_a_group(source: Source, out: Path) -> bool:
    """Whether the source separates images that an older pack keeps together."""
    packed, wanted = _packed_and_wanted(source, out)
    return not np.array_equal(wanted, wanted[packed])


def has_outdated_groups(source: Source, out: Path) -> bool:
    """Whether an older pack has plain ids, or lacks groups that the source has today."""
    stored = _stored(out)
    if not stored.get("pseudonyms") and _ids_among(stored["groups"]):
        return True
    return not np.array_equal(*_packed_and_wanted(source, out))


def _stored(out: Path) -> dict[str, Any]:
    return read_manifest(out / GROUPS, FORMAT) if (out / GROUPS).exists() else {"groups": {}}


def _packed_and_wanted(source: Source, out: Path) -> tuple[np.ndarray, np.ndarray]:
    """For each image the first of its group, in a pack that has kept all names and in the source."""
    groups = _stored(out)["groups"]
    packed = Column.of(groups.get(key, groups.get(file_of(key), "")) for key in source.keys())  # noqa: SIM118
    wanted = _groups_to_keep(source) or Column.none(len(source))
    return first_of_group(packed.codes), first_of_group(wanted.codes)


def _groups_to_keep(source: Source) -> Column | None:
    """A pack gives no metadata, so the patients that a dataset or a shard's JSON names become groups."""
    if source.group_column == "image":
        return None
    patients = stated_patients(origins_of(source, np.arange(len(source))), len(source))
    columns = [column for column in (source.groups(), patients) if column]
    return joined_groups(columns) if columns else None


def _ids_among(groups: dict[str, str]) -> set[str]:
    """A group that is named after its file tells no more than the keys do."""
    return {group for key, group in groups.items() if group and not is_named_by_file(group, key)}
