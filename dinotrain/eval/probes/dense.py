"""Linear probes on patch features: BatchNorm and a 1×1 convolution, for segmentation and for depth."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.augment.crops import as_float
from dinotrain.data.transfer import to_device
from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.errors import UserError
from dinotrain.eval.probes.fitting import Fitting, Resumable, require_finite, take_step
from dinotrain.eval.probes.mask_values import MaskValues
from dinotrain.eval.probes.pairs import Pair, resize_target
from dinotrain.inference.features import Inference
from dinotrain.models.resize import resize

NOTHING = -1  # in a target: the pixel does not count
MIN_DEPTH, BINS = 0.001, 256
NYU_FRAME, NYU_WINDOW = (480, 640), (slice(45, 471), slice(41, 601))

Prepare = Callable[[np.ndarray], Tensor]  # from a file's values to a target


class Head:
    def __init__(self, fit: Fitting, dim: int, outputs: int, device: torch.device) -> None:
        self.weight = fit.weights(outputs, dim, 1, 1, device=device)
        self.bias, self.shift = (torch.zeros(width, device=device, requires_grad=True) for width in (outputs, dim))
        self.gain = torch.ones(dim, device=device, requires_grad=True)
        self.running = torch.full((2, dim), torch.nan, device=device)  # mean and variance, once there are any

    def parameters(self) -> list[Tensor]:
        return [self.weight, self.bias, self.shift, self.gain]

    def observe(self, maps: Tensor) -> Tensor:
        """The statistics of all ranks' `maps`. The features are frozen, so no gradient runs through them."""
        sums = torch.stack(
            [part.sum((0, 2, 3), dtype=torch.float64) for part in (torch.ones_like(maps), maps, maps**2)]
        )
        count, total, squares = all_reduce_sum(sums)
        now = torch.stack([total / count, (squares / count - (total / count) ** 2).clamp_min(0)]).float()
        self.running.copy_(now.where(self.running.isnan(), self.running.lerp(now, 0.1)))
        return now

    def __call__(self, maps: Tensor, statistics: Tensor | None = None) -> Tensor:
        mean, variance = self.running if statistics is None else statistics
        return F.conv2d(F.batch_norm(maps, mean, variance, self.gain, self.shift), self.weight, self.bias)


@dataclass(frozen=True)
class Augmentation:
    crop: tuple[int, int]
    scales: tuple[float, float] = (1, 1)
    degrees: float = 0
    dropout: float = 0


def segmentation(run: Inference, settings: EvalSettings, train: list[Pair], val: list[Pair]) -> dict[str, Any]:
    size, scanned = run.viewing.size, [*train, *val][run.world.rank :: run.world.size]
    found = run.each(
        lambda n: MaskValues.of(scanned[n].read_target(run.viewing.max_pixels)), range(len(scanned)), "masks", " files"
    )
    own = MaskValues.total(found)
    in_masks = MaskValues.total(on_all_ranks(lambda: own))
    values = in_masks.classes(settings.ignore, train[0].target, "ignore")
    prepare = class_numbering(values)
    fit = Fitting.of(settings, run.world, len(train), 16, 32, 200)
    head, peak = Head(fit, run.stored.spec.dim, len(values), run.device), settings.lr or 1e-3
    optimizer = torch.optim.AdamW(head.parameters(), peak, weight_decay=1e-3)
    resumable = Resumable(run, [*head.parameters(), head.running], optimizer)
    for step, maps, targets in _steps(
        run, settings, fit, resumable, train, prepare, Augmentation((size, size), (0.5, 2), dropout=0.1)
    ):
        logits, pixels = head(maps, head.observe(maps)), all_reduce_sum((targets != NOTHING).sum()).clamp_min(1)
        for own_logits, target in zip(logits, targets.long(), strict=True):  # one at a time, because they are large
            scores = resize(own_logits.movedim(0, -1), target.shape, "bilinear")
            losses = F.cross_entropy(scores.flatten(0, 1), target.flatten(), ignore_index=NOTHING, reduction="none")
            (losses.sum() / pixels).backward(retain_graph=True)
        take_step(optimizer, fit.rate(step, 1500 / 40_000))
    require_finite(optimizer)
    confusion = torch.zeros(len(values), len(values), dtype=torch.long)
    with torch.no_grad():
        for image, target in _whole_images(run, val, prepare):
            logits = F.interpolate(_in_windows(run, head, image), target.shape, mode="bilinear")
            confusion += confusion_matrix(target.long(), logits[0].argmax(0).cpu(), len(values))
    ious = class_ious(all_reduce_sum(confusion))
    by_class = {
        f"{value:g}": 100 * iou for value, iou in zip(values, ious.tolist(), strict=True) if not math.isnan(iou)
    }
    accuracy = 100 * int(confusion.trace()) / max(int(confusion.sum()), 1)
    figures = {"mIoU": 100 * float(ious.nanmean()), "pixel_accuracy": accuracy, "scored": len(val)}
    ignored = sorted(in_masks.pixels.keys() - set(values))
    return {**figures, **fit.describe(), "lr": peak, "IoU": by_class, "ignored": ignored}


def class_numbering(values: list[float]) -> Prepare:
    """The way from a mask to positions among the sorted `values` that are classes."""
    classes = np.array(values)
    return lambda mask: torch.from_numpy(np.where(np.isin(mask, classes), classes.searchsorted(mask), NOTHING))


def confusion_matrix(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    return (truth * classes + predicted)[truth != NOTHING].bincount(minlength=classes**2).view(classes, classes)


def class_ious(confusion: Tensor) -> Tensor:
    """NaN for a class that is neither present nor predicted."""
    return confusion.diag().double() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def depth(run: Inference, settings: EvalSettings, train: list[Pair], val: list[Pair]) -> dict[str, Any]:
    def prepare(values: np.ndarray) -> Tensor:
        unit = (
            1 if values.dtype.kind == "f" else settings.max_depth / 255 if values.itemsize == 1 else settings.depth_unit
        )
        metres = torch.from_numpy((values * np.float64(unit)).astype(np.float32))
        return metres.where((metres > MIN_DEPTH) & (metres <= settings.max_depth), NOTHING)

    has_units = False
    for pairs in (train, val):
        examples = [pair.read_target(run.viewing.max_pixels) for pair in pairs[:: max(len(pairs) // 16, 1)]]
        has_units |= any(one.dtype.kind != "f" and one.itemsize > 1 for one in examples)
        if 2 * sum(int((prepare(one) > 0).sum()) for one in examples) <= sum(int((one > 0).sum()) for one in examples):
            raise UserError(f"most depths in {pairs[0].target.parent} are out of range; set depth_unit= or max_depth=")
    if not has_units and settings.depth_unit != EvalSettings().depth_unit:
        raise UserError("depth_unit has no effect on these maps: floats are metres, and 8 bits span max_depth")
    fit, patch = Fitting.of(settings, run.world, len(train), 16, 25, 600), run.stored.spec.least_side
    head, peak = Head(fit, run.stored.spec.dim, BINS, run.device), settings.lr or 3e-4
    optimizer = torch.optim.AdamW(head.parameters(), peak, betas=(0.9, 0.99), weight_decay=1e-4)
    bins = torch.linspace(MIN_DEPTH, settings.max_depth, BINS, device=run.device)

    def predict(maps: Tensor, size: torch.Size, statistics: Tensor | None = None) -> Tensor:
        weights = head(maps, statistics).relu() + 0.1
        depths = torch.einsum("nbhw,b->nhw", weights, bins) / weights.sum(1)
        return resize(depths.movedim(0, -1), size, "bilinear").movedim(-1, 0)

    rows, columns = (max(round(run.viewing.size * side / NYU_FRAME[0] / patch), 1) * patch for side in (416, 544))
    resumable = Resumable(run, [*head.parameters(), head.running], optimizer)
    for step, maps, targets in _steps(
        run, settings, fit, resumable, train, prepare, Augmentation((rows, columns), degrees=2.5)
    ):
        valid = targets != NOTHING
        errors = (predict(maps, targets.shape[1:], head.observe(maps))[valid] + 0.001).log() - (
            targets[valid] + 0.001
        ).log()
        sums = torch.stack([errors.new_full((), len(errors)), errors.sum(), errors.square().sum()])
        count, total, squares = sums - sums.detach() + all_reduce_sum(sums.detach().clone())
        mean = total / count.clamp_min(1)
        variance = (squares / count.clamp_min(1) - mean**2) * (step >= min(100, fit.steps // 10))
        (variance + 0.15 * mean**2).clamp_min(1e-12).sqrt().backward()
        take_step(optimizer, fit.rate(step, 1 / 3), clip=35)
    require_finite(optimizer)
    totals = torch.zeros(4, dtype=torch.float64)
    with torch.no_grad():
        for image, target in _whole_images(run, val, prepare):
            both = predict(feature_maps(run, torch.stack([image, image.flip(-1)])), target.shape).cpu()
            totals += depth_errors((both[0] + both[1].flip(-1)) / 2, target)
    scored, *summed = all_reduce_sum(totals).tolist()
    if not scored:
        raise UserError("no depth map of val has a depth in range; set depth_unit= or max_depth=")
    scores = {name: total / scored for name, total in zip(("RMSE", "abs_rel", "delta1"), summed, strict=True)}
    return {**scores, "scored": int(scored), **fit.describe(), "lr": peak}


def depth_errors(predicted: Tensor, truth: Tensor) -> Tensor:
    """1, and one image's RMSE, relative error and share within 25%; or zeros. Of NYUv2's frame, its usual window."""
    if truth.shape == NYU_FRAME:
        predicted, truth = predicted[NYU_WINDOW], truth[NYU_WINDOW]
    predicted, truth = predicted[truth != NOTHING].double(), truth[truth != NOTHING].double()
    near = torch.maximum(predicted / truth, truth / predicted) < 1.25
    figures = (
        (predicted - truth).square().mean().sqrt(),
        ((predicted - truth).abs() / truth).mean(),
        near.double().mean(),
    )
    return truth.new_tensor([1, *figures] if len(truth) else [0] * 4)


@torch.no_grad()
def feature_maps(run: Inference, images: Tensor) -> Tensor:
    """[images, D, rows, columns]"""
    grid, maps = [side // run.backbone.spec.patch_size for side in images.shape[2:]], []
    for part in images.split(run.settings.batch) if len(images) else ():
        patches = run.encoder.apply(lambda images: run.backbone(images).patches, part)
        maps.append(patches.float().mT.unflatten(2, grid))
    return torch.cat(maps) if maps else images.new_empty(0, run.backbone.spec.dim, *grid)


def _steps(
    run: Inference,
    settings: EvalSettings,
    fit: Fitting,
    resumable: Resumable,
    pairs: list[Pair],
    prepare: Prepare,
    how: Augmentation,
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each step's number, and this rank's feature maps and targets."""
    how = how if settings.augment else Augmentation(how.crop)

    def read(step: int) -> list[Tensor]:
        own = fit.own(step)
        shapes = (len(run.viewing.mean), *how.crop), how.crop, (run.backbone.spec.dim, 1, 1)
        images, targets, kept = (torch.empty(len(own), *shape) for shape in shapes)
        for row, (place, rng) in enumerate(own):
            image, target = pairs[place].read(run.viewing.decoding())
            images[row], targets[row] = training_view(
                run, image, prepare(target), how, rng if settings.augment else None
            )
            kept[row] = torch.from_numpy(rng.random(shapes[2]) >= how.dropout) / (1 - how.dropout)
        return [images, targets, kept]

    first = resumable.restore()
    for step, batch in enumerate(run.each(read, range(first, fit.steps), "training", " steps"), first):
        images, targets, kept = to_device(batch, run.device)
        yield step, feature_maps(run, images) * kept, targets
        resumable.after(step)


def training_view(
    run: Inference, image: Tensor, target: Tensor, how: Augmentation, rng: np.random.Generator | None
) -> tuple[Tensor, Tensor]:
    """Normalised. Without `rng`, the centre."""
    image = as_float(_scaled(image, run.viewing.size * (rng.uniform(*how.scales) if rng else 1), 1))
    if rng:
        brightness, contrast = 1 + rng.uniform(-0.2, 0.2, 2) * (rng.random(2) < 0.5)
        image = brightness * torch.lerp(image.mean(), image, contrast)
    image = run.viewing.normalise(image[None])
    target = (
        resize_target(target, image.shape[2:])[None, None] - NOTHING
    )  # so that padding with zeros counts as nothing
    (height, width), (rows, columns) = image.shape[2:], how.crop
    top, left = (
        round((side - crop) * (rng.random() if rng else 0.5)) for side, crop in ((height, rows), (width, columns))
    )
    image, target = (F.pad(one, (-left, left + columns - width, -top, top + rows - height)) for one in (image, target))
    if rng and how.degrees:
        angle = math.radians(rng.uniform(-how.degrees, how.degrees))
        cos, sin = math.cos(angle), math.sin(angle)
        turn = torch.tensor([[[cos, -sin * rows / columns, 0], [sin * columns / rows, cos, 0]]])
        grid = F.affine_grid(turn, [1, 1, rows, columns], align_corners=False)
        image, target = (
            F.grid_sample(one, grid, mode, align_corners=False)
            for one, mode in ((image, "bilinear"), (target, "nearest"))
        )
    if rng and rng.random() < 0.5:
        image, target = image.flip(-1), target.flip(-1)
    return image[0], target[0, 0] + NOTHING


def _scaled(image: Tensor, shorter_side: float, multiple: int) -> Tensor:
    sides = [
        max(round(side * shorter_side / min(image.shape[1:]) / multiple), 1) * multiple for side in image.shape[1:]
    ]
    return F.interpolate(image[None], sides, mode="bilinear", antialias=True)[0]


def _whole_images(run: Inference, pairs: list[Pair], prepare: Prepare) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share. Targets keep their own size."""

    def read(number: int) -> tuple[Tensor, Tensor]:
        image, target = pairs[number].read(run.viewing.decoding())
        return _scaled(image, run.viewing.size, run.backbone.spec.patch_size), prepare(target)

    for image, target in run.each(read, range(run.world.rank, len(pairs), run.world.size), "val", " images"):
        yield run.viewing.on_device(image[None], run.device)[0], target


def _in_windows(run: Inference, head: Head, image: Tensor) -> Tensor:
    """Logits at the image's size, averaged over square windows that overlap by a third."""
    size = min(image.shape[1:])
    tops, lefts = ([*range(0, side - size, max(2 * size // 3, 1)), side - size] for side in image.shape[1:])
    total, count = image.new_zeros(1, len(head.bias), *image.shape[1:]), image.new_zeros(image.shape[1:])
    for window in ((..., slice(top, top + size), slice(left, left + size)) for top in tops for left in lefts):
        total[window] += F.interpolate(head(feature_maps(run, image[None][window])), size, mode="bilinear")
        count[window] += 1
    return total / count
