"""Compares two models on the same images, with a paired bootstrap over the images' groups."""

import numpy as np

from dinotrain.eval.metrics import with_intervals
from dinotrain.eval.verdict.scores import ImageScores
from dinotrain.report.verdict import BETTER, CANNOT_TELL, WORSE, Difference, Verdict

_RESAMPLES = 2000
_MIN_GROUPS = 10  # With fewer, a bootstrap interval is far too narrow.
_MIN_DIFFERENCE = 0.5  # percentage points
_MIN_IMAGES_CHANGED = 2  # In a small set, one close call that flips is worth more than `_MIN_DIFFERENCE`.
# What rounding can do. bf16 moved the cosines of facebook/dinov2-small on cell images by 7% of their size.
_ROUNDING_OF_COSINES = 0.15


def compare_scores(before: ImageScores, after: ImageScores) -> Verdict | None:
    """Returns None if the two were not scored on the same images."""
    if before.identity != after.identity:
        return None
    old = before.per_image()
    new = after.per_image()
    gains = {name: new[name] - old[name] for name in new}

    def mean_gains(weights: np.ndarray) -> dict[str, float]:
        return {name: weights @ gain / weights.sum() for name, gain in gains.items()}

    bootstrap = with_intervals(mean_gains, np.array(after.groups), _RESAMPLES, seed=0)
    group_count = bootstrap["groups_scored"]
    least_gain = max(_MIN_DIFFERENCE, 100 * _MIN_IMAGES_CHANGED / len(after.groups))
    have_same_features = _have_same_features(before, after)

    differences = {}
    for name in gains:
        gain = bootstrap[name]
        interval = bootstrap["intervals"][name] if group_count >= _MIN_GROUPS else None
        doubt = _find_doubt(gain, interval, least_gain, have_same_features)
        direction = BETTER if gain > 0 else WORSE
        answer = CANNOT_TELL if doubt else direction
        differences[name] = Difference(float(old[name].mean()), float(new[name].mean()), interval, answer, doubt)
    return Verdict(after.image_size, len(after.groups), group_count, after.bank_images, differences)


def _find_doubt(gain: float, interval: list[float] | None, least_gain: float, have_same_features: bool) -> str | None:
    """Returns the reason for `CANNOT_TELL`, or None if the difference is clear."""
    if interval is None:
        return f"it takes at least {_MIN_GROUPS} independent images or groups"
    low, high = interval
    # A small change of the features can do real harm, so it only raises the bar.
    if have_same_features and low < least_gain and high > -least_gain:
        return "the features are nearly the same, apart from shift and scale"
    if low <= 0 <= high:
        return "the interval includes 0"
    if abs(gain) < least_gain:
        return f"the difference is below {least_gain:.1f} points"
    return None


def _have_same_features(before: ImageScores, after: ImageScores) -> bool:
    """Rounding flips a few close calls. By chance they may all flip one way, which the interval would take for real."""
    change = np.linalg.norm(np.subtract(after.similarities, before.similarities))
    return bool(change < _ROUNDING_OF_COSINES * np.linalg.norm(before.similarities))
