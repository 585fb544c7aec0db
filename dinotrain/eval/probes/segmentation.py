"""The task `segmentation`: a linear probe that gives each pixel a class, scored by mean IoU."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.eval.datasets.masks import MaskValues, number_mask_classes
from dinotrain.eval.datasets.pairs import IGNORED_PIXEL, Pair
from dinotrain.eval.metrics import class_ious, confusion_matrix
from dinotrain.eval.probes.dense import DenseAugmentation, DenseBatch, NormalisedConv, training_batches
from dinotrain.eval.probes.dense_validation import predict_validation_images
from dinotrain.eval.probes.result import TaskResult
from dinotrain.eval.probes.training import OptimizerProbe, ProbeSchedule, train_probe
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import SegmentationHead
from dinotrain.models.resize import resize

_DEFAULT_LR = 1e-3
_AUGMENTATION = DenseAugmentation(scales=(0.5, 2), channel_dropout=0.1)


class _SegmentationProbe(OptimizerProbe[DenseBatch]):
    def __init__(self, layer: NormalisedConv, lr: float) -> None:
        self._layer = layer
        optimizer = torch.optim.AdamW(layer.parameters(), lr, weight_decay=1e-3)
        super().__init__(optimizer, buffers=[layer.running_statistics])

    def backward(self, batch: DenseBatch, step: int) -> None:
        """The loss is the mean cross-entropy over the labelled pixels of all ranks."""
        logits = self._layer(batch.feature_maps)
        labelled_pixels = all_reduce_sum((batch.targets != IGNORED_PIXEL).sum()).clamp_min(1)
        # Logits at the size of the mask are large, so the images take turns.
        for patch_logits, target in zip(logits, batch.targets.long(), strict=True):
            pixel_logits = resize(patch_logits.movedim(0, -1), target.shape, "bilinear").flatten(0, 1)
            losses = F.cross_entropy(pixel_logits, target.flatten(), ignore_index=IGNORED_PIXEL, reduction="none")
            (losses.sum() / labelled_pixels).backward(retain_graph=True)


def segmentation(run: Inference, settings: EvalSettings, train: list[Pair], val: list[Pair]) -> TaskResult:
    mask_values = _count_mask_values(run, [*train, *val])
    class_values = mask_values.classes(settings.ignore, train[0].target, "ignore")
    prepare = partial(number_mask_classes, class_values=class_values)

    lr = settings.lr or _DEFAULT_LR
    schedule = ProbeSchedule.of(
        settings, run.world, len(train), batch_size=16, epochs=32, min_steps=200, warmup_share=1500 / 40_000
    )
    layer = NormalisedConv(run.stored.spec.dim, len(class_values), settings.seed, run.device)
    crop = (run.viewing.size, run.viewing.size)
    augmentation = _AUGMENTATION if settings.augment else None
    load_batches = partial(training_batches, run, schedule, train, prepare, crop, augmentation)
    train_probe(run, _SegmentationProbe(layer, lr), schedule, load_batches)

    head = SegmentationHead(*layer.folded(), class_values)
    confusion = torch.zeros(len(class_values), len(class_values), dtype=torch.long)

    def score_image(predicted: Tensor, target: Tensor) -> float:
        image_confusion = confusion_matrix(target.long(), predicted, len(class_values))
        confusion.add_(image_confusion)
        return 100 * float(class_ious(image_confusion).nanmean())

    predictions = predict_validation_images(run, settings, head, val, prepare, score_image)
    ious = class_ious(all_reduce_sum(confusion))
    iou_by_value = {}
    for value, iou in zip(class_values, ious.tolist(), strict=True):
        if not math.isnan(iou):
            iou_by_value[f"{value:g}"] = 100 * iou
    scores = {
        "mIoU": 100 * float(ious.nanmean()),
        "pixel_accuracy": 100 * int(confusion.trace()) / max(int(confusion.sum()), 1),
        "scored": len(val),
        **schedule.describe(),
        "lr": lr,
        "IoU": iou_by_value,
        "ignored": sorted(mask_values.pixels.keys() - set(class_values)),
    }
    return TaskResult(scores, head, replace(predictions, confusion=confusion))


def _count_mask_values(run: Inference, pairs: list[Pair]) -> MaskValues:
    """Reads every mask, with the ranks sharing the work."""

    def count(number: int) -> MaskValues:
        return MaskValues.of(pairs[number].read_target(run.viewing.max_pixels))

    numbers = range(run.world.rank, len(pairs), run.world.size)
    rank_values = MaskValues.total(run.load_each(count, numbers, "masks", " files"))
    return MaskValues.total(on_all_ranks(lambda: rank_values))
