"""Finds groups of exact and near copies, and chooses the image of each group that stays."""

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
from dinotrain.curate.cells import Cells, append_to_buckets, partition
from dinotrain.curate.pixel_check import PixelCheck
from dinotrain.curate.search import Neighbours, search
from dinotrain.curate.vectors import Vectors, is_in_sorted
from dinotrain.curate.work import Work, load_parts
from dinotrain.inference.embeddings.folder import Embeddings

NEIGHBOURS = 32
EXCLUDED = -1  # in `Removed.kept`: the whole group is removed, because it is near an image of an excluded set

# From these cosines on, a neighbour is a candidate even if it does not stand out from the other neighbours.
_CERTAIN_IN_POOL = 0.995
_CERTAIN_IN_EXCLUDED = 0.96

_TILT = math.radians(8)
_ZOOM = 0.875  # keeps the corners of a tilted copy outside the view
_THUMBNAIL_SIDE = 8
_FLAT_NORM = 0.2  # a thumbnail that varies less than this gets less weight, since its variation may be noise
_DIGESTS_AT_ONCE = 1 << 18


class Removed(NamedTuple):
    ids: np.ndarray  # sorted
    kept: np.ndarray  # for each removed image, the copy that stays, or EXCLUDED
    exact: int  # how many of the removed files are byte-for-byte copies


def detection_views(images: Tensor, turns: bool) -> list[Tensor]:
    """Return the upright view of `images`. With `turns`, mirrored, tilted and rotated views follow it."""
    upright = _tilt(images, 0)
    if not turns:
        return [upright]
    rotations = [upright.rot90(quarters, (2, 3)) for quarters in (1, 2, 3)]
    return [upright, upright.flip(3), _tilt(images, _TILT), _tilt(images, -_TILT), *rotations]


def _tilt(images: Tensor, angle: float) -> Tensor:
    affine = _tilt_matrix(angle, images.device).expand(len(images), 2, 3)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode="bilinear", padding_mode="border", align_corners=False)


@functools.cache  # copying the matrix to a GPU makes the host wait
def _tilt_matrix(angle: float, device: torch.device) -> Tensor:
    cos = _ZOOM * math.cos(angle)
    sin = _ZOOM * math.sin(angle)
    return torch.tensor([[cos, -sin, 0], [sin, cos, 0]], device=device)


def descriptor(view: Tensor, features: Tensor, layout_weight: float) -> Tensor:
    """Join a backbone's features with a tiny thumbnail, which shows the picture's layout.

    To a backbone, two patches of the same fur are as alike as a picture and its JPEG. Their thumbnails differ.
    """
    thumbnail = F.adaptive_avg_pool2d(view.float().mean(1), _THUMBNAIL_SIDE).flatten(1)
    layout = F.normalize(thumbnail - thumbnail.mean(1, keepdim=True), eps=_FLAT_NORM)
    content = F.normalize(features.float())
    return torch.cat([content * (1 - layout_weight) ** 0.5, layout * layout_weight**0.5], 1)


def find_duplicates(
    work: Work,
    pool: Embeddings,
    excluded: Sequence[Embeddings],
    settings: DuplicatesConfig,
    search_settings: SearchConfig,
    check: PixelCheck | None = None,
) -> Removed:
    """Find the pool's images that are copies of each other or of an excluded image. Every rank must call this."""
    exact_pairs = work.compute_once("exact", lambda: _find_exact_pairs(work, pool))
    exact_copies = np.sort(exact_pairs[:, 0])
    cells = partition(work.within("index"), Vectors.of(pool, without=exact_copies), search_settings.cell_size)
    max_distance = 2 * (1 - settings.threshold)

    def find_pairs(set_index: int, name: str, queries: Vectors | Cells) -> list[Path]:
        """Find the pool's copies of one set's images. Set 0 is the pool itself, and the excluded sets follow."""

        def candidates(found: Neighbours) -> np.ndarray:
            if set_index == 0:
                return _drop_self_pairs(_candidate_pairs(found, settings, _CERTAIN_IN_POOL))
            return _candidate_pairs(found, settings, _CERTAIN_IN_EXCLUDED)

        files = search(work.within(name), queries, cells, NEIGHBOURS, search_settings, candidates, max_distance)
        if check is None:
            return files
        return work.compute_parts(
            f"check{set_index}", len(files), lambda part: check.keep_copies(set_index, np.load(files[part]))
        )

    pool_pairs: list[Path] = []
    if settings.remove or excluded:  # an excluded image takes its whole group of copies with it
        queries = Vectors.of(pool, "views", exact_copies) if settings.turns else cells
        pool_pairs = find_pairs(0, "pool", queries)
    excluded_pairs: list[Path] = []
    for number, excluded_set in enumerate(excluded):
        excluded_pairs += find_pairs(number + 1, f"excluded{number}", Vectors.of(excluded_set, "views"))

    def choose_removed() -> np.ndarray:
        edges = np.concatenate([exact_pairs, *(pairs[:, :2] for pairs in load_parts(pool_pairs))])
        banned = np.concatenate([np.zeros(0, np.int64), *(pairs[:, 1] for pairs in load_parts(excluded_pairs))])
        ids, kept = _choose_kept(pool, edges, banned)
        is_removed = kept != ids if settings.remove else kept == EXCLUDED
        return np.stack([ids[is_removed], kept[is_removed]])

    ids, kept = work.compute_once("removed", choose_removed)
    return Removed(ids, kept, len(exact_pairs) if settings.remove else 0)


def _candidate_pairs(found: Neighbours, settings: DuplicatesConfig, certain_cosine: float) -> np.ndarray:
    """Return rows of a query, its supposed copy, and the query's farthest neighbour or -1.

    In a crowd of similar images each has near neighbours, and chains of those would join the whole crowd. So a copy
    must also be much nearer than the query's farthest neighbour.
    """
    gaps = found.distances / 2  # 1 - cosine
    has_few_neighbours = found.ids[:, -1:] < 0
    stands_out = (gaps <= settings.margin * gaps[:, -1:]) | (gaps <= 1 - certain_cosine) | has_few_neighbours
    rows, columns = np.nonzero((gaps <= 1 - settings.threshold) & stands_out)
    pairs = np.stack([found.queries[rows], found.ids[rows, columns]], 1)
    pairs, firsts = np.unique(pairs, axis=0, return_index=True)
    farthest = found.ids[rows[firsts], -1] if settings.margin < 1 else np.full(len(pairs), -1)
    return np.column_stack([pairs, farthest])


def _choose_kept(pool: Embeddings, edges: np.ndarray, banned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted ids of all images in `edges` or `banned`, and for each the image that its group keeps.

    A group keeps the image with the most pixels, then the most bytes, then the lowest id. A group with a banned
    image keeps none.
    """
    edges = np.concatenate([edges, np.stack([banned, banned], 1)])
    ids, edge_positions = np.unique(edges, return_inverse=True)
    groups = connected_components(len(ids), edge_positions.reshape(-1, 2))
    pixels, file_bytes = _image_sizes(pool, ids).T
    best_first = np.lexsort((ids, -file_bytes, -pixels, groups))
    group_starts = groups[best_first].searchsorted(groups)
    kept = ids[best_first[group_starts]]
    banned_groups = groups[ids.searchsorted(banned)]
    kept[np.isin(groups, banned_groups)] = EXCLUDED
    return ids, kept


def connected_components(nodes: int, edges: np.ndarray) -> np.ndarray:
    """Return, for each node, the lowest node of its component."""
    roots = np.arange(nodes)
    edges = _drop_self_pairs(edges)
    while len(edges):
        np.minimum.at(roots, edges.max(1), edges.min(1))
        # Follow the pointers until each node points at a root.
        grandparents = roots[roots]
        while not np.array_equal(roots, grandparents):
            roots = grandparents
            grandparents = roots[roots]
        edges = _drop_self_pairs(roots[edges])
    return roots


def _drop_self_pairs(pairs: np.ndarray) -> np.ndarray:
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _find_exact_pairs(work: Work, pool: Embeddings) -> np.ndarray:
    """Return [copies, 2]: each file that has the same bytes as an earlier file, and the first such file."""
    shutil.rmtree(work.folder / "digests", ignore_errors=True)
    folder = work.within("digests").folder
    # Equal digests land in the same bucket, so only one bucket has to be in memory at a time.
    buckets = min(1 + pool.total_count() // _DIGESTS_AT_ONCE, 256)
    for shard in range(pool.shards):
        digests = pool.read("files", shard)[:, 0]
        append_to_buckets(folder, np.stack([digests, pool.read("index", shard)], 1), digests % buckets)

    pairs = [np.zeros((0, 2), np.int64)]
    for path in sorted(folder.iterdir()):
        digests, ids = np.fromfile(path, np.int64).reshape(-1, 2).T
        _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
        pairs.append(_drop_self_pairs(np.stack([ids, ids[firsts[groups]]], 1)))
    shutil.rmtree(folder)
    return np.concatenate(pairs)


def _image_sizes(pool: Embeddings, sorted_ids: np.ndarray) -> np.ndarray:
    """Return [ids, 2]: each image's number of pixels, and its file's number of bytes."""
    parts = []
    for shard in range(pool.shards):
        is_wanted = is_in_sorted(pool.read("index", shard), sorted_ids)
        parts.append(pool.read("files", shard)[is_wanted, 1:])
    return np.concatenate(parts)
