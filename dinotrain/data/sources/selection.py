"""A chosen part of another source. It copies no image."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from dinotrain.data.shards.storage import Store, is_url
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.errors import UserError
from dinotrain.runs.files import read_manifest, staging_path, write_manifest

FORMAT = 1
MANIFEST, _KEYS = "selection.json", "selected.txt"
_INDEX = np.dtype("<i8")


class Selection(Source):
    def __init__(self, folder: Path, pool: Source, images: int, fingerprint: str) -> None:
        self.pool, self._images, self.fingerprint = pool, images, fingerprint
        self.classes, self.notices, self._store = pool.classes, pool.notices, Store(str(folder))
        if pool.shard_starts is not None:
            self.shard_starts = np.array(
                np.memmap(folder / _indices_file(fingerprint), _INDEX, "r").searchsorted(pool.shard_starts)
            )

    def __len__(self) -> int:
        return self._images

    def key(self, index: int) -> str:
        return self.pool.key(self._in_pool(index))

    def label(self, index: int) -> int:
        return self.pool.label(self._in_pool(index))

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return self.pool.labels(map(self._in_pool, indices))

    def locate(self, index: int) -> str:
        return self.pool.locate(self._in_pool(index))

    def fetch(self, index: int) -> bytes:
        return self.pool.fetch(self._in_pool(index))

    def _in_pool(self, index: int) -> int:
        try:
            data = self._store.read(_indices_file(self.fingerprint), int(index) * _INDEX.itemsize, _INDEX.itemsize)
        except FileNotFoundError as error:
            raise UserError(f"the selection in {self._store.root} was replaced while it was in use") from error
        return int(np.frombuffer(data, _INDEX)[0])


def _indices_file(fingerprint: str) -> str:
    """Named by its content, so that a job never reads a newer selection in its place."""
    return f"indices-{fingerprint[:12]}.bin"


def portable_path(path: str) -> str:
    """The same from any working directory."""
    return path if is_url(path) or path.startswith("sample:") else str(Path(path).expanduser().absolute())


def write_selection(folder: Path, pool_path: str, pool: Source, chosen: np.ndarray) -> None:
    """`pool` is what `pool_path` opens. The manifest comes last, so a folder that has one is whole."""
    chosen = np.unique(chosen).astype(_INDEX)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).unlink(missing_ok=True)
    with (folder / _KEYS).open("wb") as file:
        file.writelines(os.fsencode(pool.key(int(index))) + b"\n" for index in chosen)
    content = {"pool": portable_path(pool_path), "pool_fingerprint": pool.fingerprint, "images": len(chosen)}
    fingerprint = hashlib.sha256(pool.fingerprint.encode())
    fingerprint.update(chosen.data)
    indices = folder / _indices_file(fingerprint.hexdigest())
    chosen.tofile(staging_path(indices))
    staging_path(indices).replace(indices)
    for older in set(folder.glob("indices-*.bin")) - {indices}:
        older.unlink()
    write_manifest(folder / MANIFEST, FORMAT, content | {"fingerprint": fingerprint.hexdigest()})


def read_selection(folder: Path, open_pool: Callable[[str], Source]) -> Source:
    stored = read_manifest(folder / MANIFEST, FORMAT)
    pool = open_pool(stored["pool"])
    if pool.fingerprint != stored["pool_fingerprint"]:
        return _by_keys(folder, pool, stored)
    indices = folder / _indices_file(stored["fingerprint"])
    if not indices.exists() or indices.stat().st_size != stored["images"] * _INDEX.itemsize:
        raise UserError(f"{indices} is missing or cut short")
    return Selection(folder, pool, stored["images"], stored["fingerprint"])


def _by_keys(folder: Path, pool: Source, stored: dict) -> Source:
    """Files keep their names when others join or leave their folder."""
    changed = f"{stored['pool']} has changed since {folder} was selected from it"
    if not isinstance(pool, FileSource):
        raise UserError(f"{changed}; restore it, or select again")
    keys = os.fsdecode((folder / _KEYS).read_bytes()).split("\n")[:-1]
    labels = {pool.key(index): pool.label(index) for index in range(len(pool))}
    if lost := [key for key in keys if key not in labels] or len(keys) != stored["images"]:
        raise UserError(f"{changed}, and {f'lacks {lost[0]}' if isinstance(lost, list) else f'so has {_KEYS}'}")
    source = FileSource(pool.root, keys, [[*pool.classes, ""][labels[key]] for key in keys])
    source.fingerprint = stored["fingerprint"]
    return source
