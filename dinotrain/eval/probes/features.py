"""Computes the features of a labelled set for the probes, and checks that enough of its images were readable."""

from collections.abc import Callable

import torch
from torch import Tensor

from dinotrain.distributed.collectives import all_gather_rows, all_reduce_sum
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.unreadable import require_readable
from dinotrain.inference.features import Inference

Extractor = Callable[[Tensor], Tensor]  # Maps normalised images to features [images, D].
_ROWS_REDUCED_AT_ONCE = 1024


def rank_features(
    run: Inference, images: LabelledImages, set_name: str, extract: Extractor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns this rank's share of the readable images: their positions and features. Every rank must call this."""
    positions, features = run.features(images.source, images.indices, set_name, extract)
    require_readable(images, all_gather_rows(positions).numpy(), set_name)
    if extract is None:
        run.cls_features[set_name] = (positions, features)
    return positions, features


def all_features(
    run: Inference, images: LabelledImages, set_name: str, extract: Extractor | None = None
) -> tuple[LabelledImages, Tensor]:
    """Returns the readable images in their order, and their features. Every rank gets the same."""
    rank_positions, features = rank_features(run, images, set_name, extract)
    positions = all_gather_rows(rank_positions).sort().values
    readable = images[positions.numpy()]
    if run.world.size == 1:
        return readable, features

    # A rank that got no image does not know the features' width.
    width = int(all_gather_rows(torch.tensor([features.shape[1]])).max())
    gathered = torch.zeros(len(positions), width)
    if len(rank_positions):
        gathered[torch.searchsorted(positions, rank_positions)] = features
    # The sum is taken in place, so that no rank holds a second copy.
    for rows in gathered.split(_ROWS_REDUCED_AT_ONCE):
        all_reduce_sum(rows)
    return readable, gathered
