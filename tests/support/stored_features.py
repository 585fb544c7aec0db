"""Folders of features with chosen vectors, and the tables that `search` writes."""

import csv
import json

import numpy as np

from dinotrain.inference.embeddings.folder import MANIFEST, Embeddings


def write_features(folder, vectors, per_shard=8192):
    """Keeps the model of a manifest that `embed` has left in `folder`."""
    folder.mkdir(exist_ok=True)
    starts = range(0, len(vectors), per_shard)
    embeddings = Embeddings(folder, len(starts))
    for shard, start in enumerate(starts):
        ids = np.arange(start, min(start + per_shard, len(vectors)))
        arrays = {"index": ids, "keys": ids.astype("U7"), "labels": ids % 2, "files": np.stack([ids] * 3, 1)}
        for kind, array in (arrays | {"cls": vectors[ids]}).items():
            np.save(embeddings.path(kind, shard), array)
    manifest = {"format": 2, "model": "none", "weights": "", "image_size": 32, "classes": ["even", "odd"]}
    if (folder / MANIFEST).exists():
        manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"shards": len(starts)}))
    return folder


def read_hits(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
