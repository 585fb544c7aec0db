"""What the tasks `segmentation` and `depth` share: a linear head on frozen patch features, and its batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.data.augment.crops import as_float
from dinotrain.data.device_transfer import to_device
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.eval.datasets.pairs import IGNORED_PIXEL, Pair, resize_target
from dinotrain.eval.probes.training import ProbeSchedule, new_probe_weight
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import patch_maps
from dinotrain.inference.views import Viewing
from dinotrain.inference.whole_images import resize_shorter_side

PrepareTarget = Callable[[np.ndarray], Tensor]  # Maps the values in a file to class numbers or to metres.
_BATCH_NORM_MOMENTUM = 0.1
_BATCH_NORM_EPSILON = 1e-5


class DenseBatch(NamedTuple):
    feature_maps: Tensor  # [images, D, rows, columns]
    targets: Tensor  # [images, H, W]


@dataclass(frozen=True)
class DenseAugmentation:
    """A task's random views. Brightness, contrast and a horizontal flip are drawn too."""

    scales: tuple[float, float] = (1, 1)
    max_degrees: float = 0
    channel_dropout: float = 0  # of the features


class NormalisedConv:
    """BatchNorm over the images of all ranks, followed by a 1×1 convolution."""

    def __init__(self, dim: int, outputs: int, seed: int, device: torch.device) -> None:
        self.weight = new_probe_weight((outputs, dim, 1, 1), seed, device)
        self.bias = torch.zeros(outputs, device=device, requires_grad=True)
        self.norm_bias = torch.zeros(dim, device=device, requires_grad=True)
        self.norm_weight = torch.ones(dim, device=device, requires_grad=True)
        # The running mean and variance. They are NaN until the first batch sets them.
        self.running_statistics = torch.full((2, dim), torch.nan, device=device)

    def parameters(self) -> list[Tensor]:
        return [self.weight, self.bias, self.norm_bias, self.norm_weight]

    def __call__(self, maps: Tensor) -> Tensor:
        """Returns [images, outputs, rows, columns] for a training batch. Every rank must call this."""
        mean, variance = self._update_statistics(maps)
        normalised = F.batch_norm(maps, mean, variance, self.norm_weight, self.norm_bias, eps=_BATCH_NORM_EPSILON)
        return F.conv2d(normalised, self.weight, self.bias)

    @torch.no_grad()
    def folded(self) -> tuple[Tensor, Tensor]:
        """Returns the weight [outputs, D] and the bias of one linear layer that does the same after training."""
        mean, variance = self.running_statistics.double()
        scale = self.norm_weight / (variance + _BATCH_NORM_EPSILON).sqrt()
        weight = self.weight.flatten(1).double()
        bias = self.bias + weight @ (self.norm_bias - mean * scale)
        return (weight * scale).float(), bias.float()

    def _update_statistics(self, maps: Tensor) -> Tensor:
        """Returns the batch's mean and variance. The features are frozen, so those need no gradient."""
        sums = [values.sum((0, 2, 3), dtype=torch.float64) for values in (torch.ones_like(maps), maps, maps**2)]
        count, total, squares = all_reduce_sum(torch.stack(sums))
        mean = total / count
        variance = (squares / count - mean**2).clamp_min(0)
        statistics = torch.stack([mean, variance]).float()
        running = self.running_statistics
        running.copy_(torch.where(running.isnan(), statistics, running.lerp(statistics, _BATCH_NORM_MOMENTUM)))
        return statistics


@torch.no_grad()
def _feature_maps(run: Inference, images: Tensor) -> Tensor:
    """Returns the patch features of normalised images, as [images, D, rows, columns]."""
    spec = run.backbone.spec
    grid = [side // spec.patch_size for side in images.shape[2:]]
    if not len(images):
        return images.new_empty(0, spec.dim, *grid)
    extract = partial(patch_maps, run.backbone)
    return torch.cat([run.encoder.apply(extract, batch) for batch in images.split(run.settings.batch)])


def training_batches(
    run: Inference,
    schedule: ProbeSchedule,
    pairs: list[Pair],
    prepare: PrepareTarget,
    crop: tuple[int, int],
    augmentation: DenseAugmentation | None,
    steps: range,
) -> Iterator[DenseBatch]:
    """Yields this rank's share of each step's batch. Without `augmentation`, the views are centre crops."""
    viewing = run.viewing
    dim = run.backbone.spec.dim

    def read_step(step: int) -> list[Tensor]:
        drawn = schedule.rank_images(step)
        images = torch.empty(len(drawn), len(viewing.mean), *crop)
        targets = torch.empty(len(drawn), *crop)
        dropout_scales = torch.ones(len(drawn), dim, 1, 1)
        for row, (position, rng) in enumerate(drawn):
            image, values = pairs[position].read(viewing.decoding())
            if augmentation is None:
                images[row], targets[row] = _centre_view(viewing, image, prepare(values), crop)
                continue
            images[row], targets[row] = _random_view(viewing, image, prepare(values), crop, augmentation, rng)
            is_kept = torch.from_numpy(rng.random((dim, 1, 1)) >= augmentation.channel_dropout)
            dropout_scales[row] = is_kept / (1 - augmentation.channel_dropout)
        return [images, targets, dropout_scales]

    for batch in run.load_each(read_step, steps, "training", " steps"):
        images, targets, dropout_scales = to_device(batch, run.device)
        yield DenseBatch(_feature_maps(run, images) * dropout_scales, targets)


def _centre_view(viewing: Viewing, image: Tensor, target: Tensor, crop: tuple[int, int]) -> tuple[Tensor, Tensor]:
    image = as_float(resize_shorter_side(image, viewing.size))
    image = viewing.normalise(image[None])[0]
    return _crop_pair(image, target, crop, down=0.5, across=0.5)


def _random_view(
    viewing: Viewing,
    image: Tensor,
    target: Tensor,
    crop: tuple[int, int],
    augmentation: DenseAugmentation,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    scale = rng.uniform(*augmentation.scales)
    image = as_float(resize_shorter_side(image, viewing.size * scale))

    # Brightness and contrast each change by up to 20%, in half of the views.
    changes = rng.uniform(-0.2, 0.2, 2)
    is_applied = rng.random(2) < 0.5
    brightness, contrast = 1 + changes * is_applied
    image = brightness * torch.lerp(image.mean(), image, contrast)
    image = viewing.normalise(image[None])[0]

    image, target = _crop_pair(image, target, crop, down=rng.random(), across=rng.random())
    if augmentation.max_degrees:
        degrees = rng.uniform(-augmentation.max_degrees, augmentation.max_degrees)
        image, target = _rotate_pair(image, target, degrees)
    if rng.random() < 0.5:
        return image.flip(-1), target.flip(-1)
    return image, target


def _crop_pair(
    image: Tensor, target: Tensor, crop: tuple[int, int], down: float, across: float
) -> tuple[Tensor, Tensor]:
    """Resizes the target to the image, and crops or pads both. `down` and `across` place the crop, from 0 to 1."""
    height, width = image.shape[1:]
    target = resize_target(target, (height, width))
    top = round((height - crop[0]) * down)
    left = round((width - crop[1]) * across)
    padding = (-left, left + crop[1] - width, -top, top + crop[0] - height)  # Negative padding crops.
    return F.pad(image, padding), F.pad(target, padding, value=IGNORED_PIXEL)


def _rotate_pair(image: Tensor, target: Tensor, degrees: float) -> tuple[Tensor, Tensor]:
    height, width = target.shape
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    rotation = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(rotation, [1, 1, height, width], align_corners=False)
    image = F.grid_sample(image[None], grid, "bilinear", align_corners=False)[0]
    # `grid_sample` fills the corners with zeros, which this shift turns into ignored pixels.
    shifted = F.grid_sample(target[None, None] - IGNORED_PIXEL, grid, "nearest", align_corners=False)
    return image, shifted[0, 0] + IGNORED_PIXEL
