"""Metrics for classification, regression and dense prediction, and bootstrap intervals.

The definitions are scikit-learn's, and the tests compare the two. They are computed here because the bootstrap
evaluates each metric 1,000 times: scikit-learn validates and sorts its input on every call, which takes over ten
times as long. The dense metrics are here because they must be summed across ranks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.eval.datasets.pairs import IGNORED_PIXEL

# A scorer maps a weight for each sample to scores by name. A bootstrap resample is a set of integer weights.
Scorer = Callable[[np.ndarray], dict[str, float]]
MAX_CLASSES_FOR_AUROC = 100  # The cost of AUROC's interval grows with the number of classes.

NYU_FRAME = (480, 640)
_NYU_EIGEN_CROP = (slice(45, 471), slice(41, 601))


def classification_scorer(truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray | None = None) -> Scorer:
    """Scores are in percent, and averages are macro averages. AUROC needs `probabilities` [samples, classes]."""
    classes = int(max(truth.max(), predicted.max())) + 1
    is_right = truth == predicted
    rankings = []
    if probabilities is not None:
        rankings = [_Ranking(truth == label, column) for label, column in enumerate(probabilities.T)]

    def score(weights: np.ndarray) -> dict[str, float]:
        true_positives = np.bincount(truth, weights * is_right, classes)
        true_counts = np.bincount(truth, weights, classes)
        predicted_counts = np.bincount(predicted, weights, classes)
        scores = {
            "accuracy": true_positives.sum() / true_counts.sum(),
            "balanced_accuracy": _mean_ratio(true_positives, true_counts),
            "F1": _mean_ratio(2 * true_positives, true_counts + predicted_counts),
        }
        if rankings:
            scores["AUROC"] = _mean_areas(rankings, weights).roc
        return _in_percent(scores)

    return score


def multilabel_scorer(truth: np.ndarray, probabilities: np.ndarray) -> Scorer:
    """Scores are macro averages in percent. `truth` is boolean, and both arrays are [samples, labels]."""
    predicted = probabilities > 0.5
    true_positives = (truth & predicted).astype(float)
    true_plus_predicted = truth.astype(float) + predicted
    rankings = [_Ranking(truth[:, label], probabilities[:, label]) for label in range(truth.shape[1])]

    def score(weights: np.ndarray) -> dict[str, float]:
        areas = _mean_areas(rankings, weights)
        f1 = _mean_ratio(2 * weights @ true_positives, weights @ true_plus_predicted)
        return _in_percent({"AUROC": areas.roc, "mAP": areas.average_precision, "F1": f1})

    return score


def regression_scorer(truth: np.ndarray, predicted: np.ndarray) -> Scorer:
    """Scores are means over the targets. Both arrays are [samples, targets]."""
    errors = predicted - truth

    def score(weights: np.ndarray) -> dict[str, float]:
        shares = weights / weights.sum()
        squared_errors = shares @ errors**2
        variances = shares @ (truth - shares @ truth) ** 2
        # A constant target has no R2, although rounding leaves it a tiny variance.
        varies = variances > 1e-20 * (shares @ truth**2)
        return {
            "R2": 1 - _mean_ratio(squared_errors, np.where(varies, variances, 0)),
            "MAE": (shares @ np.abs(errors)).mean(),
            "RMSE": np.sqrt(squared_errors).mean(),
        }

    return score


def with_intervals(score: Scorer, groups: np.ndarray, resamples: int, seed: int) -> dict[str, Any]:
    """Returns the scores with their 95% bootstrap intervals.

    Whole groups are resampled, because the samples of a group are not independent. An undefined score, such as the
    AUROC of a single class, is left out.
    """
    all_scores = score(np.ones(len(groups)))
    scores = {name: float(value) for name, value in all_scores.items() if np.isfinite(value)}

    distinct_groups, codes = np.unique(groups, return_inverse=True)
    group_count = len(distinct_groups)
    resampled_scores = []
    if group_count > 1:
        rng = np.random.default_rng(seed)
        for _ in range(resamples):
            times_drawn = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
            resampled_scores.append(score(times_drawn[codes].astype(float)))

    intervals = {}
    for name in scores:
        values = [resample[name] for resample in resampled_scores if np.isfinite(resample[name])]
        if values:
            intervals[name] = np.quantile(values, [0.025, 0.975]).tolist()
    return {**scores, "intervals": intervals, "groups_scored": group_count}


class _Areas(NamedTuple):
    roc: float
    average_precision: float


class _Ranking:
    """The samples in the order of one class's probability. They are sorted once, so a resample takes linear time."""

    def __init__(self, is_positive: np.ndarray, probabilities: np.ndarray) -> None:
        self._is_positive = is_positive
        _, self._ranks = np.unique(-probabilities, return_inverse=True)  # Equal probabilities share a rank.

    def areas(self, weights: np.ndarray) -> _Areas | None:
        """Returns None unless there are both positive and negative samples."""
        totals = np.bincount(self._ranks, weights)
        positives = np.bincount(self._ranks, weights * self._is_positive)
        negatives = totals - positives
        positives_so_far = positives.cumsum()
        positive_count = positives_so_far[-1]
        negative_count = negatives.sum()
        if not positive_count or not negative_count:
            return None
        # A negative sample counts the positive ones that rank above it, and half of those with the same rank.
        roc = negatives @ (positives_so_far - positives / 2) / (positive_count * negative_count)
        precisions = positives_so_far / totals.cumsum().clip(min=1e-30)
        return _Areas(roc, positives @ precisions / positive_count)


def _mean_areas(rankings: list[_Ranking], weights: np.ndarray) -> _Areas:
    all_areas = [ranking.areas(weights) for ranking in rankings]
    defined = [areas for areas in all_areas if areas is not None]
    if not defined:
        return _Areas(np.nan, np.nan)
    return _Areas(*np.mean(defined, axis=0))


def _mean_ratio(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """Returns the mean of the ratios that are defined, or NaN."""
    is_defined = denominators > 0
    if not is_defined.any():
        return np.nan
    return float((numerators[is_defined] / denominators[is_defined]).mean())


def _in_percent(shares: dict[str, Any]) -> dict[str, float]:
    return {name: 100 * share for name, share in shares.items()}


def confusion_matrix(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Returns the number of pixels for each [true class, predicted class]."""
    cells = truth * classes + predicted
    return cells[truth != IGNORED_PIXEL].bincount(minlength=classes**2).view(classes, classes)


def class_ious(confusion: Tensor) -> Tensor:
    """Returns each class's intersection over union, which is NaN if the class is neither present nor predicted."""
    intersections = confusion.diag()
    unions = confusion.sum(0) + confusion.sum(1) - intersections
    return intersections.double() / unions


def depth_errors(predicted: Tensor, truth: Tensor) -> Tensor:
    """Returns [1, RMSE, relative error, share of pixels within 25%] for one image, to be summed over the images.

    An image without a valid pixel gives zeros. A frame of NYUv2's size is scored on the usual crop of Eigen et al.
    """
    if truth.shape == NYU_FRAME:
        predicted = predicted[_NYU_EIGEN_CROP]
        truth = truth[_NYU_EIGEN_CROP]
    is_valid = truth != IGNORED_PIXEL
    predicted = predicted[is_valid].double()
    truth = truth[is_valid].double()
    if not len(truth):
        return truth.new_zeros(4)
    rmse = (predicted - truth).square().mean().sqrt()
    relative_error = ((predicted - truth).abs() / truth).mean()
    is_close = torch.maximum(predicted / truth, truth / predicted) < 1.25
    return truth.new_tensor([1, rmse, relative_error, is_close.double().mean()])
