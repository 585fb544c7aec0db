"""Tells the chunks that Zarr left out as blank from those that a partial copy lacks. Both read as the fill value."""

from collections.abc import Sequence

import numpy as np

from dinotrain.data.formats.arrays.files import ArrayFile
from dinotrain.data.formats.arrays.layout import Layout
from dinotrain.data.sources.indices import spread
from dinotrain.errors import UnreadableImage

_IMAGES_COMPARED, _LEAST_PADDED = 8, 3
_LEAST_BLANK_BORDER = 0.5

Chunk = tuple[int, ...]  # its number along every axis


class CutOff(UnreadableImage):
    """A Zarr image ends abruptly at a missing chunk, which may be blank or lost."""


def check_chunks(file: ArrayFile, layout: Layout, image: np.ndarray, places: Sequence[int], is_strict: bool) -> None:
    """HDF5 stores every chunk that was written, so none of its missing ones passes."""
    missing = [chunk for chunk in layout.blank_chunks(image, places) if not file.has_chunk(layout.name, chunk)]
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
        raise CutOff(f"{problem}; {remedy}")


def _is_background(layout: Layout, image: np.ndarray, is_missing: np.ndarray) -> bool:
    """Whether the fill value goes on in the stored pixels next to the missing ones."""
    is_beside = np.zeros_like(is_missing)
    is_beside[1:] |= is_missing[:-1]
    is_beside[:-1] |= is_missing[1:]
    is_beside[:, 1:] |= is_missing[:, :-1]
    is_beside[:, :-1] |= is_missing[:, 1:]
    border = image[is_beside & ~is_missing]
    return bool(layout.is_fill(border).mean() >= _LEAST_BLANK_BORDER)


def _is_padding(file: ArrayFile, layout: Layout, missing: list[Chunk]) -> bool:
    """Whether the other images lack the same parts, each in chunks of its own."""
    others = [layout.places(item) for item in spread(layout.images, _IMAGES_COMPARED)]
    for chunk in missing:
        alike = {layout.chunk_numbers(places, layout.within_image(chunk)) for places in others}
        if len(alike) < _LEAST_PADDED or any(file.has_chunk(layout.name, one) for one in alike):
            return False
    return True
