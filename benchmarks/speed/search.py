"""Measures the time, memory and recall of `search` on synthetic features, beside faiss's flat search.

The queries are vectors, so no model runs. Each call is a new process, which includes opening the pool.

example:
  python -m benchmarks.speed.search 1000000 --out bench-search.json
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.config.schema.curation import RECALL
from dinotrain.curate.vectors import at_unit_length
from dinotrain.inference.embeddings.finished import open_features
from dinotrain.inference.embeddings.folder import FORMAT, MANIFEST, Embeddings
from dinotrain.inference.embeddings.loading import load_features
from dinotrain.similarity_search.index import FOLDER
from dinotrain.similarity_search.searcher import Searcher
from dinotrain.utils.files import write_manifest

K = 10
TOPICS = 1000
PER_SHARD = 8192
FEW_QUERIES = 10

Draw = Callable[[np.random.Generator, int, int], np.ndarray]  # takes the number of vectors and their width


def clustered(rng: np.random.Generator, count: int, dim: int, topics_seed: int = 0) -> np.ndarray:
    """Topics whose sizes fall as 1 / rank, with as much noise as signal. The variance falls from axis to axis."""
    topics = np.random.default_rng(topics_seed).standard_normal((TOPICS, dim), np.float32)
    shares = 1 / np.arange(1, TOPICS + 1)
    vectors = topics[rng.choice(TOPICS, count, p=shares / shares.sum())] + unclustered(rng, count, dim)
    return vectors * np.arange(1, dim + 1, dtype=np.float32) ** -0.25


def other_topics(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    return clustered(rng, count, dim, topics_seed=1)


def unclustered(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    return rng.standard_normal((count, dim), np.float32)


def write_pool(folder: Path, draw: Draw, count: int, dim: int) -> None:
    """Writes what `embed` would write for `count` images."""
    folder.mkdir()
    rng = np.random.default_rng(2)
    embeddings = Embeddings(folder, math.ceil(count / PER_SHARD))
    for shard in range(embeddings.shards):
        ids = np.arange(shard * PER_SHARD, min((shard + 1) * PER_SHARD, count))
        arrays = {
            "index": ids,
            "keys": np.array([f"{number}.jpg" for number in ids]),
            "labels": np.full(len(ids), -1),
            "files": np.stack([ids] * 3, 1),
            "cls": draw(rng, len(ids), dim),
        }
        for kind, array in arrays.items():
            np.save(embeddings.path(kind, shard), array)
    manifest = {"model": "none", "weights": "", "image_size": 224, "shards": embeddings.shards, "classes": []}
    write_manifest(folder / MANIFEST, FORMAT, manifest)


def search_with_faiss(pool: Path, queries: np.ndarray) -> np.ndarray:
    features = load_features(str(pool)).features
    faiss.normalize_L2(features)
    _, rows = faiss.knn(at_unit_length(queries), features, K, faiss.METRIC_INNER_PRODUCT)
    return rows


def search_with_dinotrain(pool: Path, queries: np.ndarray, recall: float = RECALL) -> np.ndarray:
    searcher = Searcher(open_features(str(pool), str(pool)), K, recall, torch.device("cpu"))
    _, rows = searcher.search(torch.from_numpy(queries))
    return rows.numpy()


def measure_pool(pool: Path, queries: np.ndarray, with_variants: bool) -> dict[str, dict[str, Any]]:
    """Returns a row for each call. Recall is the share of faiss's neighbours that the call finds."""
    calls: dict[str, tuple[Any, ...]] = {"faiss, flat": (search_with_faiss, pool, queries)}
    if not (pool / FOLDER).exists():
        calls["first call"] = (search_with_dinotrain, pool, queries)
    calls["later call"] = (search_with_dinotrain, pool, queries)
    if with_variants:
        calls["recall=1"] = (search_with_dinotrain, pool, queries, 1)
        calls[f"{FEW_QUERIES} queries"] = (search_with_dinotrain, pool, queries[:FEW_QUERIES])
        calls[f"{FEW_QUERIES} queries, faiss"] = (search_with_faiss, pool, queries[:FEW_QUERIES])

    rows = {}
    found = {}
    for name, call in calls.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[name], rows[name] = process.submit(_measure_call, *call).result()
        true_rows = found["faiss, flat"][: len(found[name])]
        rows[name]["recall"] = float((true_rows[:, :, None] == found[name][:, None]).any(2).mean())
    if "first call" in rows:
        index_bytes = sum(path.stat().st_size for path in (pool / FOLDER).rglob("*"))
        rows["first call"]["index_mib"] = index_bytes / 2**20
    return rows


def _measure_call(search: Callable[..., np.ndarray], *arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
    started = time.perf_counter()
    found = search(*arguments)
    seconds = time.perf_counter() - started
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return found, {"seconds": seconds, "rss_mib": int(peak[0]) / 1024}


def measure(scratch: Path, size: int, dim: int, queries: int) -> dict[str, dict[str, Any]]:
    cases: dict[Draw, dict[str, Draw]] = {
        clustered: {"clustered": clustered, "queries of other topics": other_topics},
        unclustered: {"unclustered": unclustered},
    }
    rows = {}
    pool = scratch / "pool"
    for draw_pool, query_draws in cases.items():
        write_pool(pool, draw_pool, size, dim)
        for case, draw_queries in query_draws.items():
            vectors = draw_queries(np.random.default_rng(3), queries, dim)
            for call, row in measure_pool(pool, vectors, with_variants=case == "clustered").items():
                rows[f"{size:,}, {case}: {call}"] = row
        shutil.rmtree(pool)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, default=[1_000_000])
    parser.add_argument("--dim", type=int, default=384)
    parser.add_argument("--queries", type=int, default=4096)
    parser.add_argument("--out", type=Path, default=Path("bench-search.json"))
    options = parser.parse_args()
    rows: dict[str, dict[str, Any]] = {}
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DINOTRAIN_CACHE"] = str(Path(scratch) / "cache")
            rows |= measure(Path(scratch), size, options.dim, options.queries)
    command = shlex.join(["python", "-m", "benchmarks.speed.search", *sys.argv[1:]])
    options.out.write_text(json.dumps(describe() | {"command": command, "rows": rows}, indent=1) + "\n")
    print(format_table(rows))


if __name__ == "__main__":
    main()
