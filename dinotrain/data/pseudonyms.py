"""A pack's `groups.json`, by which a holdout keeps a slide or a patient whole. It holds pseudonyms, and no ids."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from dinotrain.data.identity.record import first_of_group
from dinotrain.data.sources.base import UNLABELLED, Column, Source, file_of
from dinotrain.data.sources.pack_groups import GROUPS
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.utils.storage import cache_root

FORMAT = 1
_KEY_FILE = "pseudonym.key"


def write_groups(source: Source, out: Path) -> None:
    if not (column := source.groups()):
        (out / GROUPS).unlink(missing_ok=True)
        return
    groups: dict[str, str] = {}
    for key, code in zip(source.keys(), column.codes.tolist(), strict=True):
        group = "" if code == UNLABELLED else column.values[code]
        if groups.setdefault(file_of(key), group) != group:
            groups[key] = group
    secret = _secret()
    pseudonyms = {name: hmac.digest(secret, os.fsencode(name), "sha256").hex()[:20] for name in _ids_among(groups)}
    hidden = {key: pseudonyms.get(group, group) for key, group in groups.items()}
    write_manifest(out / GROUPS, FORMAT, {"pseudonyms": True, "groups": hidden}, indent=None)


def holds_plain_ids(out: Path) -> bool:
    """As the packs of older releases do."""
    if not (out / GROUPS).exists():
        return False
    stored = read_manifest(out / GROUPS, FORMAT)
    return not stored.get("pseudonyms") and bool(_ids_among(stored["groups"]))


def has_same_groups(source: Source, out: Path) -> bool:
    """Whether the pack keeps the same images together as the source does, under whatever names."""
    groups = read_manifest(out / GROUPS, FORMAT)["groups"] if (out / GROUPS).exists() else {}
    packed = Column.of(groups.get(key, groups.get(file_of(key), "")) for key in source.keys())  # noqa: SIM118
    wanted = source.groups() or Column.none(len(source))
    return np.array_equal(first_of_group(packed.codes), first_of_group(wanted.codes))


def _ids_among(groups: dict[str, str]) -> set[str]:
    """A group that is named after one of the files, with or without brackets, tells no more than the keys do."""
    return {group for group in groups.values() if group and group.strip("()") not in groups}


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
