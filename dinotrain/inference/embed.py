"""`dinotrain embed`: chooses the features that the settings ask for, and writes them to a folder."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.inference import EmbedSettings
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import POOLED, POOLED_KEYS, Embeddings, save_array
from dinotrain.inference.embeddings.resume import open_for
from dinotrain.inference.embeddings.writing import write_embeddings
from dinotrain.inference.features import Inference, inference, say
from dinotrain.inference.pooling import mean_by_pool, pool_column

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
