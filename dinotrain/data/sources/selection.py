"""A chosen part of another source. It copies no image."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.schema.data import NAMED_SOURCES, READING, SourceConfig
from dinotrain.data.file_types import MissingData
from dinotrain.data.identity.files import Digest
from dinotrain.data.identity.record import REPLACED, Identity, identify
from dinotrain.data.sources.base import Column, Source, as_known
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.selection_groups import GROUPS_FILE, read_selected_groups, write_selected_groups
from dinotrain.errors import DataOutage, UserError
from dinotrain.legacy import fingerprints as legacy
from dinotrain.utils.files import parse_manifest, read_manifest, replacing, write_manifest
from dinotrain.utils.storage import Store, is_url

FORMAT = 2
MANIFEST, _KEYS = "selection.json", "selected.txt"
_INDEX = np.dtype("<i8")


class Selection(Source):
    def __init__(self, folder: Path, pool: Source, images: int, fingerprint: str) -> None:
        self.pool, self._images, self.fingerprint = pool, images, fingerprint
        self.classes, self.notices, self._store = pool.classes, pool.notices, Store(str(folder))
        self.has_files, self.gaps, self.plugin_names = pool.has_files, pool.gaps, pool.plugin_names
        self.group_column = pool.group_column
        self.is_serial = pool.is_serial
        if pool.shard_starts is not None:
            self.shard_starts = np.array(self.chosen().searchsorted(pool.shard_starts))

    @cached_property
    def corrections(self) -> Sequence[str]:  # type: ignore[override]
        return self.pool.corrections

    def __len__(self) -> int:
        return self._images

    def key(self, index: int) -> str:
        return self.pool.key(self._in_pool(index))

    def label(self, index: int) -> int:
        return self.pool.label(self._in_pool(index))

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return self.pool.labels(map(self._in_pool, indices))

    def metadata(self, index: int) -> dict[str, Any]:
        return self.pool.metadata(self._in_pool(index))

    def column_names(self) -> list[str]:
        return self.pool.column_names()

    def column(self, name: str) -> Column:
        if name == "group" and self.selected_groups:
            return self.selected_groups
        whole = self.pool.column(name)
        return whole._replace(codes=whole.codes[self.chosen()])

    def groups(self) -> Column | None:
        if self.selected_groups:
            return self.selected_groups
        whole = self.pool.groups()
        return whole._replace(codes=whole.codes[self.chosen()]) if whole else None

    def labelling(self) -> str:
        """Files may join the pool, and then it is the same as that of the files that were selected."""
        if not isinstance(self.pool, FileSource):
            return self.pool.labelling()
        labels = self.pool.labels(self.chosen()).astype(np.int32)
        return hashlib.sha256(super().labelling().encode() + labels.tobytes()).hexdigest()

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        if indices is not None:
            return self.pool.digests(self.chosen()[indices])
        return self.known_digests or self.pool.digests(self.chosen())

    def stamp(self, index: int) -> int:
        return self.pool.stamp(self._in_pool(index))

    def locate(self, index: int) -> str:
        return self.pool.locate(self._in_pool(index))

    def folders(self) -> list[Path]:
        return [Path(self._store.root), *self.pool.folders()]

    def file(self, index: int) -> str | None:
        return self.pool.file(self._in_pool(index))

    def fetch(self, index: int) -> bytes:
        return self.pool.fetch(self._in_pool(index))

    def chosen(self) -> np.ndarray:
        """Its images' indices in the pool."""
        return np.asarray(np.memmap(self._store.locate(_indices_file(self.fingerprint)), _INDEX, "r"))

    def _in_pool(self, index: int) -> int:
        try:
            data = self._store.read(_indices_file(self.fingerprint), int(index) * _INDEX.itemsize, _INDEX.itemsize)
        except FileNotFoundError as error:
            raise DataOutage(f"the selection in {self._store.root} went away, or was replaced while in use") from error
        return int(np.frombuffer(data, _INDEX)[0])


class _Corrected(Selection):
    """Of a pool that was misread then. It has those of its keys that are still images, whose indices may have moved."""

    def __init__(self, folder: Path, pool: Source, stored: dict) -> None:
        wanted = set(_selected_keys(folder, stored))
        self._chosen = np.flatnonzero([key in wanted for key in pool.keys()])  # noqa: SIM118
        if not len(self._chosen):
            raise UserError(f"{folder} was selected from {stored['pool']}, which has none of its images; select again")
        super().__init__(folder, pool, len(self._chosen), stored["fingerprint"])

    def chosen(self) -> np.ndarray:
        return self._chosen

    def _in_pool(self, index: int) -> int:
        return int(self._chosen[index])


def _indices_file(fingerprint: str) -> str:
    """Named by its content, so that a job never reads a newer selection in its place."""
    return f"indices-{fingerprint[:12]}.bin"


def portable_path(path: str) -> str:
    """The same from any working directory."""
    return path if is_url(path) or path.startswith(NAMED_SOURCES) else str(Path(path).expanduser().absolute())


def write_selection(
    folder: Path, pool_path: str, pool: Source, chosen: np.ndarray, settings: SourceConfig | None = None
) -> None:
    """`pool` is what `pool_path` opens. The manifest comes last, so a folder that has one is whole."""
    chosen = np.unique(chosen).astype(_INDEX)
    pool_fingerprint = _pool_fingerprint(folder, pool)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).unlink(missing_ok=True)
    with replacing(folder / _KEYS) as file:
        file.writelines(_line(pool.key(int(index))) for index in chosen)
    fingerprint = hashlib.sha256(pool_fingerprint.encode())
    fingerprint.update(chosen.data)
    indices = folder / _indices_file(fingerprint.hexdigest())
    with replacing(indices) as file:
        file.write(chosen.data)
    for older in set(_indices_files(folder)) - {indices}:
        older.unlink()
    content: dict[str, Any] = {
        "pool": portable_path(pool_path),
        "pool_fingerprint": pool_fingerprint,
        "images": len(chosen),
    }
    if settings and (settings.table or settings.group):
        content["groups"] = write_selected_groups(folder, pool, chosen)
    if settings:
        content["reading"] = {key: asdict(getattr(settings, key)) for key in READING}
    content["identity"] = identify(Selection(folder, pool, len(chosen), fingerprint.hexdigest())).as_json()
    write_manifest(folder / MANIFEST, FORMAT, content | {"quoted": True, "fingerprint": fingerprint.hexdigest()})


def _pool_fingerprint(folder: Path, pool: Source) -> str:
    """That of an older release is kept, so that a run goes on when the same images are selected again."""
    if (folder / MANIFEST).exists():
        stored = read_manifest(folder / MANIFEST, FORMAT)["pool_fingerprint"]
        if legacy.has_fingerprint(pool, stored):
            return stored
    return pool.fingerprint


def remove_selection(folder: Path) -> None:
    """Only its own files go, and the folder if it is a plain one that holds no others."""
    if (folder / MANIFEST).exists():
        for path in (folder / _KEYS, folder / GROUPS_FILE, *_indices_files(folder), folder / MANIFEST):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def _indices_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(r"indices-[0-9a-f]{12}\.bin", path.name)]


def _line(key: str) -> bytes:
    """A name that would not stay one line is written as a JSON string."""
    return os.fsencode(json.dumps(key) if key.startswith('"') or key.splitlines() != [key] else key) + b"\n"


def read_selection(folder: Path, open_pool: Callable[[str, dict[str, Any]], Source], resumes: bool = False) -> Source:
    """`open_pool` also takes the settings that the pool was read with.

    What an older release selected from files that it misread opens only for work that `resumes`.
    """
    stored = parse_manifest((folder / MANIFEST).read_bytes(), str(folder / MANIFEST), FORMAT)
    pool = open_pool(stored["pool"], stored.get("reading", {}))
    earlier = Identity.stored_in(stored)
    if not earlier and (misread := legacy.misread(pool)):
        if resumes:
            return _Corrected(folder, pool, stored)
        raise UserError(f"{folder} was selected from {stored['pool']}, but {misread}. Select again, into a new folder")

    def is_the_pool(source: Source) -> bool:
        return legacy.has_fingerprint(source, stored["pool_fingerprint"])

    notices, pool = pool.notices, as_known(pool, is_the_pool)
    if not is_the_pool(pool):
        source = _by_keys(folder, pool, stored)
    else:
        indices = folder / _indices_file(stored["fingerprint"])
        if not indices.exists() or indices.stat().st_size != stored["images"] * _INDEX.itemsize:
            raise MissingData(f"{indices} is missing or cut short")
        source = Selection(folder, pool, stored["images"], stored["fingerprint"])
        source.notices = notices
    if stored.get("groups"):
        source.selected_groups = read_selected_groups(folder, stored["groups"], len(source))
        source.group_column = "group"
    if earlier:
        changes = [difference.text for difference in identify(source).differences(earlier)]
    else:
        is_replaced = "contents" in stored and stored["contents"] != legacy.sampled_contents(source)
        changes = [REPLACED] if is_replaced else []
    if changes:
        raise UserError(f"{folder} was selected from {stored['pool']}, but {changes[0]}. Restore them, or select again")
    return source


def _selected_keys(folder: Path, stored: dict) -> list[str]:
    keys = os.fsdecode((folder / _KEYS).read_bytes()).split("\n")[:-1]
    with suppress(ValueError):  # an edited line names no image
        keys = [json.loads(key) if stored.get("quoted") and key.startswith('"') else key for key in keys]
    return keys


def _by_keys(folder: Path, pool: Source, stored: dict) -> Source:
    """Files keep their names when others join or leave their folder."""
    changed = f"{stored['pool']} has changed since {folder} was selected from it"
    if not isinstance(pool, FileSource):
        raise (MissingData if pool.gaps else UserError)(f"{changed}; restore it, or select again")
    keys = _selected_keys(folder, stored)
    labels = {pool.key(index): pool.label(index) for index in range(len(pool))}
    if lost := [key for key in keys if key not in labels]:
        raise MissingData(f"{changed}, and lacks {lost[0]}")
    if len(keys) != stored["images"]:
        raise UserError(f"{changed}, and so has {_KEYS}")
    source = FileSource(pool.root, keys, [[*pool.classes, ""][labels[key]] for key in keys])
    source.fingerprint, source.gaps = stored["fingerprint"], pool.gaps
    source.absent, source.knows_links = pool.absent, pool.knows_links
    return source
