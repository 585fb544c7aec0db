"""Which images of a dense task belong together: the frames of a video, the slices of a volume, a table's patients."""

import os
import re
from pathlib import Path

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import Column
from dinotrain.data.sources.described import described
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.splits import is_split
from dinotrain.eval.labelled import LabelledImages
from dinotrain.eval.probes.pairs import Pair

_SEQUENCE = "sequence"
_PERSON = re.compile(r"(?<![a-z])(?:patient|subject|sub|case|video)[-_ ]?\d+")
_PART_OF_WHOLE = re.compile(r"(.*?[^\W_])[-_. ]*(?<![a-z])(?:slice|frame|plane)[-_ ]?\d")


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
    if person := _PERSON.search(key.lower()):
        return person[0]
    folder, _, name = key.rpartition("/")
    if whole := _PART_OF_WHOLE.match(name.lower()):
        return f"{folder}/{whole[1]}"
    return "" if is_split(folder.rpartition("/")[2]) else folder


def as_images(pairs: list[Pair], settings: SourceConfig, key: str, for_holdout: bool) -> LabelledImages:
    """Shuffled and of one class. Their indices are places in `pairs`, and `key` is the setting that gave those.

    Names and folders group them only `for_holdout`, since two sets may share those by chance.
    """
    source = described(_PairImages(pairs, for_holdout), settings, key, is_main_input=key == "train")
    return LabelledImages(source, stream_indices(0, len(pairs), 0, len(pairs)), np.zeros(len(pairs), np.int64))
