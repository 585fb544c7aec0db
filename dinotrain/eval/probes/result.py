"""What a task returns: its scores, the head that it has learnt, and that head's predictions for `val`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.pairs import Pair
from dinotrain.inference.heads.base import Head
from dinotrain.inference.predictions.pixel_files import PixelFiles


@dataclass(frozen=True)
class ImagePredictions:
    images: LabelledImages  # the scored images or, with `pool`, the first image of each pool
    answers: np.ndarray  # as `ImageHead.answers` gives them
    pools: Sequence[str] | None = None  # the pools' names


@dataclass(frozen=True)
class DensePredictions:
    pairs: list[Pair]
    keys: list[str]
    image_scores: np.ndarray  # each image's mIoU or RMSE; NaN if none of its pixels counts
    image_side: int  # the largest of the images' shorter sides, in pixels
    files: PixelFiles | None  # None if nothing is kept
    confusion: Tensor | None = None  # of segmentation, in pixels


@dataclass(frozen=True)
class TaskResult:
    scores: dict[str, Any]
    head: Head | None = None
    predictions: ImagePredictions | DensePredictions | None = None
