"""Computes the features of a source on all ranks, and writes them shard by shard."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.data.folders.dinotrain_outputs import check_empty
from dinotrain.data.identity.images import stamps
from dinotrain.data.sources.base import Source
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.distributed.collectives import barrier
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import MANIFEST, STAMPS, Embeddings, save_array, shard_images
from dinotrain.inference.embeddings.resume import prepare_folder
from dinotrain.inference.features import Inference
from dinotrain.inference.pipeline import overlapped
from dinotrain.inference.views import Views
from dinotrain.runs.lock import lock_folder

# Maps normalised images to their features by kind, such as "cls". Each kind has one row for each image.
Extract = Callable[[Tensor], dict[str, Tensor]]


class _Batch(NamedTuple):
    views: Views
    metadata: dict[str, np.ndarray]  # The rows of a shard's files that hold no features, by kind.


def write_embeddings(
    run: Inference, source: Source, out: Path, images_per_shard: int, extract: Extract, options: dict[str, Any]
) -> Embeddings:
    """Writes the shards that `out` lacks. Every rank must call this.

    `options` are stored in the manifest, and a command that resumes the folder must give the same.
    """
    embeddings = Embeddings(out, math.ceil(len(source) / images_per_shard))
    with ExitStack() as locks:

        def lock_and_check_folder() -> None:
            if not (out / MANIFEST).exists():
                check_empty(out)
            locks.enter_context(lock_folder(out, key="out"))

        on_main_rank_patiently(lock_and_check_folder)
        pending = prepare_folder(run, source, embeddings, images_per_shard, options)
        if pending:
            _write_shards(run, source, embeddings, pending, images_per_shard, extract)
        barrier()
    if not any(embeddings.count(shard) for shard in range(embeddings.shards)):
        raise UserError(f"none of the images could be read, such as {embeddings.read('unreadable', 0)[0]}")
    return embeddings


@torch.no_grad()
def _write_shards(
    run: Inference, source: Source, embeddings: Embeddings, pending: list[int], images_per_shard: int, extract: Extract
) -> None:
    """Writes this rank's share of the `pending` shards."""
    shards = pending[run.world.rank :: run.world.size]
    # A shard is split into equal batches, because compiled blocks would pad a short one.
    shard_size = min(images_per_shard, len(source))
    batch_size = math.ceil(shard_size / math.ceil(shard_size / run.settings.batch))
    batches_per_shard = math.ceil(shard_size / batch_size)
    run.compile_if_worthwhile(len(source), batch_size)

    def read_batch(number: int) -> _Batch | None:
        """Returns None beyond the end of the last shard, which may be short."""
        shard = shards[number // batches_per_shard]
        start = number % batches_per_shard * batch_size
        indices = shard_images(shard, images_per_shard, len(source))[start : start + batch_size]
        return _read_batch(run, source, indices) if indices else None

    def encode_batch(batch: _Batch | None) -> dict[str, Tensor]:
        return {} if batch is None else run.encode(extract, batch.views.pixels)

    batches = run.load_each(read_batch, range(len(shards) * batches_per_shard), "embedding")
    results = overlapped(encode_batch, batches, run.device)
    for shard in shards:
        _save_shard(embeddings, shard, islice(results, batches_per_shard))


def _read_batch(run: Inference, source: Source, indices: range) -> _Batch:
    # The stamps are taken first, so that a file that changes while it is read counts as changed later.
    file_stamps = stamps(source, indices)
    views = run.viewing.read(source, indices)
    metadata = {
        "index": np.array(indices),
        "keys": np.array([source.key(index) for index in indices]),
        "labels": source.labels(indices),
        "files": views.files.numpy(),
        STAMPS: np.array(file_stamps, np.int64),
    }
    return _Batch(views, metadata)


def _save_shard(embeddings: Embeddings, shard: int, results: Iterable[tuple[_Batch | None, dict[str, Tensor]]]) -> None:
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    read_errors: list[str] = []
    for batch, features in results:
        if batch is None:
            continue
        readable = batch.views.readable.numpy()
        for kind, values in batch.metadata.items():
            parts[kind].append(values[readable])
        for kind, rows in features.items():
            parts[kind].append(rows.numpy()[readable])
        read_errors += batch.views.problems

    embeddings.path("unreadable", shard).unlink(missing_ok=True)
    if read_errors:
        save_array(embeddings.path("unreadable", shard), np.array(read_errors))
    # The `cls-` file marks the shard as complete, so it comes last.
    other_kinds = [kind for kind in parts if kind != "cls"]
    for kind in (*other_kinds, "cls"):
        save_array(embeddings.path(kind, shard), np.concatenate(parts[kind]))
