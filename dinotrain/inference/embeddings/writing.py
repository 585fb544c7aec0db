"""Computes the features of a source on all ranks, and writes them shard by shard."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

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
from dinotrain.inference.views import ReadImages, Views
from dinotrain.runs.lock import lock_folder

# Maps normalised images to their features by kind, such as "cls". Each kind has one row for each image.
Extract = Callable[[Tensor], dict[str, Tensor]]
Images = TypeVar("Images", bound=Views | ReadImages)


class ShardJob(ABC, Generic[Images]):
    """What is read and computed for each batch of a shard."""

    description: str  # of the progress bar
    compiles = True  # whether all batches have one shape, so that the blocks may be compiled

    def __init__(self, run: Inference, source: Source) -> None:
        self.run = run
        self.source = source

    @abstractmethod
    def read(self, indices: range) -> Images:
        """A loader worker calls this."""

    @abstractmethod
    def compute(self, indices: range, images: Images) -> dict[str, Tensor]:
        """Returns a tensor on the device for each kind of file, with a row for each image. One kind is "cls"."""

    def finish_shard(self) -> None:
        """Is called before a shard is marked as complete."""

    def is_intact(self, embeddings: Embeddings, shard: int) -> bool:
        """Whether the files that the job wrote beside a complete shard are still there."""
        return True


class _EmbeddingJob(ShardJob[Views]):
    description = "embedding"

    def __init__(self, run: Inference, source: Source, extract: Extract) -> None:
        super().__init__(run, source)
        self._extract = extract

    def read(self, indices: range) -> Views:
        return self.run.viewing.read(self.source, indices)

    def compute(self, indices: range, images: Views) -> dict[str, Tensor]:
        return self.run.encode(self._extract, images.pixels)


class _Batch(NamedTuple):
    indices: range
    images: Views | ReadImages
    metadata: dict[str, np.ndarray]  # The rows of a shard's files that hold no features, by kind.


def write_embeddings(
    run: Inference, source: Source, out: Path, images_per_shard: int, extract: Extract, options: dict[str, Any]
) -> Embeddings:
    """Writes the features that `extract` gives, as `write_shards` does."""
    return write_shards(_EmbeddingJob(run, source, extract), out, images_per_shard, options)


def write_shards(job: ShardJob, out: Path, images_per_shard: int, options: dict[str, Any]) -> Embeddings:
    """Writes the shards that `out` lacks. Every rank must call this.

    `options` are stored in the manifest, and a command that resumes the folder must give the same.
    """
    embeddings = Embeddings(out, math.ceil(len(job.source) / images_per_shard))
    with ExitStack() as locks:

        def lock_and_check_folder() -> None:
            if not (out / MANIFEST).exists():
                check_empty(out)
            locks.enter_context(lock_folder(out, key="out"))

        on_main_rank_patiently(lock_and_check_folder)
        outdated = prepare_folder(job.run, job.source, embeddings, images_per_shard, options)
        pending = on_main_rank_patiently(lambda: _with_damaged_shards(job, embeddings, outdated))
        if pending:
            _write_pending(job, embeddings, pending, images_per_shard)
        barrier()
    if not any(embeddings.count(shard) for shard in range(embeddings.shards)):
        raise UserError(f"none of the images could be read, such as {embeddings.read('unreadable', 0)[0]}")
    return embeddings


def _with_damaged_shards(job: ShardJob, embeddings: Embeddings, outdated: list[int]) -> list[int]:
    complete = set(range(embeddings.shards)).difference(outdated)
    damaged = [shard for shard in complete if not job.is_intact(embeddings, shard)]
    return sorted(outdated + damaged)


@torch.no_grad()
def _write_pending(job: ShardJob, embeddings: Embeddings, pending: list[int], images_per_shard: int) -> None:
    """Writes this rank's share of the `pending` shards."""
    run = job.run
    images = len(job.source)
    shards = pending[run.world.rank :: run.world.size]
    # A shard is split into equal batches, because compiled blocks would pad a short one.
    shard_size = min(images_per_shard, images)
    batch_size = math.ceil(shard_size / math.ceil(shard_size / run.settings.batch))
    batches_per_shard = math.ceil(shard_size / batch_size)
    if job.compiles:
        run.compile_if_worthwhile(images, batch_size)

    def read_batch(number: int) -> _Batch | None:
        """Returns None beyond the end of the last shard, which may be short."""
        shard = shards[number // batches_per_shard]
        start = number % batches_per_shard * batch_size
        indices = shard_images(shard, images_per_shard, images)[start : start + batch_size]
        return _read_batch(job, indices) if indices else None

    def compute_batch(batch: _Batch | None) -> dict[str, Tensor]:
        return {} if batch is None else job.compute(batch.indices, batch.images)

    batches = run.load_each(read_batch, range(len(shards) * batches_per_shard), job.description)
    results = overlapped(compute_batch, batches, run.device)
    for shard in shards:
        _save_shard(job, embeddings, shard, islice(results, batches_per_shard))


def _read_batch(job: ShardJob, indices: range) -> _Batch:
    source = job.source
    # The stamps are taken first, so that a file that changes while it is read counts as changed later.
    file_stamps = stamps(source, indices)
    images = job.read(indices)
    metadata = {
        "index": np.array(indices),
        "keys": np.array([source.key(index) for index in indices]),
        "labels": source.labels(indices),
        "files": images.files.numpy(),
        STAMPS: np.array(file_stamps, np.int64),
    }
    return _Batch(indices, images, metadata)


def _save_shard(
    job: ShardJob, embeddings: Embeddings, shard: int, results: Iterable[tuple[_Batch | None, dict[str, Tensor]]]
) -> None:
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    read_errors: list[str] = []
    for batch, features in results:
        if batch is None:
            continue
        readable = batch.images.readable.numpy()
        for kind, values in batch.metadata.items():
            parts[kind].append(values[readable])
        for kind, rows in features.items():
            parts[kind].append(rows.numpy()[readable])
        read_errors += batch.images.problems
    job.finish_shard()

    embeddings.path("unreadable", shard).unlink(missing_ok=True)
    if read_errors:
        save_array(embeddings.path("unreadable", shard), np.array(read_errors))
    # The `cls-` file marks the shard as complete, so it comes last.
    other_kinds = [kind for kind in parts if kind != "cls"]
    for kind in (*other_kinds, "cls"):
        save_array(embeddings.path(kind, shard), np.concatenate(parts[kind]))
