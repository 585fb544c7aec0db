"""Measures the time, memory and recall of curation's stages on synthetic vectors. Each runs in a new process.

example:
  python -m benchmarks.speed.curation 100000 1000000 --out bench-curation.json
"""

import argparse
import json
import math
import multiprocessing
import re
import shlex
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.config.schema.curation import BalanceConfig, DuplicatesConfig, RetrievalConfig, SearchConfig
from dinotrain.curate.balance import balance
from dinotrain.curate.duplicates import find_duplicates
from dinotrain.curate.retrieve import retrieve
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Work
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.search import keep_best, nearest

DIM = 64
TOPICS = 1000
SEEDS = 1000  # the images whose neighbours are retrieved
PER_SHARD = 8192
NEIGHBOURS = 4


def write_vectors(folder: Path, count: int, seed: int) -> Embeddings:
    """Topics whose sizes fall as 1 / rank and that overlap; one vector in fifty is a near copy of its predecessor."""
    folder.mkdir()
    topics = np.random.default_rng(0).normal(size=(TOPICS, DIM))
    shares = 1 / np.arange(1, TOPICS + 1)
    rng = np.random.default_rng(seed)
    embeddings = Embeddings(folder, math.ceil(count / PER_SHARD))
    for shard in range(embeddings.shards):
        ids = np.arange(shard * PER_SHARD, min((shard + 1) * PER_SHARD, count))
        vectors = topics[rng.choice(TOPICS, len(ids), p=shares / shares.sum())] + rng.normal(size=(len(ids), DIM))
        vectors[1::50] = vectors[:-1:50] + 0.1 * rng.normal(size=vectors[1::50].shape)
        arrays: dict[str, np.ndarray] = {"index": ids, "cls": vectors.astype("f4"), "files": np.stack([ids] * 3, 1)}
        for kind, array in arrays.items():
            np.save(embeddings.path(kind, shard), array)
    return embeddings


def run_stage(stage: str, pool: Embeddings, seeds: Embeddings) -> dict[str, Any]:
    work = Work(pool.folder, 0, torch.device("cpu")).stage(stage)
    images = Vectors.of(pool)
    row: dict[str, Any] = {}
    started = time.perf_counter()
    if stage == "duplicates":
        removed = find_duplicates(work, pool, [], DuplicatesConfig(turns=False), SearchConfig())
        planted = sum(len(range(1, pool.count(shard), 50)) for shard in range(pool.shards))
        row["recall"] = np.isin(removed.ids % PER_SHARD % 50, (0, 1)).sum() / planted
    elif stage == "balance":
        balance(work, images, BalanceConfig(), images.count // 10)
    else:
        split_size = BalanceConfig().split_size
        ((_, found),) = retrieve(work, images, [Vectors.of(seeds)], RetrievalConfig(stage), SearchConfig(), split_size)
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    row |= {"seconds": time.perf_counter() - started, "rss_mib": int(peak[0]) / 1024}
    if stage == "neighbours":
        row["recall"] = np.isin(_exact_neighbours(images, seeds), found).mean()
    return row


def _exact_neighbours(images: Vectors, seeds: Embeddings) -> torch.Tensor:
    """Return the ids of the seeds' nearest images, by exhaustive search."""
    queries = torch.from_numpy(seeds.read("cls", 0))
    similarities = []
    ids = []
    for rows in images:
        best, places = nearest(torch.from_numpy(rows["vector"].copy()), queries, NEIGHBOURS)
        similarities.append(best)
        ids.append(torch.from_numpy(rows["id"].copy())[places])
    _, exact = keep_best(torch.cat(similarities, 1), torch.cat(ids, 1), NEIGHBOURS)
    return exact.unique()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--out", type=Path, default=Path("bench-curation.json"))
    options = parser.parse_args()
    rows = {}
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            pool = write_vectors(Path(scratch) / "pool", size, 1)
            seeds = write_vectors(Path(scratch) / "seeds", SEEDS, 2)
            for name in ("duplicates", "neighbours", "clusters", "balance"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    rows[f"{name}, {size:,}"] = process.submit(run_stage, name, pool, seeds).result()
    command = shlex.join(["python", "-m", "benchmarks.speed.curation", *sys.argv[1:]])
    options.out.write_text(json.dumps(describe() | {"command": command, "rows": rows}, indent=1) + "\n")
    print(format_table(rows))


if __name__ == "__main__":
    main()
