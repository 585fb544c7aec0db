"""Turns lengths given in epochs, or as a share of the run, into steps."""

import copy
import math
from dataclasses import asdict

from dinotrain.config.fields import MOST_STEPS, walk
from dinotrain.config.schema.schedule import Duration, Schedule
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError


def settle(config: Config, images: int, stored: Config | None = None) -> Config:
    """A copy of `config` whose lengths all have their `steps`.

    A resumed run (`stored`) keeps the lengths it began with, also when it is made longer or gets other data or batches.
    """
    config = copy.deepcopy(config)

    def steps_of(epochs: float) -> int:
        steps = math.ceil(round(epochs * images / config.batch.size, 6))
        if steps > MOST_STEPS:
            raise UserError(f"{epochs:g} epochs of {images:,} images are {steps:,} steps; the limit is {MOST_STEPS:,}")
        return steps

    if config.run.steps is None:
        assert config.run.epochs is not None
        kept = stored.run.steps if stored and stored.run.epochs == config.run.epochs else None
        config.run.steps = kept or max(steps_of(config.run.epochs), 1)
    earlier, weights = _durations(stored, stored.loss_weights) if stored else {}, config.loss_weights
    for key, duration in _durations(config, weights).items():
        if duration.steps is not None or (given := (duration.epochs, duration.share)) == (None, None):
            continue
        if key in earlier and (earlier[key].epochs, earlier[key].share) == given:
            duration.steps = earlier[key].steps
        elif duration.epochs is not None:
            duration.steps = steps_of(duration.epochs)
        elif duration.share is not None:
            duration.steps = min(round(duration.share * config.run.steps), duration.most_steps or config.run.steps)
    for name in (name for name in weights if isinstance(config.ext[name]["weight"], dict)):
        config.ext[name]["weight"] = asdict(weights[name])
    if config.run.stop_at and config.run.stop_at > config.run.steps:
        raise UserError(f"run.stop_at={config.run.stop_at} lies after the run's last step, {config.run.steps}")
    return config


def overruns(config: Config) -> list[str]:
    """A notice for each length of a settled config that outlasts the run."""
    durations = {key: one.steps for key, one in _durations(config, config.loss_weights).items() if one.steps}
    durations.pop("distill.head_training", None)  # it comes before the run
    durations["gram.start_step"] = config.gram.start_step
    last = config.run.steps or 0
    return [
        f"{key} lasts {steps} steps, but the run ends after {last}" for key, steps in durations.items() if steps > last
    ]


def _durations(config: Config, loss_weights: dict[str, Schedule]) -> dict[str, Duration]:
    parts = [walk(config), *(walk(weight, f"ext.{name}.weight.") for name, weight in loss_weights.items())]
    return {key: value for part in parts for key, value, _ in part if isinstance(value, Duration)}
