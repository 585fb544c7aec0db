"""The patient, volume or video that a plain image's path names, as `case7/12.png` and `heart_slice12.png` do."""

import re

import numpy as np

from dinotrain.data.metadata.columns import UNLABELLED, Column
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.indices import spread
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.unwrapping import origins_of

_PERSON = re.compile(r"(?<![a-z])(?:patient|subject|sub|case|video)[-_ ]?\d+")
_PART_OF_WHOLE = re.compile(r"(.*?[^\W_])[-_. ]*(?<![a-z])(?:slice|frame|plane)[-_ ]?\d")
_KEYS_SAMPLED = 64


def whole_named_by(key: str) -> str:
    """Empty if it names none."""
    if person := _PERSON.search(key.lower()):
        return person[0]
    folder, _, name = key.rpartition("/")
    whole = _PART_OF_WHOLE.match(name.lower())
    return f"{folder}/{whole[1]}" if whole else ""


def named_wholes(source: Source, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A tie. A name that a whole class shares, as in `pizza_slice_3.jpg`, may be the class's own and is none."""
    names = [""] * len(indices)
    for origin, own, places in origins_of(source, indices):
        if not isinstance(origin, FileSource | ShardSource):
            continue
        sampled = (origin.key(int(own[place])) for place in spread(len(own), _KEYS_SAMPLED))
        if any(map(whole_named_by, sampled)):
            for index, place in zip(own.tolist(), places.tolist(), strict=True):
                names[place] = whole_named_by(origin.key(index))
    codes = Column.of(names).codes.copy()
    if labels.ndim > 1 or not any(names):
        return codes
    for label in np.unique(labels):
        is_of_class = labels == label
        if len(np.unique(codes[is_of_class])) == 1:
            codes[is_of_class] = UNLABELLED
    return codes
