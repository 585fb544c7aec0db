"""Writes and opens the folder in which `dinotrain curate` stores a selection."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.schema.data import NAMED_SOURCES, READING, SourceConfig
from dinotrain.data.errors import MissingData
from dinotrain.data.identity.record import REPLACED, Identity, identify
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.selection import INDEX_DTYPE, Selection, indices_file
from dinotrain.errors import UserError
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy.first_release import as_known
from dinotrain.legacy.selections import SelectionOfMisreadPool
from dinotrain.utils.files import parse_manifest, read_manifest, replacing, write_manifest
from dinotrain.utils.storage import is_url

FORMAT = 2
MANIFEST = "selection.json"
_KEYS_FILE = "selected.txt"
_GROUPS_FILE = "selected-groups.bin"
_GROUP_DTYPE = np.dtype("<i4")


def portable_path(path: str) -> str:
    """A form of `path` that means the same in any working directory."""
    if is_url(path) or path.startswith(NAMED_SOURCES):
        return path
    return str(Path(path).expanduser().absolute())


def write_selection(
    folder: Path, pool_path: str, pool: Source, chosen: np.ndarray, settings: SourceConfig | None = None
) -> None:
    """Stores the images `chosen` of `pool`, which is what `pool_path` opens with `settings`.

    The manifest is written last, so a folder that has one is complete.
    """
    chosen = np.unique(chosen).astype(INDEX_DTYPE)
    pool_fingerprint = _pool_fingerprint(folder, pool)
    digest = hashlib.sha256(pool_fingerprint.encode())
    digest.update(chosen.data)
    fingerprint = digest.hexdigest()

    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).unlink(missing_ok=True)
    with replacing(folder / _KEYS_FILE) as file:
        file.writelines(_key_line(pool.key(int(index))) for index in chosen)
    indices_path = folder / indices_file(fingerprint)
    with replacing(indices_path) as file:
        file.write(chosen.data)
    for older in set(_indices_files(folder)) - {indices_path}:
        older.unlink()

    content: dict[str, Any] = {
        "pool": portable_path(pool_path),
        "pool_fingerprint": pool_fingerprint,
        "images": len(chosen),
    }
    if settings and (settings.table or settings.group):
        content["groups"] = _write_groups(folder, pool, chosen)
    if settings:
        content["reading"] = {section: asdict(getattr(settings, section)) for section in READING}
    content["identity"] = identify(Selection(folder, pool, len(chosen), fingerprint)).as_json()
    content["quoted"] = True  # see `_key_line`
    content["fingerprint"] = fingerprint
    write_manifest(folder / MANIFEST, FORMAT, content)


def _pool_fingerprint(folder: Path, pool: Source) -> str:
    """Keeps an older release's fingerprint, so that a run goes on when the same images are selected again."""
    if (folder / MANIFEST).exists():
        stored = read_manifest(folder / MANIFEST, FORMAT)["pool_fingerprint"]
        if legacy.has_fingerprint(pool, stored):
            return stored
    return pool.fingerprint


def _key_line(key: str) -> bytes:
    """A key that holds a line break, or starts with a quote, is written as a JSON string."""
    needs_quotes = key.startswith('"') or key.splitlines() != [key]
    return os.fsencode(json.dumps(key) if needs_quotes else key) + b"\n"


def _write_groups(folder: Path, pool: Source, chosen: np.ndarray) -> dict[str, Any] | None:
    """Stores the pool's groups as numbers, since a selection keeps no table. Returns their entry for the manifest."""
    groups = pool.groups()
    if not groups:
        return None
    codes = groups.codes.astype(_GROUP_DTYPE)
    with replacing(folder / _GROUPS_FILE) as file:
        file.write(codes[chosen].data)
    grouping = hashlib.sha256(pool.fingerprint.encode() + codes.tobytes()).hexdigest()[:12]
    return {"count": len(groups.values), "grouping": grouping}


def remove_selection(folder: Path) -> None:
    """Deletes the selection's files, and then the folder if it is empty and is no link or mount point."""
    if not (folder / MANIFEST).exists():
        return
    for path in (folder / _KEYS_FILE, folder / _GROUPS_FILE, *_indices_files(folder), folder / MANIFEST):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _indices_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(r"indices-[0-9a-f]{12}\.bin", path.name)]


def read_selection(folder: Path, open_pool: Callable[[str, dict[str, Any]], Source], resumes: bool = False) -> Source:
    """`open_pool` takes the pool's path and the reader settings that the selection stored.

    A selection from files that an older release misread opens only for a run that `resumes`.
    """
    stored = parse_manifest((folder / MANIFEST).read_bytes(), str(folder / MANIFEST), FORMAT)
    pool = open_pool(stored["pool"], stored.get("reading", {}))
    misreading = None if Identity.stored_in(stored) else legacy.misread(pool)
    if misreading and resumes:
        return SelectionOfMisreadPool(folder, pool, _read_keys(folder, stored), stored)
    if misreading:
        raise UserError(
            f"{folder} was selected from {stored['pool']}, but {misreading}. Select again, into a new folder"
        )

    source = _select_from(folder, pool, stored)
    if stored.get("groups"):
        source.selected_groups = _read_groups(folder, stored["groups"], len(source))
        source.group_column = "group"
    if change := _first_change(source, stored):
        raise UserError(f"{folder} was selected from {stored['pool']}, but {change}. Restore them, or select again")
    return source


def _select_from(folder: Path, pool: Source, stored: dict[str, Any]) -> Source:
    def is_original_pool(source: Source) -> bool:
        return legacy.has_fingerprint(source, stored["pool_fingerprint"])

    notices = pool.notices  # without the notice of `as_known`, which is about runs
    pool = as_known(pool, is_original_pool)
    if not is_original_pool(pool):
        return _select_by_keys(folder, pool, stored)
    _check_size(folder / indices_file(stored["fingerprint"]), stored["images"] * INDEX_DTYPE.itemsize)
    source = Selection(folder, pool, stored["images"], stored["fingerprint"])
    source.notices = notices
    return source


def _select_by_keys(folder: Path, pool: Source, stored: dict[str, Any]) -> Source:
    """For a pool that has changed. When files join or leave a folder, the others' indices move, but not their keys."""
    changed = f"{stored['pool']} has changed since {folder} was selected from it"
    if not isinstance(pool, FileSource):
        error_type = MissingData if pool.gaps else UserError
        raise error_type(f"{changed}; restore it, or select again")
    keys = _read_keys(folder, stored)
    labels = {pool.key(index): pool.label(index) for index in range(len(pool))}
    if lost := [key for key in keys if key not in labels]:
        raise MissingData(f"{changed}, and lacks {lost[0]}")
    if len(keys) != stored["images"]:
        raise UserError(f"{changed}, and so has {_KEYS_FILE}")
    class_names = [*pool.classes, ""]  # the last is for UNLABELLED
    source = FileSource(pool.root, keys, [class_names[labels[key]] for key in keys])
    source.fingerprint = stored["fingerprint"]
    source.gaps = pool.gaps
    source.outage_rule = pool.outage_rule
    return source


def _first_change(source: Source, stored: dict[str, Any]) -> str | None:
    """A clause that says how the selected images have changed, if they have."""
    if identity := Identity.stored_in(stored):
        differences = identify(source).differences(identity)
        return differences[0].text if differences else None
    if "contents" in stored and stored["contents"] != legacy.sampled_contents(source):
        return REPLACED
    return None


def _read_keys(folder: Path, stored: dict[str, Any]) -> list[str]:
    lines = os.fsdecode((folder / _KEYS_FILE).read_bytes()).split("\n")[:-1]
    if not stored.get("quoted"):
        return lines
    try:
        return [json.loads(line) if line.startswith('"') else line for line in lines]
    except ValueError:  # a line was edited, and the caller will find that it names no image
        return lines


def _read_groups(folder: Path, entry: dict[str, Any], images: int) -> Column:
    """Two selections from one pool give a group the same name."""
    path = folder / _GROUPS_FILE
    _check_size(path, images * _GROUP_DTYPE.itemsize)
    names = [f"{entry['grouping']}-{code}" for code in range(entry["count"])]
    return Column(names, np.fromfile(path, _GROUP_DTYPE))


def _check_size(path: Path, size: int) -> None:
    if not path.exists() or path.stat().st_size != size:
        raise MissingData(f"{path} is missing or cut short")
