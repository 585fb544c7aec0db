"""The task `linear`: trains a grid of linear classifiers on a frozen backbone at once, as DINOv2's protocol does."""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.probes.classification import (
    Hits,
    MicroBatches,
    batches_from_features,
    batches_from_images,
    percent_right,
    validation_hits,
)
from dinotrain.eval.probes.features import all_features
from dinotrain.eval.probes.result import TaskResult
from dinotrain.eval.probes.training import Probe, ProbeSchedule, new_probe_weight, train_probe
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.image_level import LinearHead

# These are for a batch of 256 images, and are scaled linearly.
LEARNING_RATES = [factor * 10.0**power for power, factor in product(range(-5, -1), (1, 2, 5))] + [0.1]
_FALLBACK_LEARNING_RATE = 0.01
_MOMENTUM = 0.9
_FOLDS = 5


class _Input(NamedTuple):
    """The features that a classifier gets."""

    blocks: int  # the CLS tokens of this many last blocks
    mean_patch: bool  # whether the mean patch feature follows them
    columns: slice  # where those are among the extracted features


class _LinearGrid(Probe[MicroBatches]):
    """A classifier for each input and each learning rate, trained by SGD with momentum.

    The classifiers of one input share a tensor. The update is written out, because `torch.optim.SGD` cannot give the
    rows of a tensor different learning rates.
    """

    def __init__(self, inputs: list[_Input], classes: int, schedule: ProbeSchedule, device: torch.device) -> None:
        self._inputs = inputs
        self._batch_size = schedule.batch_size
        self._peak_lrs = torch.tensor(LEARNING_RATES, device=device) * schedule.batch_size / 256
        self._weights = []
        for _, _, columns in inputs:
            shape = (len(LEARNING_RATES), classes, columns.stop - columns.start)
            self._weights.append(new_probe_weight(shape, schedule.seed, device))
        self._biases = torch.zeros(len(inputs), len(LEARNING_RATES), classes, device=device, requires_grad=True)
        parameters = [*self._weights, self._biases]
        self._velocities = [torch.zeros_like(parameter) for parameter in parameters]
        super().__init__(parameters, buffers=self._velocities)

    def logits(self, features: Tensor) -> Tensor:
        """Returns [images, inputs × learning rates, classes]."""
        products = []
        for (_, _, columns), weight in zip(self._inputs, self._weights, strict=True):
            products.append(torch.einsum("nd,rcd->nrc", features[:, columns], weight))
        return (torch.stack(products, 1) + self._biases).flatten(1, 2)

    def head(self, classifier: int, names: list[str]) -> LinearHead:
        """Returns one of the classifiers, by its position among the logits."""
        number, rate = divmod(classifier, len(LEARNING_RATES))
        blocks, mean_patch, _ = self._inputs[number]
        weight = self._weights[number][rate].clone()
        return LinearHead(weight, self._biases[number, rate].clone(), names, blocks=blocks, mean_patch=mean_patch)

    def backward(self, batch: MicroBatches, step: int) -> None:
        for features, labels in batch:
            logits = self.logits(features).mT  # [images, classes, classifiers]
            targets = labels[:, None].expand(-1, logits.shape[2])
            loss = F.cross_entropy(logits, targets, reduction="sum") / self._batch_size
            loss.backward()

    @torch.no_grad()
    def update(self, lr_scale: float) -> None:
        lrs = lr_scale * self._peak_lrs
        for parameter, velocity in zip(self.parameters, self._velocities, strict=True):
            assert parameter.grad is not None
            velocity.mul_(_MOMENTUM).add_(parameter.grad)
            row_lrs = lrs[:, None] if parameter is self._biases else lrs[:, None, None]
            parameter -= row_lrs * velocity

    def has_diverged(self) -> bool:
        """The highest learning rates may well diverge. Their classifiers then simply score badly."""
        return False


def linear(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> TaskResult:
    """Tries every learning rate on the CLS tokens of the last 1 and 4 blocks, with and without the mean patch."""
    spec = run.stored.spec
    blocks = min(4, spec.depth) if spec.has_attention else 1
    inputs = _list_inputs(blocks, spec.dim)

    def extract(images: Tensor) -> Tensor:
        return run.last_tokens(images, blocks).flatten(1).float()

    if settings.augment:
        schedule = _build_schedule(run, settings, len(train), min_steps=100)
        load_batches = partial(batches_from_images, run, schedule, train, extract, settings.augment)
    else:
        train, features = all_features(run, train, "train", extract)
        schedule = _build_schedule(run, settings, len(train), min_steps=1000)
        load_batches = partial(batches_from_features, run, schedule, train, features)
    grid = _LinearGrid(inputs, len(train.source.classes), schedule, run.device)
    train_probe(run, grid, schedule, load_batches)

    hits = validation_hits(run, val, extract, grid.logits, len(inputs) * len(LEARNING_RATES))
    probes = []
    for number, (probe_input, lr) in enumerate(product(inputs, LEARNING_RATES)):
        probe = {"blocks": probe_input.blocks, "mean_patch": probe_input.mean_patch, "lr": lr}
        probe["top1"] = percent_right(hits.top1[:, number])
        probe["top5"] = percent_right(hits.top5[:, number])
        probes.append(probe)
    chosen = choose_probes(hits.top1, val.group_codes()[hits.positions])
    rows = np.arange(len(chosen))
    best = _best_probe(hits)
    scores = {
        "top1": percent_right(hits.top1[rows, chosen]),
        "top5": percent_right(hits.top5[rows, chosen]),
        "scored": len(rows),
        **schedule.describe(),
        "best": probes[best],
        "probes": probes,
    }
    return TaskResult(scores, grid.head(best, train.source.classes), hits.predictions(val, best))


def _best_probe(hits: Hits) -> int:
    """Among the most accurate classifiers, returns the one whose probabilities best tell when it is right."""
    brier_scores = ((hits.answers[..., 1] - hits.top1) ** 2).sum(0)  # NaN, which sorts last, if it has diverged
    return int(np.lexsort([brier_scores, -hits.top1.sum(0)])[0])


def _list_inputs(blocks: int, dim: int) -> list[_Input]:
    """The extracted features are the CLS tokens of `blocks` blocks in order, and then the mean patch feature."""
    inputs = []
    for count in sorted({1, blocks}):
        start = (blocks - count) * dim
        inputs.append(_Input(count, mean_patch=False, columns=slice(start, blocks * dim)))
        inputs.append(_Input(count, mean_patch=True, columns=slice(start, (blocks + 1) * dim)))
    return inputs


def _build_schedule(run: Inference, settings: EvalSettings, images: int, min_steps: int) -> ProbeSchedule:
    batch_size = 1024 if images >= 128_000 else 128
    return ProbeSchedule.of(settings, run.world, images, batch_size=batch_size, epochs=10, min_steps=min_steps)


def choose_probes(is_right: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Chooses a classifier for each image of `is_right` [images, classifiers], by cross-validation over the groups.

    If the best of many classifiers were chosen on the scored images themselves, it would beat chance on pure noise.
    """
    _, group_numbers = np.unique(groups, return_inverse=True)
    folds = group_numbers % _FOLDS
    if not folds.any():  # A single group leaves no other fold, so this takes the widest input at a usual rate.
        first_of_last_input = is_right.shape[1] - len(LEARNING_RATES)
        return np.full(len(groups), first_of_last_input + LEARNING_RATES.index(_FALLBACK_LEARNING_RATE))
    chosen = np.empty(len(groups), int)
    for fold in np.unique(folds):
        chosen[folds == fold] = is_right[folds != fold].sum(0).argmax()
    return chosen
