"""Finds the slides and scenes behind a source, and the source's images that are their tiles."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dinotrain.data.formats.tiles import TileSource
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.keys import file_of
from dinotrain.data.sources.unwrapping import origins_of

_IMAGES_AT_ONCE = 1 << 16


class TiledFile(NamedTuple):
    """A slide or a scene, with those of its tiles that the outer source has, in row-major order."""

    name: str  # as in the outer source's keys, so with the name of a mixture's part
    source: TileSource
    file_index: int
    items: np.ndarray  # the tiles' positions in the file
    indices: np.ndarray  # of the same tiles in the outer source


def tiled_files(source: Source) -> Iterator[TiledFile]:
    """Yield each file that has tiles in `source`. Mixtures and selections keep a file's tiles together and in order."""
    for _, group in groupby(_pieces(source), lambda piece: (piece.name, piece.source, piece.file_index)):
        pieces = list(group)
        items = np.concatenate([piece.items for piece in pieces])
        indices = np.concatenate([piece.indices for piece in pieces])
        yield pieces[0]._replace(items=items, indices=indices)


def _pieces(source: Source) -> Iterator[TiledFile]:
    """Go through the images in chunks, so that memory stays bounded. A chunk's end may cut a file into pieces."""
    for start in range(0, len(source), _IMAGES_AT_ONCE):
        chunk = np.arange(start, min(start + _IMAGES_AT_ONCE, len(source)))
        for inner, inner_indices, indices in origins_of(source, chunk, start):
            if not isinstance(inner, TileSource):
                continue
            file_indices = inner.starts.searchsorted(inner_indices, "right") - 1
            for file_index in np.unique(file_indices).tolist():
                first, stop = file_indices.searchsorted([file_index, file_index + 1])
                name = file_of(source.key(int(indices[first])))
                items = inner_indices[first:stop] - inner.starts[file_index]
                yield TiledFile(name, inner, file_index, items, indices[first:stop])
