"""Turns the stored results into a table of gains, and says which of the claim's conditions hold."""

import statistics
from collections.abc import Sequence

from benchmarks.quality.adapting.running import ARMS, OURS, START, Adaptations

_SCORES = ("knn", "logistic", "few_shot", "score")
_RIVALS = [arm for arm in ARMS if arm != OURS]
_MOST_TIME = 1.5  # times the baseline's
_MOST_PROBE_LOSS = 0.5  # points
_LEAST_MEAN_GAIN = 1.5  # times the better rival's

Gains = dict[str, list[float]]  # for each figure, the value of each seed


def summarise(adaptations: Adaptations, set_names: Sequence[str], seeds: Sequence[int]) -> str:
    lines = [
        "The start's accuracies in percent, and each method's gains in points as the mean ± standard deviation.",
        "",
        "| set | method | seeds | knn | logistic | few_shot | score | CPU seconds |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
    ]
    gains_by_set = []
    for name in set_names:
        stored = adaptations.stored(name, START, 0)
        assert stored
        start = stored["figures"]
        lines.append(_row([name, START, "", *(f"{start[score]:.1f}" for score in _SCORES), ""]))
        gains_by_arm = {arm: _gains(adaptations, name, arm, seeds, start) for arm in ARMS}
        for arm, gains in gains_by_arm.items():
            seconds = f"{statistics.mean(gains['cpu_seconds']):.0f}"
            cells = [_cell(gains[score]) for score in _SCORES]
            lines.append(_row([name, arm, str(len(gains["score"])), *cells, seconds]))
        gains_by_set.append(gains_by_arm)
    return "\n".join([*lines, "", *_conditions(gains_by_set), ""])


def _gains(adaptations: Adaptations, set_name: str, arm: str, seeds: Sequence[int], start: dict[str, float]) -> Gains:
    """Seeds that have not finished are left out."""
    gains: Gains = {}
    for seed in seeds:
        if stored := adaptations.stored(set_name, arm, seed):
            for name, value in stored["figures"].items():
                gains.setdefault(name, []).append(value - start.get(name, 0))
    return gains


def _conditions(gains_by_set: Sequence[dict[str, Gains]]) -> list[str]:
    def means(arm: str, figure: str) -> list[float]:
        return [statistics.mean(gains[arm][figure]) for gains in gains_by_set]

    ours = means(OURS, "score")
    rivals = [max(scores) for scores in zip(*(means(arm, "score") for arm in _RIVALS), strict=True)]
    least_lead = min(own - rival for own, rival in zip(ours, rivals, strict=True))
    times = zip(means(OURS, "cpu_seconds"), means("baseline", "cpu_seconds"), strict=True)
    most_time = max(own / baseline for own, baseline in times)
    least_probe_gain = min(means(OURS, "logistic"))
    mean_gain = statistics.mean(ours)
    rivals_mean_gain = statistics.mean(rivals)
    conditions = {
        f"It takes at most {most_time:.2f} times the baseline's CPU time": most_time <= _MOST_TIME,
        f"Its least lead over a set's better rival is {least_lead:+.1f}": least_lead >= 0,
        f"Its least gain of the logistic probe is {least_probe_gain:+.1f}": least_probe_gain >= -_MOST_PROBE_LOSS,
        f"Its mean gain is {mean_gain:+.1f}, against {rivals_mean_gain:+.1f} for each set's better rival": (
            mean_gain >= _LEAST_MEAN_GAIN * rivals_mean_gain
        ),
    }
    return [f"- {text}, which {'meets' if holds else 'misses'} the claim." for text, holds in conditions.items()]


def _cell(values: list[float]) -> str:
    mean = f"{statistics.mean(values):+.1f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.1f}"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
