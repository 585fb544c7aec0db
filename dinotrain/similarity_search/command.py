"""`dinotrain search`: embeds the queries group by group, searches the pool for each group, and writes the hits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from dinotrain.config.schema.search import SearchSettings
from dinotrain.data.sources.base import Source
from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.collectives import all_gather_rows, barrier
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError, warning
from dinotrain.inference.embeddings.finished import open_features
from dinotrain.inference.embeddings.queries import open_queries
from dinotrain.inference.features import Inference, say
from dinotrain.similarity_search.searcher import Searcher
from dinotrain.similarity_search.table import COLUMNS, Hit, hit_rows, table_path
from dinotrain.utils.spreadsheets import write_csv

# These bound the memory. Each group of queries costs one or two passes over the pool.
_MAX_GROUP_QUERIES = 32_768
_MAX_GROUP_HITS = 1 << 22
_MAX_NAMED = 20  # unreadable queries


@dataclass
class _Unreadable:
    count: int = 0
    named: list[str] = field(default_factory=list)  # the errors of the first few

    def add(self, errors: list[str], count: int) -> None:
        """A list may name one file several times, so there can be fewer errors than queries."""
        self.count += count
        self.named = (self.named + sorted(set(errors)))[:_MAX_NAMED]


def search(settings: SearchSettings) -> None:
    out = table_path(settings.out)
    pool = open_features(settings.pool, f"pool={settings.pool}")
    with open_queries(settings, pool) as (run, queries):
        on_main_rank(lambda: out.parent.mkdir(parents=True, exist_ok=True))
        searcher = Searcher(pool, settings.k, settings.recall, run.device)
        if searcher.k < settings.k:
            say(warning(f"k={settings.k} is more than the pool's {len(pool):,} images, so each query gets them all"))

        unreadable = _Unreadable()
        _write_table(out, _find_hits(run, queries, searcher, unreadable))

        say(*(warning(f"left out the unreadable query {error}") for error in unreadable.named))
        if unreadable.count > len(unreadable.named):
            say(warning(f"left out {unreadable.count - len(unreadable.named):,} more unreadable queries"))
        method = "exactly" if searcher.is_exact else f"with a recall of at least {settings.recall:g} on a sample"
        searched = len(queries) - unreadable.count
        counted = "1 query" if searched == 1 else f"{searched:,} queries"
        say(f"searched {len(pool):,} images for {counted} {method}; the nearest are in {out}")


def _write_table(out: Path, hits: Iterator[Hit]) -> None:
    """Every rank must call this, because all of them search while the main rank takes the `hits`."""
    if is_main():
        write_csv(out, COLUMNS, hits)
    else:
        list(hits)
    barrier()


def _find_hits(run: Inference, queries: Source, searcher: Searcher, unreadable: _Unreadable) -> Iterator[Hit]:
    """Yields the table's rows on the main rank, and nothing on the others."""
    run.compile_if_worthwhile(len(queries), run.settings.batch)
    group_size = min(_MAX_GROUP_QUERIES, _MAX_GROUP_HITS // searcher.k)
    groups = math.ceil(len(queries) / group_size)
    for group in range(groups):
        indices = np.arange(group * group_size, min((group + 1) * group_size, len(queries)))
        description = "queries" if groups == 1 else f"queries, group {group + 1} of {groups}"
        indices, features = _embed_queries(run, queries, indices, description, unreadable)
        if not len(indices):
            continue
        similarities, rows = searcher.search(features)
        if is_main():
            keys = [queries.key(index) for index in indices.tolist()]
            yield from hit_rows(keys, searcher.pool, similarities.numpy(), rows.numpy())
    if unreadable.count == len(queries):
        raise UserError(f"none of the queries could be read, such as {unreadable.named[0]}")


def _embed_queries(
    run: Inference, queries: Source, indices: np.ndarray, description: str, unreadable: _Unreadable
) -> tuple[np.ndarray, Tensor]:
    """Gives every rank the readable ones among `indices`, in their order, and their features."""
    positions, features = run.features(queries, indices, description)
    positions, order = all_gather_rows(positions).sort()
    features = all_gather_rows(features)[order]
    errors = [error for of_rank in on_all_ranks(lambda: run.read_errors) for error in of_rank]
    run.read_errors.clear()

    readable = indices[positions.numpy()]
    is_finite = features.isfinite().all(1)
    for index in readable[~is_finite.numpy()].tolist():
        errors.append(f"{queries.locate(index)}: its features are not finite")
    unreadable.add(errors, len(indices) - int(is_finite.sum()))
    return readable[is_finite.numpy()], features[is_finite]
