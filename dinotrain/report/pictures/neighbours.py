"""Draws a row for each query, followed by its nearest neighbours in a pool of images or of stored features."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dinotrain.config.schema.inference import PictureSettings
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.exact_search import search_exactly
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.inference.embeddings.origin import reopen_images
from dinotrain.inference.features import Inference
from dinotrain.inference.search import nearest_across_ranks
from dinotrain.inference.views import Viewing
from dinotrain.report.pictures.drawing import sheet, tile, visible

_TILE_SIZE = (112, 112)


def neighbours_picture(run: Inference, settings: PictureSettings, source: Source, queries: list[int]) -> Image.Image:
    """Embeds the pool, and searches it. Every rank must call this."""
    pool = run.open(settings.pool, "pool") if settings.pool else source
    query_features = _encode(run, source, queries)
    pool_indices, pool_features = run.features(pool, np.arange(len(pool)), "pool")
    # One more neighbour is needed, because a query may find itself.
    _, nearest = nearest_across_ranks(pool_features, pool_indices, query_features, settings.neighbours + 1)
    return _draw(run.viewing, source, queries, pool, nearest.tolist(), settings.neighbours)


def stored_neighbours_picture(
    run: Inference, settings: PictureSettings, source: Source, queries: list[int], features: FinishedFeatures
) -> Image.Image:
    """Searches the stored `features`, and reads only those of their images that it draws. Every rank must call this."""
    pool = reopen_images(run, features)
    _, rows = search_exactly(features, _encode(run, source, queries), settings.neighbours + 1)
    for query_rows in rows.numpy():
        _check_unchanged(run.viewing, pool, features, query_rows)
    nearest = features.look_up("index", rows.numpy())
    return _draw(run.viewing, source, queries, pool, nearest.tolist(), settings.neighbours)


def _encode(run: Inference, source: Source, queries: list[int]) -> Tensor:
    pixels = run.viewing.read(source, queries).pixels
    return torch.cat([run.encode(run.cls, batch) for batch in pixels.split(run.settings.batch)])


def _check_unchanged(viewing: Viewing, pool: Source, features: FinishedFeatures, rows: np.ndarray) -> None:
    """A picture must not show an image in the place of the one whose features were found."""
    indices = features.look_up("index", rows).tolist()
    stored_digests = features.look_up("files", rows)[:, 0].tolist()
    digests = viewing.read(pool, indices).files[:, 0].tolist()
    for index, digest, stored_digest in zip(indices, digests, stored_digests, strict=True):
        if digest != stored_digest:
            raise UserError(
                f"{pool.locate(index)} has changed or gone since {features.given} was made; run the same "
                "`dinotrain embed` again to bring that up to date"
            )


def _draw(
    viewing: Viewing, source: Source, queries: list[int], pool: Source, nearest: list[list[int]], count: int
) -> Image.Image:
    """Shows `count` of each query's `nearest` images, without the query itself."""
    rows = []
    for query, candidates in zip(queries, nearest, strict=True):
        itself = query if pool is source else _find_same_file(viewing, source, query, pool, candidates)
        neighbours = [index for index in candidates if index != itself][:count]
        row = [("query", _view_tile(viewing, source, query))]
        for rank, index in enumerate(neighbours, 1):
            row.append((str(rank), _view_tile(viewing, pool, index)))
        rows.append(row)
    return sheet(rows)


def _find_same_file(viewing: Viewing, source: Source, query: int, pool: Source, candidates: list[int]) -> int | None:
    """Returns the first candidate with the same bytes as the query."""
    query_file = viewing.read(source, [query]).files[0]
    for index, candidate_file in zip(candidates, viewing.read(pool, candidates).files, strict=True):
        if torch.equal(candidate_file, query_file):
            return index
    return None


def _view_tile(viewing: Viewing, source: Source, index: int) -> Image.Image:
    view = viewing.normalise(viewing.read(source, [index]).pixels)[0]
    return tile(visible(view, viewing.mean, viewing.std), _TILE_SIZE, smooth=True)
