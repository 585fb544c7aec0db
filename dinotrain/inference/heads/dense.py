"""Heads that give an answer for each pixel: a class, or a depth."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.inference.heads.base import Head
from dinotrain.models.backbone import Backbone

MIN_DEPTH = 0.001  # in metres
_MAX_STRIDE = 16
_LOGITS_AT_ONCE = 1 << 24


def dense_spec(spec: BackboneSpec) -> BackboneSpec:
    """A dense head gets a convolutional network's features resized to a stride of at most 16 pixels."""
    if spec.embeds_patches:
        return spec
    return replace(spec, patch_size=min(_MAX_STRIDE, spec.stride))


def patch_maps(backbone: Backbone, images: Tensor) -> Tensor:
    """Returns the patch features of normalised images, as [images, D, rows, columns]."""
    grid = [side // backbone.spec.patch_size for side in images.shape[2:]]
    maps: Tensor = backbone(images).patches.float().mT.unflatten(2, grid)
    return maps


class DenseHead(Head):
    """A linear layer on each patch's features. An image is predicted by `views`, then `forward`, then `merge`."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)  # [outputs, D]
        self.bias = nn.Buffer(bias)

    def views(self, image: Tensor) -> list[Tensor]:
        """Returns the views of a resized image [C, H, W] that the backbone gets. They all have one shape."""
        raise NotImplementedError

    def forward(self, maps: Tensor) -> Tensor:
        """Turns `patch_maps` into [views, outputs, rows, columns]."""
        # On a GPU, a convolution would round to TF32.
        return F.linear(maps.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)

    def merge(self, outputs: Tensor, image_shape: Sequence[int], size: Sequence[int]) -> Tensor:
        """Turns the outputs for the views of an image of `image_shape` (H, W) into a prediction of `size`."""
        raise NotImplementedError


class SegmentationHead(DenseHead):
    """It averages logits over square windows that overlap by a third, and predicts positions in `values`."""

    KIND = "segmentation"

    def __init__(self, weight: Tensor, bias: Tensor, values: Sequence[float]) -> None:
        super().__init__(weight, bias)
        self.values = list(values)  # each class's value in the masks

    def options(self) -> dict[str, Any]:
        return {"values": self.values}

    def views(self, image: Tensor) -> list[Tensor]:
        return [image[:, rows, columns] for rows, columns in _windows(image.shape[1:])]

    def merge(self, outputs: Tensor, image_shape: Sequence[int], size: Sequence[int]) -> Tensor:
        # The logits of all classes would not fit in memory at the size of a large image, so the classes take turns.
        pixels = max(size[0] * size[1], image_shape[0] * image_shape[1])
        classes_at_once = max(_LOGITS_AT_ONCE // pixels, 1)
        best_logits = outputs.new_full(size, -torch.inf)
        best_classes = outputs.new_zeros(size, dtype=torch.long)
        for first in range(0, len(self.values), classes_at_once):
            logits = _average_windows(outputs[:, first : first + classes_at_once], image_shape)
            best = F.interpolate(logits, tuple(size), mode="bilinear")[0].max(0)
            best_classes = torch.where(best.values > best_logits, first + best.indices, best_classes)
            best_logits = torch.maximum(best_logits, best.values)
        return best_classes


def _windows(image_shape: Sequence[int]) -> list[tuple[slice, slice]]:
    side = min(image_shape)
    stride = max(2 * side // 3, 1)
    spans = []
    for length in image_shape:
        starts = [*range(0, length - side, stride), length - side]
        spans.append([slice(start, start + side) for start in starts])
    return list(product(spans[0], spans[1]))


def _average_windows(logits: Tensor, image_shape: Sequence[int]) -> Tensor:
    """Turns the windows' logits [windows, classes, rows, columns] into those of the image, [1, classes, H, W]."""
    side = min(image_shape)
    if len(logits) == 1:
        return F.interpolate(logits, side, mode="bilinear")
    total = logits.new_zeros(1, logits.shape[1], *image_shape)
    count = logits.new_zeros(image_shape)
    for window_logits, (rows, columns) in zip(logits, _windows(image_shape), strict=True):
        total[..., rows, columns] += F.interpolate(window_logits[None], side, mode="bilinear")
        count[rows, columns] += 1
    return total / count


class DepthHead(DenseHead):
    """It averages the depths for an image and for its mirror image, and predicts metres."""

    KIND = "depth"

    def __init__(self, weight: Tensor, bias: Tensor, max_depth: float, unit: float) -> None:
        super().__init__(weight, bias)
        self.max_depth = max_depth
        self.unit = unit  # metres for each unit of the 16-bit maps that are written

    def options(self) -> dict[str, Any]:
        return {"max_depth": self.max_depth, "unit": self.unit}

    def views(self, image: Tensor) -> list[Tensor]:
        return [image, image.flip(-1)]

    def forward(self, maps: Tensor) -> Tensor:
        return binned_depths(super().forward(maps), self.max_depth)[:, None]

    def merge(self, outputs: Tensor, image_shape: Sequence[int], size: Sequence[int]) -> Tensor:
        plain, mirrored = outputs
        depths = (plain + mirrored.flip(-1)) / 2
        return F.interpolate(depths[None], tuple(size), mode="bilinear")[0, 0]


def binned_depths(logits: Tensor, max_depth: float) -> Tensor:
    """Turns [images, bins, rows, columns] into metres, as a weighted mean of evenly spaced depths."""
    bin_depths = torch.linspace(MIN_DEPTH, max_depth, logits.shape[1], device=logits.device)
    bin_weights = logits.relu() + 0.1
    return torch.einsum("nbhw,b->nhw", bin_weights, bin_depths) / bin_weights.sum(1)
