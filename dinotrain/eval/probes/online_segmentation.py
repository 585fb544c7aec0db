"""A segmentation probe that is fast enough for a training run: ridge regression from each patch to its classes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.crops import centre_view, stack_crops
from dinotrain.data.device_transfer import to_device
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.loader_failures import read_together
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.eval.datasets.masks import MaskValues, number_mask_classes
from dinotrain.eval.datasets.pairs import IGNORED_PIXEL, Pair, find_pairs, grouped_images, resize_target
from dinotrain.eval.metrics import class_ious, confusion_matrix
from dinotrain.inference.views import Viewing
from dinotrain.models.network import Network

_MAX_IMAGES = 1000
_VAL_SHARE = 0.25
_RIDGE_PENALTY = 1e-3  # relative to the mean of the normal equations' diagonal


@dataclass(frozen=True)
class OnlineSegmentation:
    train: list[Pair]
    val: list[Pair]
    classes: list[float]  # their values in the masks

    @classmethod
    def of(cls, path: str, config: Config) -> "OnlineSegmentation":
        pairs = find_pairs(path, "segmentation", "eval.dense", config.eval.mask_suffix)
        if len(pairs) < 2:
            raise UserError(f"eval.dense={path} needs at least two images with masks")
        # The other `data.*` settings describe `data.path`, and not these images.
        grouping = SourceConfig(group="image" if config.data.group == "image" else None)
        images = grouped_images(pairs, grouping, "eval.dense", for_holdout=True)[:_MAX_IMAGES]

        masks = (pairs[index].read_target(config.data.max_pixels) for index in images.indices)
        mask_values = MaskValues.total(MaskValues.of(mask) for mask in masks)
        classes = mask_values.classes(config.eval.ignore, pairs[images.indices[0]].target, "eval.ignore")
        train, val = images.hold_out(max(int(_VAL_SHARE * len(images)), 1), config.data)
        return cls([pairs[index] for index in train.indices], [pairs[index] for index in val.indices], classes)

    def score(self, config: Config, network: Network, world: World, device: torch.device, workers: Workers) -> float:
        """Returns the mIoU in percent, at the size of a global crop. Every rank must call this."""
        viewing = Viewing.of_run(config)
        batch_size = 2 * config.batch.micro
        grid = viewing.size // config.model.patch_size

        def encode(pairs: list[Pair]) -> Iterator[tuple[Tensor, Tensor]]:
            """Yields patch features [images, patches, D + 1], whose last entry is 1 for the bias, and the masks."""

            def read(start: int) -> tuple[Tensor, Tensor]:
                return self._read_batch(pairs[start : start + batch_size], viewing, batch_size)

            # Sharded weights need the same number of forward passes on every rank.
            stride = batch_size * world.size
            starts = range(world.rank * batch_size, math.ceil(len(pairs) / stride) * stride, stride)
            for pixels, masks in read_together(prefetch(read, starts, workers)):
                patches = network.features(viewing.on_device(pixels, device)).patches
                yield F.pad(patches.double(), (0, 1), value=1), to_device(masks, device)

        classes = len(self.classes)
        weights = _fit_ridge(encode(self.train), config.model.dim + 1, classes, grid, device)
        confusion = torch.zeros(classes, classes, dtype=torch.long, device=device)
        for patches, masks in encode(self.val):
            for patch_scores, mask in zip(patches @ weights, masks, strict=True):
                score_maps = patch_scores.T.reshape(1, classes, grid, grid).float()
                predicted = F.interpolate(score_maps, viewing.size, mode="bilinear")[0].argmax(0)
                confusion += confusion_matrix(mask, predicted, classes)
        return 100 * float(class_ious(all_reduce_sum(confusion)).nanmean().nan_to_num())

    def _read_batch(self, pairs: list[Pair], viewing: Viewing, batch_size: int) -> tuple[Tensor, Tensor]:
        """Returns the central squares of images and masks. Black images with ignored masks pad the batch."""
        side = viewing.size
        black = torch.zeros(len(viewing.mean), side, side, dtype=torch.uint8)
        views = [black] * batch_size
        masks = torch.full((batch_size, side, side), IGNORED_PIXEL)
        for row, pair in enumerate(pairs):
            image, values = pair.read(viewing.decoding())
            views[row] = centre_view(image, side, 1)
            height, width = values.shape
            square = min(height, width)
            top = (height - square) // 2
            left = (width - square) // 2
            mask = number_mask_classes(values[top : top + square, left : left + square], self.classes)
            masks[row] = resize_target(mask, (side, side))
        return stack_crops(views), masks


def _fit_ridge(
    batches: Iterable[tuple[Tensor, Tensor]], width: int, classes: int, grid: int, device: torch.device
) -> Tensor:
    """Returns weights [width, classes]. Each patch counts by its share of labelled pixels.

    The normal equations are summed over batches and ranks, so no rank holds all features, as scikit-learn would need.
    """
    sums = torch.zeros(width, width + classes, dtype=torch.float64, device=device)
    for patches, masks in batches:
        features = patches.flatten(0, 1)
        class_shares = _class_shares_by_patch(masks, classes, grid)
        labelled_shares = class_shares.sum(1, keepdim=True)
        sums += features.T @ torch.cat([features * labelled_shares, class_shares], 1)
    gram, products = all_reduce_sum(sums).split([width, classes], 1)
    penalty = _RIDGE_PENALTY * gram.diag().mean() + 1e-9
    return torch.linalg.solve(gram + penalty * torch.eye(width, device=device), products)


def _class_shares_by_patch(masks: Tensor, classes: int, grid: int) -> Tensor:
    """Returns [images × patches, classes]: the share of each patch's pixels that belongs to each class."""
    by_patch = masks.unflatten(1, (grid, -1)).unflatten(3, (grid, -1)).transpose(2, 3)  # [images, grid, grid, h, w]
    pixels = by_patch.reshape(len(masks) * grid**2, -1)
    counts = torch.zeros(len(pixels), 1 + classes, dtype=torch.float64, device=masks.device)
    counts.scatter_add_(1, pixels - IGNORED_PIXEL, torch.ones_like(pixels).double())  # Column 0 takes the ignored.
    return counts[:, 1:] / pixels.shape[1]
