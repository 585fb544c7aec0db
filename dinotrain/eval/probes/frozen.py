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
from dinotrain.eval.probes.features import all_features
from dinotrain.eval.probes.logistic import class_probabilities, label_probabilities
from dinotrain.inference.features import Inference
from dinotrain.inference.pooling import mean_by_pool, pool_column

_FEW_SHOT_EPISODES = 20


class _Samples(NamedTuple):
    """A row for each image or, with the setting `pool`, for each slide or patient."""

    features: np.ndarray  # float64 [samples, D]
    targets: np.ndarray  # [samples] of class numbers, or [samples, targets]
    groups: np.ndarray


def frozen_probe(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> dict[str, Any]:
    train_samples = _compute_samples(run, settings, train, "train")
    val_samples = _compute_samples(run, settings, val, "val")

    def solve() -> dict[str, Any]:
        if settings.task == "fewshot":
            return _few_shot(settings, train_samples, val_samples)
        scorer = _fit_linear_model(settings, train_samples, val_samples, run.device)
        return metrics.with_intervals(scorer, val_samples.groups, settings.bootstrap, settings.seed)

    return on_main_rank_patiently(solve) | {"scored": len(val_samples.targets)}


def _compute_samples(run: Inference, settings: EvalSettings, images: LabelledImages, set_name: str) -> _Samples:
    images, features = all_features(run, images, set_name)
    samples = _Samples(features.double().numpy(), images.labels, images.group_codes(settings.pool))
    if not settings.pool:
        return samples

    column = pool_column(images.source, settings.pool, images.indices)
    _, first_images, pools = np.unique(column.codes, return_index=True, return_inverse=True)
    pool_targets = samples.targets[first_images]
    differs = (samples.targets != pool_targets[pools]).reshape(len(images), -1).any(1)
    if differs.any():
        name = column.values[column.codes[differs.argmax()]]
        raise UserError(f"pool={settings.pool} joins images with different labels, as in {name!r}")
    _, means = mean_by_pool([(pools, samples.features)], len(first_images), features.shape[1])
    return _Samples(means, pool_targets, samples.groups[first_images])


def _fit_linear_model(settings: EvalSettings, train: _Samples, val: _Samples, device: torch.device) -> metrics.Scorer:
    """Fits the task's model to standardised features, and returns the scorer of its predictions for `val`."""
    mean = train.features.mean(0)
    deviation = train.features.std(0)
    deviation[deviation == 0] = 1
    train_features = (train.features - mean) / deviation
    val_features = (val.features - mean) / deviation

    if settings.task == "regression":
        predicted = _ridge_predictions(train_features, train.targets, val_features, settings.l2)
        return metrics.regression_scorer(val.targets, predicted)
    if settings.task == "multilabel":
        probabilities = label_probabilities(train_features, train.targets, val_features, settings.l2, device)
        return metrics.multilabel_scorer(val.targets > 0, probabilities)

    classes, labels = _renumber_classes(train)
    probabilities = np.zeros((len(val_features), classes[-1] + 1))  # A class that `train` lacks stays at 0.
    probabilities[:, classes] = class_probabilities(train_features, labels, val_features, settings.l2, device)
    has_auroc = probabilities.shape[1] <= metrics.MAX_CLASSES_FOR_AUROC
    return metrics.classification_scorer(val.targets, probabilities.argmax(1), probabilities if has_auroc else None)


def _ridge_predictions(train: np.ndarray, targets: np.ndarray, val: np.ndarray, l2: float) -> np.ndarray:
    """Equals scikit-learn's `Ridge` for centred features. Importing that takes far longer than this solution."""
    intercept = targets.mean(0)
    weight = np.linalg.solve(train.T @ train + l2 * np.eye(train.shape[1]), train.T @ (targets - intercept))
    return val @ weight + intercept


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
