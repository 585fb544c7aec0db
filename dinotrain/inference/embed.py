"""`dinotrain embed`: chooses the features that the settings ask for, and writes them to a folder."""

from collections.abc import Callable
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from dinotrain.config.reading import Reading
from dinotrain.config.schema.inference import EmbedSettings
from dinotrain.data.decode.images import decode
from dinotrain.data.folders.dinotrain_outputs import check_empty
from dinotrain.data.identity.images import Seen
from dinotrain.data.identity.images import changed_images
from dinotrain.data.identity.images import stamps
from dinotrain.data.identity.record import Identity
from dinotrain.data.identity.record import digest_labels
from dinotrain.data.identity.record import identify
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.distributed.collectives import barrier
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.embeddings.folder import POOLED
from dinotrain.inference.embeddings.folder import POOLED_KEYS
from dinotrain.inference.embeddings.folder import save_array
from dinotrain.inference.embeddings.resume import open_for
from dinotrain.inference.embeddings.writing import write_embeddings
from dinotrain.inference.features import Inference
from dinotrain.inference.features import inference
from dinotrain.inference.features import say
from dinotrain.inference.passes import overlapped
from dinotrain.inference.pooling import mean_by_pool
from dinotrain.inference.pooling import pool_column
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy.fingerprints import content_id as content_id
from dinotrain.legacy.first_release import as_known
from dinotrain.legacy.results import overshoots
from dinotrain.runs.lock import claim
from dinotrain.utils.files import read_manifest
from dinotrain.utils.files import replacing
from dinotrain.utils.files import write_manifest
from pathlib import Path
from torch import Tensor
from types import SimpleNamespace
from typing import Any
from typing import NamedTuple
import hashlib
import itertools
import math
import numpy as np
import os
import torch

_MAX_SHARD_IMAGES = 8192
_MAX_SHARD_BYTES = 256 << 20


def embed(settings: EmbedSettings) -> None:
    with inference(settings) as run:
        out = Path(settings.out).expanduser()
        source = open_for(run, out)
        blocks = run.stored.spec.blocks
        if any(not -blocks <= layer < blocks for layer in settings.layers):
            raise UserError(f"layers={settings.layers} must be among this model's blocks, 0 to {blocks - 1}")
        pools = pool_column(source, settings.pool, np.arange(len(source))) if settings.pool else None

        layers = sorted({layer % blocks for layer in settings.layers})
        embeddings = embed_features(
            run, source, out, settings.patches, settings.dtype, settings.images_per_shard, layers, settings.maps
        )
        if pools:
            on_main_rank_patiently(lambda: _write_pooled(embeddings, pools))

        count = embeddings.total_count()
        summary = f"the features of {count:,} images are in {embeddings.shards:,} shards in {embeddings.folder}"
        if count < len(source):
            summary += f"; {len(source) - count:,} were unreadable (unreadable-*.npy)"
        say(summary)


def embed_features(
    run: Inference,
    source: Source,
    out: Path,
    patches: bool = False,
    dtype: str = "float32",
    per_shard: int | None = None,
    layers: Sequence[int] = (),
    maps: bool = False,
) -> Embeddings:
    """Writes the backbone's features of `source`. The options are those of `EmbedSettings`."""

    def extract(images: Tensor) -> dict[str, Tensor]:
        features = run.backbone(images)._asdict() if patches else {"cls": run.cls(images)}
        if maps:
            side = math.isqrt(features["patches"].shape[1])
            features["patches"] = features["patches"].mT.unflatten(2, (side, -1))
        if layers:
            for layer, output in zip(layers, run.backbone.intermediate(images, layers, maps), strict=True):
                features[f"layer{layer}_cls"] = output.cls
                if patches:
                    features[f"layer{layer}_patches"] = output.patches
        return {kind: rows.to(getattr(torch, dtype)) for kind, rows in features.items()}

    per_shard = per_shard or _default_images_per_shard(run, patches, len(layers))
    options = {"patches": patches, "dtype": dtype, "layers": list(layers) or None, "maps": maps or None}
    return write_embeddings(run, source, out, per_shard, extract, options)


def _default_images_per_shard(run: Inference, patches: bool, extra_layers: int) -> int:
    spec = run.stored.spec
    tokens = 1
    if patches:
        tokens += (run.viewing.size // spec.patch_size) ** 2
    bytes_per_image = 4 * spec.dim * tokens * (1 + extra_layers)
    return max(min(_MAX_SHARD_BYTES // bytes_per_image, _MAX_SHARD_IMAGES), 1)


def _write_pooled(embeddings: Embeddings, pools: Column) -> None:
    dim = embeddings.read("cls", 0).shape[1]
    shards = (
        (pools.codes[embeddings.read("index", shard)], embeddings.read("cls", shard))
        for shard in range(embeddings.shards)
    )
    codes, means = mean_by_pool(shards, len(pools.values), dim)
    save_array(embeddings.folder / POOLED_KEYS, np.array(pools.values)[codes])
    save_array(embeddings.folder / POOLED, means.astype(np.float32))
