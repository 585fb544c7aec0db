"""From a folder, a file, a glob, a brace pattern or a URL to the shards that it means."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from braceexpand import braceexpand

from dinotrain.data.file_types import MissingData, files_below, is_stray
from dinotrain.errors import UserError
from dinotrain.utils.storage import Store, is_url
from dinotrain.utils.url_secrets import take_secret

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_SHARDS = 2_000_000
_WILD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Found:
    store: Store
    names: list[str] | None  # None where the server cannot list them, so that the index must
    covers: Callable[[str], bool]  # whether a shard that the index knows should be among them

    @classmethod
    def in_folder(cls, root: str, names: list[str] | None) -> "Found":
        return cls(Store(root), names, lambda name: True)


def is_shard(name: str) -> bool:
    return name.lower().endswith(".tar")


def is_pattern(path: str) -> bool:
    return bool(_WILD.search(path)) or "{" in path


def refuse_compressed(root: str, names: Iterable[str]) -> None:
    for name in names:
        if name.lower().endswith(COMPRESSED):
            raise UserError(f"{root}/{name} is compressed, and so cannot be read by offset; unpack it to a plain .tar")


def find_shards(path: str, given: str) -> Found:
    path = take_secret(path, was_stored=True)  # as the pool of an older selection
    root, pattern = _split(path)
    store = Store(root, named_by=path)
    if not pattern:
        return Found.in_folder(root, _listing(store))
    if not store.is_remote and Path(path).is_file():
        refuse_compressed(root, [pattern])
        return Found(store, [pattern], pattern.__eq__)
    try:
        patterns = list(itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError as error:
        raise MissingData(f"{given} does not exist, and as a pattern its braces do not match") from error
    if len(patterns) > MAX_SHARDS:
        raise UserError(f"{given} names more than {MAX_SHARDS:,} shards")
    refuse_compressed(root, patterns)
    if not all(is_shard(one) or one.endswith("*") for one in patterns):
        raise MissingData(f"{given} does not exist, and a pattern must name shards that end in .tar")
    if not any(map(_WILD.search, patterns)):
        return Found(store, patterns, set(patterns).__contains__)
    split = [one.split("/") for one in patterns]

    def covers(name: str) -> bool:
        return any(_matches(name.split("/"), parts) for parts in split)

    listed = _listing(store)
    return Found(store, listed and list(filter(covers, listed)), covers)


def _split(path: str) -> tuple[str, str]:
    """The deepest folder that needs no pattern, and the rest."""
    parts = path.split("/")
    first = 3 if is_url(path) else 0
    for depth in range(first, len(parts)):
        is_folder = not is_url(path) and Path("/".join(parts[: depth + 1]) or "/").is_dir()
        if not is_folder and (is_pattern(parts[depth]) or parts[depth].lower().endswith((".tar", *COMPRESSED))):
            return "/".join(parts[:depth]) or ("/" if depth else "."), "/".join(parts[depth:])
    return path, ""


def _listing(store: Store) -> list[str] | None:
    if store.protocol.startswith("http"):
        return None
    if store.is_remote:
        return [name for name in store.listing() if is_shard(name) and not any(map(is_stray, name.split("/")))]
    root = Path(store.root or "/")
    return list(filter(is_shard, files_below(root))) if root.is_dir() else []


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern if parts[1:] else pattern[1:])
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
