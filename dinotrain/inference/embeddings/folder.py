"""The files in a folder of features.

A shard is a set of `.npy` files, one of each kind, with a row for each readable image. Its `cls-` file is written
last, so a shard that has one is complete.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from dinotrain.data.identity.images import Seen
from dinotrain.utils.files import read_manifest, replacing

FORMAT = 2
MANIFEST = "embeddings.json"
POOLED = "pooled.npy"
POOLED_KEYS = "pooled_keys.npy"
STAMPS = ".stamps"  # The kind of file whose rows show cheaply whether an image's file has changed.
REDONE = "redone"  # A flag in the manifest: the features of an older release were replaced.


@dataclass(frozen=True)
class Embeddings:
    """Row r of a shard's files belongs to the image `index[r]` of the source. Unreadable images have no row."""

    folder: Path
    shards: int

    def path(self, kind: str, shard: int) -> Path:
        return self.folder / f"{kind}-{shard:06d}.npy"

    def read(self, kind: str, shard: int) -> np.ndarray:
        return np.load(self.path(kind, shard))

    def count(self, shard: int) -> int:
        return len(np.load(self.path("index", shard), mmap_mode="r"))

    def total_count(self) -> int:
        return sum(self.count(shard) for shard in range(self.shards))

    def is_complete(self, shard: int) -> bool:
        return self.path("cls", shard).exists()

    def mark_incomplete(self, shard: int) -> None:
        self.path("cls", shard).unlink(missing_ok=True)

    def recorded_files(self, shard: int) -> dict[int, Seen]:
        """Returns the digest and stamp that each image had when it was embedded. Older folders have no stamps."""
        indices = self.read("index", shard).tolist()
        digests = self.read("files", shard)[:, 0].tolist()
        has_stamps = self.path(STAMPS, shard).exists()
        stamps = self.read(STAMPS, shard).tolist() if has_stamps else [None] * len(indices)
        return {index: Seen(digest, stamp) for index, digest, stamp in zip(indices, digests, stamps, strict=True)}

    def identity(self) -> str:
        """Returns a digest that changes with any of the embedded images."""
        digest = hashlib.sha256()
        if manifest_in(self.folder).get(REDONE):
            digest.update(b"redone")
        for shard in range(self.shards):
            digest.update(self.read("index", shard).tobytes())
            digest.update(self.read("files", shard).tobytes())
        return digest.hexdigest()


def shard_images(shard: int, images_per_shard: int, images: int) -> range:
    """Returns the indices that belong to a shard, in a source of `images` images."""
    return range(shard * images_per_shard, min((shard + 1) * images_per_shard, images))


def manifest_in(out: Path) -> dict[str, Any]:
    """Returns the folder's manifest, or an empty dict if the folder is new."""
    if not (out / MANIFEST).exists():
        return {}
    return read_manifest(out / MANIFEST, FORMAT)


def save_array(path: Path, array: np.ndarray) -> None:
    """Writes a `.npy` file atomically."""
    with replacing(path) as file:
        # Given a real file, numpy writes to it in C, and loses the errno of a failure.
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
