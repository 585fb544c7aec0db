"""Loads a folder of features into memory, for users' own programs."""

from typing import NamedTuple

import numpy as np

from dinotrain.errors import UserError
from dinotrain.inference.embeddings.finished import METADATA_KINDS, FinishedFeatures, open_features
from dinotrain.inference.embeddings.folder import STAMPS

_NOT_FEATURES = (*METADATA_KINDS, STAMPS, "unreadable")


class LoadedFeatures(NamedTuple):
    """One row for each readable image, in the order of the source."""

    features: np.ndarray  # [N, ...], in the data type that was stored
    keys: list[str]
    labels: np.ndarray  # [N]: a position in `classes`, or -1 for an image without a class
    classes: list[str]


def load_features(path: str, kind: str = "cls") -> LoadedFeatures:
    """Reads the `out` folder of `embed`. `kind` is the start of its files' names, such as "cls" or "patches"."""
    stored = open_features(path, path)
    kinds = _feature_kinds(stored)
    if kind not in kinds:
        raise UserError(f"{path} has no features of the kind {kind!r}; it has {', '.join(kinds)}")
    stored.check_kind(kind)

    keys = []
    for shard in range(stored.embeddings.shards):
        keys += stored.embeddings.read("keys", shard).tolist()
    return LoadedFeatures(_read_all(stored, kind), keys, _read_all(stored, "labels"), stored.manifest["classes"])


def _feature_kinds(stored: FinishedFeatures) -> list[str]:
    pattern = stored.embeddings.path("*", 0).name
    kinds = [path.name.rpartition("-")[0] for path in stored.embeddings.folder.glob(pattern)]
    return sorted(kind for kind in kinds if kind not in _NOT_FEATURES)


def _read_all(stored: FinishedFeatures, kind: str) -> np.ndarray:
    """Fills one array shard by shard, so that the features are never in memory twice."""
    first_row = stored.read(kind, 0, 1)
    rows = np.empty((len(stored), *first_row.shape[1:]), first_row.dtype)
    for shard in range(stored.embeddings.shards):
        rows[stored.starts[shard] : stored.starts[shard + 1]] = stored.embeddings.read(kind, shard)
    return rows
