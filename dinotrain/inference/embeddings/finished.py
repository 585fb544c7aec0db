"""Opens a finished folder of features for reading, and refuses anything else."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import MANIFEST, Embeddings, manifest_in

METADATA_KINDS = ("index", "keys", "labels", "files")
_MANIFEST_ENTRIES = {"model": str, "weights": str, "image_size": int, "shards": int, "classes": list}


@dataclass(frozen=True)
class FinishedFeatures:
    """The rows of all shards, numbered from 0. Unreadable images have no row, so a row is not an image's index."""

    given: str  # how the user named the folder, for messages
    manifest: dict[str, Any]
    embeddings: Embeddings
    starts: np.ndarray  # [shards + 1]: the first row of each shard, and then the number of rows

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, kind: str, start: int, stop: int) -> np.ndarray:
        """Returns consecutive rows. Of each shard, only those are read."""
        first_shard, last_shard = self._shards_of(np.array([start, stop - 1])).tolist()
        parts = []
        for shard in range(first_shard, last_shard + 1):
            offset = self.starts[shard]
            parts.append(self._map(kind, shard)[max(start - offset, 0) : stop - offset])
        return np.concatenate(parts)

    def look_up(self, kind: str, rows: np.ndarray) -> np.ndarray:
        """Returns the values of any `rows`, in the shape of `rows`."""
        distinct, places = np.unique(rows, return_inverse=True)
        shards, firsts = np.unique(self._shards_of(distinct), return_index=True)
        parts = []
        for shard, shard_rows in zip(shards.tolist(), np.split(distinct, firsts[1:]), strict=True):
            parts.append(self._map(kind, shard)[shard_rows - self.starts[shard]])
        return np.concatenate(parts)[places.reshape(rows.shape)]

    def check_kind(self, kind: str) -> None:
        """Refuses a file of this kind that is cut short, or that does not fit the others."""
        row_shape = self._map(kind, 0).shape[1:]
        for shard, count in enumerate(np.diff(self.starts).tolist()):
            if self._map(kind, shard).shape != (count, *row_shape):
                raise _damaged(self.given, self.embeddings, kind, shard)

    def _shards_of(self, rows: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(rows, "right") - 1

    def _map(self, kind: str, shard: int) -> np.ndarray:
        return _map_file(self.given, self.embeddings, kind, shard)


def holds_features(path: str) -> bool:
    return os.path.isfile(Path(path).expanduser() / MANIFEST)  # noqa: PTH113 (never raises)


def open_features(path: str, given: str) -> FinishedFeatures:
    """Checks the manifest and the size of each file, and reads no features. Messages call the folder `given`."""
    folder = Path(path).expanduser()
    manifest = _checked_manifest(folder, given)
    embeddings = Embeddings(folder, manifest["shards"])
    shards = range(embeddings.shards)
    _check_complete(given, embeddings, shards)

    counts = [len(_map_file(given, embeddings, "index", shard)) for shard in shards]
    if not any(counts):
        raise UserError(f"{given} holds no features, because none of its images could be read")
    features = FinishedFeatures(given, manifest, embeddings, np.cumsum([0, *counts]))
    for kind in (*METADATA_KINDS, "cls"):
        features.check_kind(kind)
    return features


def _checked_manifest(folder: Path, given: str) -> dict[str, Any]:
    if not folder.exists():
        raise UserError(f"{given} does not exist; give the `out` folder of `dinotrain embed`")
    if not (folder / MANIFEST).is_file():
        raise UserError(
            f"{given} is not a folder of features, since it has no {MANIFEST}; run `dinotrain embed` on the images, "
            "and give its `out` folder"
        )
    manifest = manifest_in(folder)
    for name, kind in _MANIFEST_ENTRIES.items():
        if not isinstance(manifest.get(name), kind):
            raise UserError(f"{folder / MANIFEST} is damaged: it has no valid {name!r}")
    return manifest


def _check_complete(given: str, embeddings: Embeddings, shards: Sequence[int]) -> None:
    missing = [shard for shard in shards if not embeddings.is_complete(shard)]
    if missing:
        raise UserError(
            f"{given} is unfinished: it lacks {len(missing):,} of its {len(shards):,} shards. Run the same "
            "`dinotrain embed` again to finish it"
        )


def _map_file(given: str, embeddings: Embeddings, kind: str, shard: int) -> np.ndarray:
    try:
        rows = np.lib.format.open_memmap(embeddings.path(kind, shard), "r")
    except (FileNotFoundError, ValueError) as error:
        raise _damaged(given, embeddings, kind, shard) from error
    if not rows.ndim:
        raise _damaged(given, embeddings, kind, shard)
    return rows


def _damaged(given: str, embeddings: Embeddings, kind: str, shard: int) -> UserError:
    return UserError(
        f"{given}: {embeddings.path(kind, shard).name} is missing or damaged. Delete "
        f"{embeddings.path('cls', shard).name} there, and run the same `dinotrain embed` again to rewrite that shard"
    )
