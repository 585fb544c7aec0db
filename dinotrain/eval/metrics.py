"""Scores of predictions, with bootstrap intervals. Each takes a weight for each case, which is how it is resampled."""

from collections.abc import Callable
from typing import Any

import numpy as np

Scorer = Callable[[np.ndarray], dict[str, float]]
MOST_CLASSES_RANKED = 100  # for AUROC, whose intervals cost time for each class


def of_classes(truth: np.ndarray, predicted: np.ndarray, scores: np.ndarray | None = None) -> Scorer:
    """`scores` are [cases, classes]. Averages give each class the same weight."""
    classes, is_right = int(max(truth.max(), predicted.max())) + 1, truth == predicted
    rankings = [] if scores is None else [_Ranking(truth == one, scores[:, one]) for one in range(scores.shape[1])]

    def score(weights: np.ndarray) -> dict[str, float]:
        hits, true, said = (
            np.bincount(labels, own, classes)
            for labels, own in ((truth, weights * is_right), (truth, weights), (predicted, weights))
        )
        found = {"accuracy": hits.sum() / true.sum(), "balanced_accuracy": _mean(hits, true)}
        found["F1"] = _mean(2 * hits, true + said)
        return _percent(found | ({"AUROC": _ranked(rankings, weights)[0]} if rankings else {}))

    return score


def of_labels(truth: np.ndarray, scores: np.ndarray) -> Scorer:
    """Several labels for each case: bool [cases, labels], and their probabilities."""
    said, rankings = scores > 0.5, list(map(_Ranking, truth.T, scores.T))
    hits, either = (truth & said).astype(float), truth.astype(float) + said

    def score(weights: np.ndarray) -> dict[str, float]:
        area, precision = _ranked(rankings, weights)
        return _percent({"AUROC": area, "mAP": precision, "F1": _mean(2 * weights @ hits, weights @ either)})

    return score


def of_numbers(truth: np.ndarray, predicted: np.ndarray) -> Scorer:
    """Both are [cases, targets]."""
    errors = predicted - truth

    def score(weights: np.ndarray) -> dict[str, float]:
        shares = weights / weights.sum()
        squares, variances = shares @ errors**2, shares @ (truth - shares @ truth) ** 2
        unexplained = _mean(squares, np.where(variances > 1e-20 * (shares @ truth**2), variances, 0))
        return {"R2": 1 - unexplained, "MAE": (shares @ np.abs(errors)).mean(), "RMSE": np.sqrt(squares).mean()}

    return score


def with_intervals(score: Scorer, groups: np.ndarray, resamples: int, seed: int) -> dict[str, Any]:
    """95% intervals. Cases of one group are drawn together, since they are not independent. What is undefined, as
    AUROC with one class, is left out."""
    found = {name: float(value) for name, value in score(np.ones(len(groups))).items() if np.isfinite(value)}
    (names, codes), rng = np.unique(groups, return_inverse=True), np.random.default_rng(seed)
    draws = [
        score(np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))[codes].astype(float))
        for _ in range(resamples if len(names) > 1 else 0)
    ]
    defined = {name: [draw[name] for draw in draws if np.isfinite(draw[name])] for name in found}
    intervals = {name: np.quantile(values, [0.025, 0.975]).tolist() for name, values in defined.items() if values}
    return found | {"intervals": intervals, "groups_scored": len(names)}


class _Ranking:
    """Sorted once, so that each resample takes linear time."""

    def __init__(self, is_positive: np.ndarray, scores: np.ndarray) -> None:
        self._is_positive, self._ranks = is_positive, np.unique(-scores, return_inverse=True)[1]

    def areas(self, weights: np.ndarray) -> tuple[float, float] | None:
        """Under the ROC curve, and the average precision."""
        positive, every = np.bincount(self._ranks, weights * self._is_positive), np.bincount(self._ranks, weights)
        negative, found = every - positive, positive.cumsum()
        if not (found[-1] and negative.sum()):
            return None
        precision = positive @ (found / every.cumsum().clip(min=1e-30)) / found[-1]
        return negative @ (found - positive / 2) / (found[-1] * negative.sum()), precision


def _ranked(rankings: list[_Ranking], weights: np.ndarray) -> np.ndarray:
    defined = [areas for ranking in rankings if (areas := ranking.areas(weights))]
    return np.mean(defined, axis=0) if defined else np.full(2, np.nan)


def _mean(parts: np.ndarray, wholes: np.ndarray) -> float:
    return float((parts[wholes > 0] / wholes[wholes > 0]).mean()) if wholes.any() else np.nan


def _percent(shares: dict[str, Any]) -> dict[str, float]:
    return {name: 100 * share for name, share in shares.items()}
