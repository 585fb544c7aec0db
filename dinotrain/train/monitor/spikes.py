"""Detects a sudden, finite rise of the loss or of a gradient norm, by comparing with the steps before."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping

from dinotrain.config.schema.training import Config

WINDOW = 100  # steps of history
_MIN_HISTORY = 20  # steps; with fewer, nothing counts as a spike
_MAX_SPIKE_STEPS = 20  # a rise that lasts longer is the new level
_MAX_OLD_NORM_RATIO = 10  # old norms count as at most this multiple of recent ones, since a run's first norms are huge
_MIN_LOSS_RISE = 0.05  # as a share of the usual loss, since the loss of a large batch hardly varies


class Spikes:
    """Compares each value with the highest in its window.

    Neither a slow drift nor steps of several kinds (crop sizes, whole batches of one source) then look like a spike.
    """

    def __init__(self, config: Config) -> None:
        self.factor = config.health.spike_factor
        # After these steps the values change on purpose.
        phase_ends = (config.schedule.freeze.steps, config.schedule.backbone_freeze.steps, config.gram.start_step)
        self._phase_ends = [step for step in phase_ends if step]
        self._history: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._last_step = 0
        self._spike_steps = 0  # how long the current spike has lasted

    def judge(self, step: int, metrics: Mapping[str, float | None]) -> str | None:
        """Take in a step's metrics, and describe the spike that begins at this step, if one does."""
        is_new_phase = any(self._last_step <= end < step for end in self._phase_ends)
        if is_new_phase or self._spike_steps >= _MAX_SPIKE_STEPS:
            self._history.clear()
        self._last_step = step

        values = _watched_values(metrics)
        risen = {name: value for name, value in values.items() if value > self._limit(name)}
        if risen:
            self._spike_steps += 1
            return self._describe(risen) if self._spike_steps == 1 else None
        self._spike_steps = 0
        for name, value in values.items():
            self._history[name].append(value)
        return None

    def _limit(self, name: str) -> float:
        history = self._history[name]
        if self.factor is None or len(history) < _MIN_HISTORY:
            return math.inf
        highest = max(history)
        if name == "loss":
            usual = statistics.median(history)
            return highest + max(self.factor * (highest - usual), _MIN_LOSS_RISE * abs(usual))
        highest_recent = max(list(history)[-_MIN_HISTORY:])
        return self.factor * min(highest, _MAX_OLD_NORM_RATIO * highest_recent)

    def _describe(self, risen: dict[str, float]) -> str:
        phrases = []
        for name, value in risen.items():
            phrases.append(f"{name} {value:.4g} (usually {statistics.median(self._history[name]):.4g})")
        return ", ".join(phrases)


def _watched_values(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """The loss and the gradient norms, where they are finite and not 0."""
    values = {}
    for name, value in metrics.items():
        is_watched = name == "loss" or name.startswith("grad_norm_")
        if is_watched and value and math.isfinite(value):
            values[name] = value
    return values
