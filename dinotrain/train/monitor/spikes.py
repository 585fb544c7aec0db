"""Tells a sudden, finite rise of the loss or of a gradient norm from the values of the steps before."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping

from dinotrain.config.schema.training import Config

WINDOW = 100  # steps
_LEAST_KNOWN = 20
_LONGEST = 20  # steps; a rise that outlasts them is the new level
_FALL = 10  # older norms count as at most so many times the recent ones, since a run's first are huge
_LEAST_LOSS_RISE = 0.05  # of its usual value, since the loss of a large batch hardly varies


class Spikes:
    """It compares with the window's highest value, so that neither a slow drift nor steps of several kinds (crop
    sizes, whole batches of one source) look like a spike."""

    def __init__(self, config: Config) -> None:
        self.factor = config.health.spike_factor
        schedule = config.schedule
        self._new_phases = {schedule.freeze.steps, schedule.backbone_freeze.steps, config.gram.start_step}
        self._known: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._last_step, self._in_a_row = 0, 0

    def judge(self, step: int, numbers: Mapping[str, float | None]) -> str | None:
        """Describes the spike that begins at this step, if one does."""
        if self._in_a_row >= _LONGEST or any(self._last_step <= (one or -1) < step for one in self._new_phases):
            self._known.clear()
        self._last_step = step
        watched = {
            name: value
            for name, value in numbers.items()
            if (name == "loss" or name.startswith("grad_norm_")) and value and math.isfinite(value)
        }
        if risen := [name for name, value in watched.items() if value > self._limit(name)]:
            self._in_a_row += 1
            usual = {name: statistics.median(self._known[name]) for name in risen}
            described = ", ".join(f"{name} {watched[name]:.4g} (usually {usual[name]:.4g})" for name in risen)
            return described if self._in_a_row == 1 else None
        self._in_a_row = 0
        for name, value in watched.items():
            self._known[name].append(value)
        return None

    def _limit(self, name: str) -> float:
        known = self._known[name]
        if self.factor is None or len(known) < _LEAST_KNOWN:
            return math.inf
        if name != "loss":
            return self.factor * min(max(known), _FALL * max(list(known)[-_LEAST_KNOWN:]))
        usual = statistics.median(known)
        return max(known) + max(self.factor * (max(known) - usual), _LEAST_LOSS_RISE * abs(usual))
