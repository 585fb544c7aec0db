"""The tasks `logistic`, `multilabel`, `regression` and `fewshot`.

They are solved on frozen CLS features, so they have no learning rate to choose.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval import metrics
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.targets import targets_of
from dinotrain.eval.probes.features import all_features
from dinotrain.eval.probes.logistic import LinearModel, fit_classes, fit_labels
from dinotrain.eval.probes.result import ImagePredictions, TaskResult
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.image_level import VOTE_TEMPERATURE, LinearHead, Output
from dinotrain.inference.pooling import mean_by_pool, pool_column

_FEW_SHOT_EPISODES = 20


class _Samples(NamedTuple):
    """A row for each image or, with the setting `pool`, for each slide or patient."""

    features: np.ndarray  # float64 [samples, D]
    targets: np.ndarray  # [samples] of class numbers, or [samples, targets]
    groups: np.ndarray
    images: LabelledImages  # with `pool`, the first of each
    pools: list[str] | None = None


def frozen_probe(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> TaskResult:
    """Only the main rank gets the head and the predictions."""
    train_samples = _compute_samples(run, settings, train, "train")
    val_samples = _compute_samples(run, settings, val, "val")
    heads: list[LinearHead] = []

    def solve() -> dict[str, Any]:
        if settings.task == "fewshot":
            scores = _few_shot(settings, train_samples, val_samples)
            heads.append(_class_mean_head(train_samples))
            return scores
        heads.append(_fit_linear_head(settings, train_samples, run.device))
        scorer = _scorer(heads[0], train_samples, val_samples)
        return metrics.with_intervals(scorer, val_samples.groups, settings.bootstrap, settings.seed)

    scores = on_main_rank_patiently(solve) | {"scored": len(val_samples.targets)}
    if not heads:
        return TaskResult(scores)
    answers = heads[0].answers(torch.from_numpy(val_samples.features)).numpy()
    return TaskResult(scores, heads[0], ImagePredictions(val_samples.images, answers, val_samples.pools))


def _compute_samples(run: Inference, settings: EvalSettings, images: LabelledImages, set_name: str) -> _Samples:
    images, features = all_features(run, images, set_name)
    samples = _Samples(features.double().numpy(), images.labels, images.group_codes(settings.pool), images)
    if not settings.pool:
        return samples

    column = pool_column(images.source, settings.pool, images.indices)
    codes, first_images, pools = np.unique(column.codes, return_index=True, return_inverse=True)
    pool_targets = samples.targets[first_images]
    differs = (samples.targets != pool_targets[pools]).reshape(len(images), -1).any(1)
    if differs.any():
        name = column.values[column.codes[differs.argmax()]]
        raise UserError(f"pool={settings.pool} joins images with different labels, as in {name!r}")
    _, means = mean_by_pool([(pools, samples.features)], len(first_images), features.shape[1])
    names = [column.values[code] for code in codes]
    return _Samples(means, pool_targets, samples.groups[first_images], images[first_images], names)


def _fit_linear_head(settings: EvalSettings, train: _Samples, device: torch.device) -> LinearHead:
    """Fits the task's model to standardised features."""
    mean = train.features.mean(0)
    deviation = train.features.std(0)
    deviation[deviation == 0] = 1
    features = (train.features - mean) / deviation

    source = train.images.source
    if settings.task == "regression":
        model = _fit_ridge(features, train.targets, settings.l2)
        names = settings.targets
        output = Output.NUMBERS
    elif settings.task == "multilabel":
        model = fit_labels(features, train.targets, settings.l2, device)
        _, names = targets_of(source, settings, None)
        output = Output.LABELS
    else:
        classes, labels = _renumber_classes(train)
        model = fit_classes(features, labels, settings.l2, device)
        names = [source.classes[label] for label in classes]
        output = Output.CLASSES
    return LinearHead(*model, names, output, centre=torch.from_numpy(mean), scale=torch.from_numpy(deviation))


def _scorer(head: LinearHead, train: _Samples, val: _Samples) -> metrics.Scorer:
    outputs = head(torch.from_numpy(val.features)).numpy()
    if head.output == Output.NUMBERS:
        return metrics.regression_scorer(val.targets, outputs)
    if head.output == Output.LABELS:
        return metrics.multilabel_scorer(val.targets > 0, outputs)

    classes, _ = _renumber_classes(train)
    probabilities = np.zeros((len(outputs), classes[-1] + 1))  # A class that `train` lacks stays at 0.
    probabilities[:, classes] = outputs
    has_auroc = probabilities.shape[1] <= metrics.MAX_CLASSES_FOR_AUROC
    return metrics.classification_scorer(val.targets, probabilities.argmax(1), probabilities if has_auroc else None)


def _fit_ridge(train: np.ndarray, targets: np.ndarray, l2: float) -> LinearModel:
    """Equals scikit-learn's `Ridge` for centred features. Importing that takes far longer than this solution."""
    intercept = targets.mean(0)
    weight = np.linalg.solve(train.T @ train + l2 * np.eye(train.shape[1]), train.T @ (targets - intercept))
    return LinearModel(torch.from_numpy(weight).T.contiguous(), torch.from_numpy(intercept))


def _class_mean_head(train: _Samples) -> LinearHead:
    """Returns the classifier of `_few_shot` for all of `train`. Its probabilities have the temperature of k-NN."""
    classes, labels = _renumber_classes(train)
    centre = train.features.mean(0)
    features = F.normalize(torch.from_numpy(train.features - centre)).numpy()
    _, class_means = mean_by_pool([(labels, features)], len(classes), features.shape[1])
    weight = torch.from_numpy(class_means / VOTE_TEMPERATURE)
    bias = torch.from_numpy(-(class_means**2).sum(1) / 2 / VOTE_TEMPERATURE)
    names = [train.images.source.classes[label] for label in classes]
    return LinearHead(weight, bias, names, centre=torch.from_numpy(centre), unit_length=True)


def _few_shot(settings: EvalSettings, train: _Samples, val: _Samples) -> dict[str, Any]:
    """Predicts the class with the nearest mean. The features are centred on `train`, and scaled to length 1."""
    classes, labels = _renumber_classes(train)
    class_members = [np.flatnonzero(labels == label) for label in range(len(classes))]
    smallest_class = min(len(members) for members in class_members)
    if max(settings.shots) > smallest_class:
        raise UserError(f"a class of train has only {smallest_class} cases; give shots=[...] of at most that")
    centre = train.features.mean(0)
    train_features = F.normalize(torch.from_numpy(train.features - centre)).numpy()
    val_features = F.normalize(torch.from_numpy(val.features - centre)).numpy()

    def run_episode(shots: int, rng: np.random.Generator) -> float:
        chosen = [rng.choice(members, shots, replace=False) for members in class_members]
        class_means = np.stack([train_features[rows].mean(0) for rows in chosen])
        # This is minus the squared distance, up to a term that is the same for all classes.
        closeness = 2 * val_features @ class_means.T - (class_means**2).sum(1)
        score = metrics.classification_scorer(val.targets, classes[closeness.argmax(1)])
        return score(np.ones(len(val_features)))["balanced_accuracy"]

    means = {}
    deviations = {}
    for shots in settings.shots:
        rng = np.random.default_rng([settings.seed, shots])
        accuracies = [run_episode(shots, rng) for _ in range(_FEW_SHOT_EPISODES)]
        means[str(shots)] = np.mean(accuracies)
        deviations[str(shots)] = np.std(accuracies)
    return {"balanced_accuracy": means, "deviation": deviations, "episodes": _FEW_SHOT_EPISODES}


def _renumber_classes(train: _Samples) -> tuple[np.ndarray, np.ndarray]:
    """Returns the classes that occur in `train`, and each sample's position among them."""
    classes, labels = np.unique(train.targets, return_inverse=True)
    if len(classes) < 2:
        raise UserError("the images to learn from are all of one class; hold fewer out, or give more")
    return classes, labels
