"""Exact and near copies: groups of them, and the one image of each that stays."""

import functools
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.curation import DuplicatesConfig, SearchConfig
from dinotrain.curate.confirm import PixelCheck
from dinotrain.curate.search import Neighbours, search
from dinotrain.curate.vectors import Vectors, among, append_by_owner, partition
from dinotrain.curate.work import Work, loaded
from dinotrain.inference.embeddings.folder import Embeddings

NEIGHBOURS = 32
EXCLUDED = -1  # in place of the image that stays, for a group that is near an evaluation set
_IDENTICAL, _LEAKED = 0.995, 0.96  # cosines that need no margin, within the pool and to an excluded image
_ZOOM, _TILT = 0.875, math.radians(8)  # so that the corners of a tilted copy lie outside the view
_THUMBNAIL, _FLAT = 8, 0.2  # one that varies less counts for less, since that may be noise
_DIGESTS_AT_ONCE = 1 << 18


class Removed(NamedTuple):
    ids: np.ndarray  # rising
    kept: np.ndarray  # the image that stays in each one's place, or EXCLUDED
    exact: int


def views(images: Tensor, turns: bool) -> list[Tensor]:
    """The upright one first."""

    def tilted(angle: float) -> Tensor:
        turn = _turn(angle, images.device).expand(len(images), 2, 3)
        return F.grid_sample(images, F.affine_grid(turn, list(images.shape), False), "bilinear", "border", False)

    upright = tilted(0)
    if not turns:
        return [upright]
    return [upright, upright.flip(3), tilted(_TILT), tilted(-_TILT), *(upright.rot90(n, (2, 3)) for n in (1, 2, 3))]


@functools.cache  # the copy to a GPU makes the host wait
def _turn(angle: float, device: torch.device) -> Tensor:
    cos, sin = _ZOOM * math.cos(angle), _ZOOM * math.sin(angle)
    return torch.tensor([[cos, -sin, 0], [sin, cos, 0]], device=device)


def descriptor(view: Tensor, features: Tensor, layout_weight: float) -> Tensor:
    """To a backbone, two pieces of one fur are as alike as a picture and its JPEG. Their layouts are not."""
    thumbnail = F.adaptive_avg_pool2d(view.float().mean(1), _THUMBNAIL).flatten(1)
    layout = F.normalize(thumbnail - thumbnail.mean(1, keepdim=True), eps=_FLAT)
    return torch.cat([F.normalize(features.float()) * (1 - layout_weight) ** 0.5, layout * layout_weight**0.5], 1)


def find_duplicates(
    work: Work,
    pool: Embeddings,
    excluded: Sequence[Embeddings],
    settings: DuplicatesConfig,
    index: SearchConfig,
    check: PixelCheck | None = None,
) -> Removed:
    exact = work.once("exact", lambda: _exact_pairs(work, pool))
    later = np.sort(exact[:, 0])
    cells, edges = partition(work.within("index"), Vectors.of(pool, without=later), index.cell_size), []

    reach = 2 * (1 - settings.threshold)

    def copies(found: Neighbours, certain: float = _IDENTICAL) -> np.ndarray:
        """In a crowd of like images each has near neighbours, and chains of those would join the whole crowd."""
        gaps, has_crowd = found.distances / 2, found.ids[:, -1:] >= 0
        stands_out = (gaps <= settings.margin * gaps[:, -1:]) | (gaps <= 1 - certain) | ~has_crowd
        rows, columns = np.nonzero((gaps <= 1 - settings.threshold) & stands_out)
        pairs = np.stack([found.queries[rows], found.ids[rows, columns]], 1)
        pairs, firsts = np.unique(pairs, axis=0, return_index=True)
        crowd = found.ids[rows[firsts], -1] if settings.margin < 1 else np.full(len(pairs), -1)
        return np.column_stack([pairs, crowd])

    def confirmed(number: int, candidates: list[Path]) -> list[Path]:
        """For the pool, whose number is 0, or for an excluded set."""
        if not check:
            return candidates
        return work.units(f"check{number}", len(candidates), lambda n: check.confirmed(number, np.load(candidates[n])))

    if settings.remove or excluded:  # an excluded image takes its whole group with it
        own = Vectors.of(pool, "views", later) if settings.turns else cells
        edges = search(work.within("pool"), own, cells, NEIGHBOURS, index, lambda found: _unequal(copies(found)), reach)
        edges = confirmed(0, edges)
    hits: list[Path] = []
    for number, other in enumerate(excluded):
        own_work, queries = work.within(f"excluded{number}"), Vectors.of(other, "views")
        candidates = search(own_work, queries, cells, NEIGHBOURS, index, lambda found: copies(found, _LEAKED), reach)
        hits += confirmed(number + 1, candidates)

    def decide() -> np.ndarray:
        banned = np.concatenate([np.zeros(0, np.int64), *(pairs[:, 1] for pairs in loaded(hits))])
        pairs = np.concatenate([exact, *(rows[:, :2] for rows in loaded(edges)), np.stack([banned, banned], 1)])
        nodes, ends = np.unique(pairs, return_inverse=True)
        groups, sizes = connected_components(len(nodes), ends.reshape(-1, 2)), _sizes(pool, nodes)
        order = np.lexsort((nodes, -sizes[:, 1], -sizes[:, 0], groups))
        kept = nodes[order[groups[order].searchsorted(groups)]]
        kept[np.isin(groups, groups[nodes.searchsorted(banned)])] = EXCLUDED
        return np.stack([nodes, kept])[:, kept != nodes if settings.remove else kept == EXCLUDED].copy()

    ids, kept = work.once("removed", decide)
    return Removed(ids, kept, len(exact) * settings.remove)


def connected_components(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The lowest node of each one's component."""
    roots = np.arange(nodes)
    while len(edges := _unequal(roots[edges])):
        np.minimum.at(roots, edges.max(1), edges.min(1))
        while not np.array_equal(roots, jumped := roots[roots]):
            roots = jumped
    return roots


def _unequal(pairs: np.ndarray) -> np.ndarray:
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _exact_pairs(work: Work, pool: Embeddings) -> np.ndarray:
    """Each file that has the bytes of an earlier one, and the first of those."""
    shutil.rmtree(work.folder / "digests", ignore_errors=True)
    folder, pairs = work.within("digests").folder, [np.zeros((0, 2), np.int64)]
    buckets = min(1 + sum(map(pool.count, range(pool.shards))) // _DIGESTS_AT_ONCE, 256)
    for shard in range(pool.shards):
        digests = pool.read("files", shard)[:, 0]
        append_by_owner(folder, np.stack([digests, pool.read("index", shard)], 1), digests % buckets)
    for path in sorted(folder.iterdir()):
        digests, ids = np.fromfile(path, np.int64).reshape(-1, 2).T
        _, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
        pairs.append(_unequal(np.stack([ids, ids[firsts[places]]], 1)))
    shutil.rmtree(folder)
    return np.concatenate(pairs)


def _sizes(pool: Embeddings, rising: np.ndarray) -> np.ndarray:
    """Pixels and bytes."""
    return np.concatenate([pool.read("files", n)[among(pool.read("index", n), rising), 1:] for n in range(pool.shards)])
