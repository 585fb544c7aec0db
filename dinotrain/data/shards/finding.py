"""Finds the shards that a folder, a file, a glob, a brace pattern or a URL names."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from braceexpand import braceexpand

from dinotrain.data.errors import MissingData
from dinotrain.data.file_types import is_stray
from dinotrain.data.folders.listing import files_below
from dinotrain.errors import UserError
from dinotrain.utils.storage import Store, is_url
from dinotrain.utils.url_secrets import take_secret

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_SHARDS = 2_000_000
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class FoundShards:
    store: Store
    names: list[str] | None  # None for a web server, which cannot be listed; the index then gives the names
    covers: Callable[[str], bool]  # whether a shard that the index knows should be among them

    @classmethod
    def in_folder(cls, root: str, names: list[str] | None) -> "FoundShards":
        return cls(Store(root), names, lambda name: True)


def is_shard(name: str) -> bool:
    return name.lower().endswith(".tar")


def is_pattern(path: str) -> bool:
    return bool(_WILDCARD.search(path)) or "{" in path


def refuse_compressed(root: str, names: Iterable[str]) -> None:
    for name in names:
        if name.lower().endswith(COMPRESSED):
            raise UserError(f"{root}/{name} is compressed, and so cannot be read by offset; unpack it to a plain .tar")


def find_shards(path: str, given: str) -> FoundShards:
    path = take_secret(path, was_stored=True)  # an older selection may have stored its pool's URL with a token
    root, pattern = _split_at_pattern(path)
    store = Store(root, named_by=path)
    if not pattern:
        return FoundShards.in_folder(root, _list_shards(store))
    if not store.is_remote and Path(path).is_file():
        refuse_compressed(root, [pattern])
        return FoundShards(store, [pattern], lambda name: name == pattern)
    patterns = _expand_braces(root, pattern, given)
    if not any(map(_WILDCARD.search, patterns)):
        return FoundShards(store, patterns, set(patterns).__contains__)
    split_patterns = [expanded.split("/") for expanded in patterns]

    def covers(name: str) -> bool:
        return any(_matches(name.split("/"), parts) for parts in split_patterns)

    names = _list_shards(store)
    return FoundShards(store, None if names is None else list(filter(covers, names)), covers)


def _expand_braces(root: str, pattern: str, given: str) -> list[str]:
    try:
        patterns = list(itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError as error:
        raise MissingData(f"{given} does not exist, and as a pattern its braces do not match") from error
    if len(patterns) > MAX_SHARDS:
        raise UserError(f"{given} names more than {MAX_SHARDS:,} shards")
    refuse_compressed(root, patterns)
    if not all(is_shard(expanded) or expanded.endswith("*") for expanded in patterns):
        raise MissingData(f"{given} does not exist, and a pattern must name shards that end in .tar")
    return patterns


def _split_at_pattern(path: str) -> tuple[str, str]:
    """Splits `path` into the deepest folder that needs no pattern, and the rest."""
    parts = path.split("/")
    first_depth = 3 if is_url(path) else 0  # a URL starts with its scheme, an empty part and its host
    for depth in range(first_depth, len(parts)):
        if not is_url(path) and Path("/".join(parts[: depth + 1]) or "/").is_dir():
            continue
        if is_pattern(parts[depth]) or parts[depth].lower().endswith((".tar", *COMPRESSED)):
            if depth == 0:
                return ".", path
            return "/".join(parts[:depth]) or "/", "/".join(parts[depth:])
    return path, ""


def _list_shards(store: Store) -> list[str] | None:
    if store.protocol.startswith("http"):
        return None
    if store.is_remote:
        return [name for name in store.listing() if is_shard(name) and not any(map(is_stray, name.split("/")))]
    root = Path(store.root or "/")
    return list(filter(is_shard, files_below(root))) if root.is_dir() else []


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Matches a path against a glob, part by part. `**` stands for any number of parts."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern if parts[1:] else pattern[1:])
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
