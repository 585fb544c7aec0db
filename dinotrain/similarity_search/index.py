"""Builds, stores and finds the index of a pool: a copy of its CLS features, sorted into cells of similar ones."""

import math
import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from dinotrain.curate.cells import Cells, partition
from dinotrain.curate.vectors import Vectors, as_rows, at_unit_length
from dinotrain.curate.work import Work
from dinotrain.data.identity.files import digest_files
from dinotrain.data.identity.record import digest_values
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.errors import UserError, warning
from dinotrain.inference.embeddings.exact_search import ROWS_PER_PART, read_part
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.inference.features import say
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.cache import cache_folder, make_private
from dinotrain.utils.files import read_manifest, remove_folder, write_manifest

FORMAT = 1
FOLDER = "search-index"
MANIFEST = "index.json"
_STAGE = "cells"
_CELL_SIZE = 4096
_SEED = 0


def open_index(pool: FinishedFeatures, device: torch.device) -> Cells | None:
    """Returns the pool's index, and builds it if none is stored. Every rank must call this.

    If it cannot be built, this says why and returns None, because the pool can still be searched exactly.
    """
    digest = on_main_rank_patiently(lambda: _digest_features(pool))
    in_pool = Work(pool.embeddings.folder / FOLDER, _SEED, device)
    in_cache = Work(cache_folder("search", str(pool.embeddings.folder)), _SEED, device)
    for work in (in_pool, in_cache):
        if cells := _open_on_all_ranks(work.stage_folder(_STAGE, FORMAT, digest)):
            say(f"using the index in {work.folder}")
            return cells

    try:
        with ExitStack() as locks:
            folder = on_main_rank(lambda: _lock_first_writable(in_pool.folder, in_cache.folder, locks))
            _check_shared(folder)
            return _build(pool, Work(folder, _SEED, device), digest)
    except (UserError, OSError) as error:
        say(warning(f"searching exactly, which is slower, because no index could be built: {error}"))
        return None


def _digest_features(pool: FinishedFeatures) -> str:
    """Returns a digest that changes with the features, and that a copy of the folder shares.

    A file's hash is cached until the file changes. Very large folders are only sampled, so the digest also covers
    the bytes of every embedded image.
    """
    embeddings = pool.embeddings
    files = [str(embeddings.path("cls", shard)) for shard in range(embeddings.shards)]
    return digest_values(pool.manifest["weights"], embeddings.identity(), digest_files(files).contents)


def _open_on_all_ranks(folder: Path) -> Cells | None:
    """A machine's cache may hold an index that the other machines of the job lack."""
    cells = _open_finished(folder)
    return cells if all(on_all_ranks(lambda: cells is not None)) else None


def _open_finished(folder: Path) -> Cells | None:
    """Returns None if the index is missing, unfinished or damaged."""
    try:
        read_manifest(folder / MANIFEST, FORMAT)
        cells = Cells.open(folder)
    except (UserError, OSError, ValueError):
        return None
    return cells


def _lock_first_writable(in_pool: Path, in_cache: Path, locks: ExitStack) -> Path:
    try:
        locks.enter_context(lock_folder(in_pool, key="index"))
    except OSError:
        make_private(in_cache)  # The pool may be one that others must not read.
        locks.enter_context(lock_folder(in_cache, key="index"))
        return in_cache
    return in_pool


def _check_shared(folder: Path) -> None:
    """The ranks build the index together, so each must see a file that the main rank has just written."""
    marker = folder / f".shared-{on_main_rank(lambda: secrets.token_hex(8))}"
    on_main_rank(marker.touch)
    is_shared = all(on_all_ranks(marker.exists))
    on_main_rank(marker.unlink)
    if not is_shared:
        raise UserError(f"not all ranks see {folder}; set DINOTRAIN_CACHE to a folder that they share")


def _build(pool: FinishedFeatures, work: Work, digest: str) -> Cells:
    """Continues a build that was interrupted. The indexes of other features in `work` are deleted."""
    folder = work.stage_folder(_STAGE, FORMAT, digest)
    if cells := _open_on_all_ranks(folder):  # Another job finished it before this one took the lock.
        return cells

    def remove_if_damaged() -> None:
        if (folder / MANIFEST).exists():
            remove_folder(folder)

    say(f"building an index of {len(pool):,} images in {work.folder}; later searches use it too")
    on_main_rank(remove_if_damaged)
    stage = work.stage(_STAGE, FORMAT, digest)
    try:
        cells = partition(stage, _unit_vectors(pool), _CELL_SIZE)
        on_main_rank_patiently(cells.check_complete)
    except (UserError, OSError):
        # What is left would keep a full disk full, or fail the next build in the same way.
        on_main_rank(lambda: shutil.rmtree(folder, ignore_errors=True))
        raise
    content = {"features": digest, "images": len(pool), "cells": len(cells)}
    on_main_rank(lambda: write_manifest(folder / MANIFEST, FORMAT, content))
    return cells


def _unit_vectors(pool: FinishedFeatures) -> Vectors:
    """The ids are the pool's rows."""

    def read(part: int) -> np.ndarray:
        rows, vectors = read_part(pool, part * ROWS_PER_PART)
        return as_rows(rows, at_unit_length(vectors))

    return Vectors(math.ceil(len(pool) / ROWS_PER_PART), read, len(pool))
