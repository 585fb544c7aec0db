"""Which source really holds an image, behind tables, selections and mixtures."""

from typing import NamedTuple

import numpy as np

from dinotrain.data.sources.base import Source
from dinotrain.data.sources.with_metadata import Described
from dinotrain.data.sources.mixture import Mixture
from dinotrain.data.sources.selection import Selection


class Origin(NamedTuple):
    source: Source
    indices: np.ndarray  # in that source, rising
    places: np.ndarray  # of the same images among those that were asked for


def origins_of(source: Source, indices: np.ndarray, first_place: int = 0) -> list[Origin]:
    return _follow(source, indices, first_place + np.arange(len(indices)))


def _follow(source: Source, indices: np.ndarray, places: np.ndarray) -> list[Origin]:
    if not len(indices):
        return []
    if isinstance(source, Described):
        return _follow(source.inner, indices, places)
    if isinstance(source, Selection):
        return _follow(source.pool, source.chosen()[indices], places)
    if not isinstance(source, Mixture):
        order = indices.argsort()
        return [Origin(source, indices[order], places[order])]
    origins = []
    start = 0
    for part in source.parts:
        inside = (indices >= start) & (indices < start + len(part.source))
        origins += _follow(part.source, indices[inside] - start, places[inside])
        start += len(part.source)
    return origins
