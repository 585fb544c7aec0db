"""The task `depth`: a linear probe that predicts each pixel's depth as a weighted mean of depth bins."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.errors import UserError
from dinotrain.eval.datasets.pairs import IGNORED_PIXEL, Pair
from dinotrain.eval.metrics import NYU_FRAME, depth_errors
from dinotrain.eval.probes.dense import DenseAugmentation, DenseBatch, NormalisedConv, training_batches
from dinotrain.eval.probes.dense_validation import predict_validation_images
from dinotrain.eval.probes.result import TaskResult
from dinotrain.eval.probes.training import OptimizerProbe, ProbeSchedule, train_probe
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import MIN_DEPTH, DepthHead, binned_depths
from dinotrain.inference.predictions.pixel_files import MAX_UINT16
from dinotrain.models.resize import resize

_LOG_EPSILON = 0.001
_BINS = 256
_DEFAULT_LR = 3e-4
_AUGMENTATION = DenseAugmentation(max_degrees=2.5)
_NYU_TRAINING_CROP = (416, 544)
_MAPS_SAMPLED = 16


class _DepthProbe(OptimizerProbe[DenseBatch]):
    def __init__(self, run: Inference, schedule: ProbeSchedule, lr: float, max_depth: float) -> None:
        self.layer = NormalisedConv(run.stored.spec.dim, _BINS, schedule.seed, run.device)
        self._max_depth = max_depth
        self._loss_warmup_steps = min(100, schedule.steps // 10)
        optimizer = torch.optim.AdamW(self.layer.parameters(), lr, betas=(0.9, 0.99), weight_decay=1e-4)
        super().__init__(optimizer, buffers=[self.layer.running_statistics], max_grad_norm=35)

    def backward(self, batch: DenseBatch, step: int) -> None:
        """The loss is the scale-invariant log loss (SILog) over the valid pixels of all ranks."""
        depths = binned_depths(self.layer(batch.feature_maps), self._max_depth)
        predicted = resize(depths.movedim(0, -1), batch.targets.shape[1:], "bilinear").movedim(-1, 0)
        is_valid = batch.targets != IGNORED_PIXEL
        errors = (predicted[is_valid] + _LOG_EPSILON).log() - (batch.targets[is_valid] + _LOG_EPSILON).log()

        rank_sums = torch.stack([errors.new_full((), len(errors)), errors.sum(), errors.square().sum()])
        # These have the values of the sums over all ranks, and the gradients of this rank's sums.
        count, total, squares = rank_sums - rank_sums.detach() + all_reduce_sum(rank_sums.detach().clone())
        mean = total / count.clamp_min(1)
        variance = squares / count.clamp_min(1) - mean**2
        variance_weight = 0 if step < self._loss_warmup_steps else 1
        loss = (variance_weight * variance + 0.15 * mean**2).clamp_min(1e-12).sqrt()
        loss.backward()


def depth(run: Inference, settings: EvalSettings, train: list[Pair], val: list[Pair]) -> TaskResult:
    _check_depth_units(settings, train, val, run.viewing.max_pixels)
    prepare = partial(to_metres, settings=settings)

    lr = settings.lr or _DEFAULT_LR
    schedule = ProbeSchedule.of(
        settings, run.world, len(train), batch_size=16, epochs=25, min_steps=600, warmup_share=1 / 3
    )
    probe = _DepthProbe(run, schedule, lr, settings.max_depth)
    crop = _training_crop(run.viewing.size, run.stored.spec.least_side)
    augmentation = _AUGMENTATION if settings.augment else None
    train_probe(run, probe, schedule, partial(training_batches, run, schedule, train, prepare, crop, augmentation))

    head = DepthHead(*probe.layer.folded(), settings.max_depth, _unit_of_predictions(settings))
    totals = torch.zeros(4, dtype=torch.float64)

    def score_image(predicted: Tensor, target: Tensor) -> float:
        errors = depth_errors(predicted, target)
        totals.add_(errors)
        return float(errors[1] / errors[0])

    predictions = predict_validation_images(run, settings, head, val, prepare, score_image)
    scored, rmse, relative_error, share_close = all_reduce_sum(totals).tolist()
    if not scored:
        raise UserError("no depth map of val has a depth in range; set depth_unit= or max_depth=")
    scores = {
        "RMSE": rmse / scored,
        "abs_rel": relative_error / scored,
        "delta1": share_close / scored,
        "scored": int(scored),
        **schedule.describe(),
        "lr": lr,
    }
    return TaskResult(scores, head, predictions)


def _unit_of_predictions(settings: EvalSettings) -> float:
    """This is `depth_unit`, unless 16 bits of that would not reach `max_depth`."""
    unit = settings.depth_unit
    while settings.max_depth > MAX_UINT16 * unit:
        unit *= 10
    return unit


def _uses_depth_unit(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" and values.itemsize > 1


def to_metres(values: np.ndarray, settings: EvalSettings) -> Tensor:
    """Converts the values of a depth map. Depths that are out of range become IGNORED_PIXEL."""
    if _uses_depth_unit(values):
        unit = settings.depth_unit
    elif values.dtype.kind == "f":
        unit = 1
    else:
        unit = settings.max_depth / 255
    metres = torch.from_numpy((values * np.float64(unit)).astype(np.float32))
    is_in_range = (metres > MIN_DEPTH) & (metres <= settings.max_depth)
    return metres.where(is_in_range, IGNORED_PIXEL)


def _check_depth_units(settings: EvalSettings, train: list[Pair], val: list[Pair], max_pixels: int) -> None:
    """Reads a sample of each set's maps, and refuses settings that do not suit them."""
    uses_depth_unit = False
    for pairs in (train, val):
        sample = pairs[:: max(len(pairs) // _MAPS_SAMPLED, 1)]
        maps = [pair.read_target(max_pixels) for pair in sample]
        uses_depth_unit |= any(_uses_depth_unit(values) for values in maps)
        measured = sum(int((values > 0).sum()) for values in maps)
        in_range = sum(int((to_metres(values, settings) > 0).sum()) for values in maps)
        if 2 * in_range <= measured:
            raise UserError(f"most depths in {pairs[0].target.parent} are out of range; set depth_unit= or max_depth=")
    if not uses_depth_unit and settings.depth_unit != EvalSettings().depth_unit:
        raise UserError("depth_unit has no effect on these maps: floats are metres, and 8 bits span max_depth")


def _training_crop(image_size: int, patch: int) -> tuple[int, int]:
    """Scales NYUv2's usual crop to `image_size`, in whole patches."""

    def scale(side: int) -> int:
        return max(round(image_size * side / NYU_FRAME[0] / patch), 1) * patch

    return scale(_NYU_TRAINING_CROP[0]), scale(_NYU_TRAINING_CROP[1])
