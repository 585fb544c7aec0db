"""Which images of a dense task belong together: the frames of a video, the slices of a volume, a table's patients."""

import os
from pathlib import Path

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import Column
from dinotrain.data.sources.described import described
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.splits import is_split
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.named_wholes import whole_named_by
from dinotrain.eval.datasets.pairs import Pair

_SEQUENCE = "sequence"


class _PairImages(FileSource):
    def __init__(self, pairs: list[Pair], has_sequences: bool) -> None:
        root = Path(os.path.commonpath({pair.image.parent for pair in pairs}))
        super().__init__(root, [str(pair.image.relative_to(root)) for pair in pairs], [""] * len(pairs))
        self.group_column = _SEQUENCE if has_sequences else None

    def column_names(self) -> list[str]:
        return [_SEQUENCE, *super().column_names()]

    def column(self, name: str) -> Column:
        return Column.of(map(_sequence_of, self.keys())) if name == _SEQUENCE else super().column(name)


def _sequence_of(key: str) -> str:
    """Such as `case7` of case7_12.png, `heart` of heart_slice12.png, or else a folder that is no split."""
    if whole := whole_named_by(key):
        return whole
    folder = key.rpartition("/")[0]
    return "" if is_split(folder.rpartition("/")[2]) else folder


def as_images(pairs: list[Pair], settings: SourceConfig, key: str, for_holdout: bool) -> LabelledImages:
    """Shuffled and of one class. Their indices are places in `pairs`, and `key` is the setting that gave those.

    Names and folders group them only `for_holdout`, since two sets may share those by chance.
    """
    source = described(_PairImages(pairs, for_holdout), settings, key, is_main_input=key == "train")
    return LabelledImages(source, stream_indices(0, len(pairs), 0, len(pairs)), np.zeros(len(pairs), np.int64))
