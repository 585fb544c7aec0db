"""Tells chunks that Zarr left out because they were blank from chunks that a partial copy lacks.

Both read as the array's fill value.
"""

from collections.abc import Sequence

import numpy as np

from dinotrain.data.formats.arrays.files import ArrayFile
from dinotrain.data.formats.arrays.layout import ArrayLayout
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.errors import UnreadableImage

_IMAGES_COMPARED = 8
_MIN_PADDED = 3  # so many images must lack the same part for it to count as padding
_MIN_BLANK_BORDER = 0.5

Chunk = tuple[int, ...]  # a chunk's number along every axis


class DoubtfulChunk(UnreadableImage):
    """A Zarr image ends abruptly at a missing chunk, which may be blank or lost."""


def check_chunks(
    file: ArrayFile, layout: ArrayLayout, image: np.ndarray, position: Sequence[int], is_strict: bool
) -> None:
    """Raise `UnreadableImage` if `image` lacks a chunk, unless that chunk is evidently background or padding.

    HDF5 stores every chunk that was written, so a missing HDF5 chunk is always an error.
    """
    missing = [chunk for chunk in layout.blank_chunks(image, position) if not file.has_chunk(layout.name, chunk)]
    if not missing:
        return
    file.path.stat()  # if the whole file has gone, that is an outage
    is_missing = np.zeros(image.shape, bool)
    for chunk in missing:
        is_missing[layout.region(chunk)] = True
    problem = f"its chunk {list(missing[0])} is missing, as in a partial copy"
    remedy = "if blank chunks were left out on purpose, set data.arrays.sparse=true"
    if is_strict or not file.is_zarr or is_missing.all():
        raise UnreadableImage(f"{problem}; {remedy}")
    lacks_channel = is_missing.all((0, 1)).any()
    if lacks_channel or not (_is_background(layout, image, is_missing) or _is_padding(file, layout, missing)):
        raise DoubtfulChunk(f"{problem}; {remedy}")


def _is_background(layout: ArrayLayout, image: np.ndarray, is_missing: np.ndarray) -> bool:
    """Return whether the stored pixels that border on the missing ones mostly have the fill value too."""
    is_beside = np.zeros_like(is_missing)
    is_beside[1:] |= is_missing[:-1]
    is_beside[:-1] |= is_missing[1:]
    is_beside[:, 1:] |= is_missing[:, :-1]
    is_beside[:, :-1] |= is_missing[:, 1:]
    border = image[is_beside & ~is_missing]
    return bool(layout.is_fill(border).mean() >= _MIN_BLANK_BORDER)


def _is_padding(file: ArrayFile, layout: ArrayLayout, missing: list[Chunk]) -> bool:
    """Return whether other images, which lie in other chunks, lack the same parts."""
    others = [layout.position(item) for item in evenly_spaced(layout.images, _IMAGES_COMPARED)]
    for chunk in missing:
        same_chunks = {layout.chunk_numbers(position, layout.within_image(chunk)) for position in others}
        if len(same_chunks) < _MIN_PADDED or any(file.has_chunk(layout.name, other) for other in same_chunks):
            return False
    return True
