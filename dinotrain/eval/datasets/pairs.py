"""Reads pairs of an image and its mask or depth map."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.augment.crops import as_tensor
from dinotrain.data.decode.images import decode, read_stored
from dinotrain.data.decode.pillow import limits_lifted
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.folders.splits import is_split
from dinotrain.data.local_files import read_file
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.with_metadata import add_metadata
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.eval.datasets.groups import subject_in_path
from dinotrain.eval.datasets.labelled import LabelledImages, fixed_shuffle
from dinotrain.eval.datasets.pairing import Pairing

IGNORED_PIXEL = -1  # In a prepared target, this value marks a pixel that counts for neither the loss nor the score.

_ASPECT_TOLERANCE = 0.05
_SEQUENCE_COLUMN = "sequence"


@dataclass(frozen=True)
class Pair:
    image: Path
    target: Path

    def read(self, decoding: Decoding) -> tuple[Tensor, np.ndarray]:
        """Returns the image and the target. A bad file is an error, because a dense score must cover the whole set."""
        try:
            image = as_tensor(decode(read_file(str(self.image)), decoding))
        except UnreadableImage as error:
            raise UserError(f"cannot read {self.image}: {error}") from error
        target = self.read_target(decoding.max_pixels)
        image_aspect = image.shape[1] / image.shape[2]
        target_aspect = target.shape[0] / target.shape[1]
        if abs(image_aspect / target_aspect - 1) > _ASPECT_TOLERANCE:
            raise UserError(f"{self.target} does not have the shape of {self.image}")
        return image, target

    def read_target(self, max_pixels: int) -> np.ndarray:
        """Returns [H, W]. A file with a palette gives its palette indices, and not its colours."""
        try:
            data = read_file(str(self.target))
            stored = read_stored(data, Decoding(max_pixels=max_pixels, is_target=True))
        except UnreadableImage as error:
            raise UserError(f"cannot read {self.target}: {error}") from error
        if stored.suffix in (".png", ".gif", ".bmp"):
            with limits_lifted():
                image = Image.open(io.BytesIO(data))
                if image.mode == "P":
                    return np.array(image)
        values = stored.values[..., : stored.channels]
        is_grey = np.array_equal(values, np.broadcast_to(values[..., :1], values.shape), equal_nan=True)
        if stored.suffix == ".jpg" or not is_grey:
            raise UserError(f"{self.target} must be a lossless file with one number for each pixel, not colours")
        return values[..., 0]


def resize_target(target: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(target[None, None].float(), size, mode="nearest-exact")[0, 0]


def find_pairs(path: str, task: str, split: str, mask_suffix: str | None = None) -> list[Pair]:
    """Lists the pairs of a folder or a list of paths. `split` is the setting that gave `path`, such as `train`."""
    return [Pair(image, target) for image, target in Pairing(path, task, split, mask_suffix).find()]


def grouped_images(pairs: list[Pair], settings: SourceConfig, key: str, for_holdout: bool) -> LabelledImages:
    """Presents the pairs' images as a shuffled set of one class, so that they are split and checked like any other.

    Its indices are positions in `pairs`, and `key` is the setting that gave those. File and folder names make groups
    only `for_holdout`, because two separate sets may share such names by chance.
    """
    source = add_metadata(_PairSource(pairs, for_holdout), settings, key, is_main_input=key == "train")
    return LabelledImages(source, fixed_shuffle(len(pairs)), np.zeros(len(pairs), np.int64))


class _PairSource(FileSource):
    """The pairs' images, with a column that names the video or volume of each."""

    def __init__(self, pairs: list[Pair], groups_by_sequence: bool) -> None:
        root = Path(os.path.commonpath({pair.image.parent for pair in pairs}))
        super().__init__(root, [str(pair.image.relative_to(root)) for pair in pairs], [""] * len(pairs))
        self.group_column = _SEQUENCE_COLUMN if groups_by_sequence else None

    def column_names(self) -> list[str]:
        return [_SEQUENCE_COLUMN, *super().column_names()]

    def column(self, name: str) -> Column:
        if name == _SEQUENCE_COLUMN:
            return Column.of(map(_sequence_name, self.keys()))
        return super().column(name)


def _sequence_name(key: str) -> str:
    """Returns `case7` for case7_12.png, `heart` for heart_slice12.png, or else the folder, unless that is a split."""
    if subject := subject_in_path(key):
        return subject
    folder = key.rpartition("/")[0]
    return "" if is_split(folder.rpartition("/")[2]) else folder
