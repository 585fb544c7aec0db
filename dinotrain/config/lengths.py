"""Turns lengths that are given in epochs or as a share of the run into steps, and fits heads to the data."""

import copy
import math
from collections.abc import Collection
from dataclasses import asdict, replace

from dinotrain.config.fields import MAX_STEPS, walk
from dinotrain.config.network import HeadsSpec
from dinotrain.config.schema.schedule import LENGTH_UNITS, Duration, Schedule
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

_IMAGES_PER_PROTOTYPE = 16
_LEAST_PROTOTYPES = 128
_MOST_PROTOTYPES = 65_536
MANY_IMAGES = _MOST_PROTOTYPES * _IMAGES_PER_PROTOTYPE  # gives the largest heads


def resolve_lengths(config: Config, images: int, stored: Config | None = None) -> Config:
    """A copy of `config` in which the run and every duration have their `steps`. An epoch has `images` images.

    A resumed run keeps the lengths that it began with, which are in `stored`. That also holds when it is made longer,
    or gets other data or another batch size.
    """
    config = copy.deepcopy(config)
    config.heads = fitted_heads(config.heads, images, stored.heads if stored else None)
    if config.run.steps is None:
        config.run.steps = _run_steps(config, images, stored)

    loss_weights = config.loss_weights  # copies, which are written back below
    stored_durations = _durations(stored, stored.loss_weights) if stored else {}
    for key, duration in _durations(config, loss_weights).items():
        if duration.steps is None:
            duration.steps = _duration_steps(duration, stored_durations.get(key), config, images)
    for name, weight in loss_weights.items():
        if isinstance(config.ext[name]["weight"], dict):
            config.ext[name]["weight"] = asdict(weight)

    if config.run.stop_at and config.run.stop_at > config.run.steps:
        raise UserError(f"run.stop_at={config.run.stop_at} lies after the run's last step, {config.run.steps}")
    return config


def fitted_heads(heads: HeadsSpec, images: int, earlier: HeadsSpec | None = None) -> HeadsSpec:
    """A head with `prototypes=0` gets the number of the `earlier` head, or the power of two that suits the images."""
    wanted = max(images / _IMAGES_PER_PROTOTYPE, _LEAST_PROTOTYPES)
    fitted = min(2 ** round(math.log2(wanted)), _MOST_PROTOTYPES)
    cls_prototypes = heads.cls.prototypes or (earlier.cls.prototypes if earlier else fitted)
    patch_prototypes = heads.patch.prototypes or (earlier.patch.prototypes if earlier else fitted)
    return replace(
        heads,
        cls=replace(heads.cls, prototypes=cls_prototypes),
        patch=replace(heads.patch, prototypes=patch_prototypes),
    )


def with_fitted_heads(config: Config, images: int = MANY_IMAGES) -> Config:
    """For estimates that need the sizes of the heads, but no lengths."""
    return replace(config, heads=fitted_heads(config.heads, images))


def overruns(config: Config) -> list[str]:
    """A notice for each length that outlasts the run. The lengths must be in steps already."""
    lengths = {key: duration.steps or 0 for key, duration in _durations(config, config.loss_weights).items()}
    del lengths["distill.head_training"]  # that comes before the run
    lengths["gram.start_step"] = config.gram.start_step
    last = config.run.steps or 0
    return [
        f"{key} lasts {steps} steps, but the run ends after {last}" for key, steps in lengths.items() if steps > last
    ]


def other_units(key: str, keys: Collection[str]) -> list[str]:
    """Those of `keys` that give the same length as `key` in another unit, such as `run.epochs` for `run.steps`."""
    section = key.rpartition(".")[0]
    same_length = [f"{section}.{unit}" for unit in LENGTH_UNITS]
    if key not in same_length:
        return []
    return [other for other in same_length if other != key and other in keys]


def _run_steps(config: Config, images: int, stored: Config | None) -> int:
    run = config.run
    if run.epochs is not None:
        if stored and stored.run.steps and stored.run.epochs == run.epochs:
            return stored.run.steps
        return max(_epochs_to_steps(run.epochs, images, config.batch.size), 1)

    auto = run.auto
    assert auto.epochs is not None
    if stored and stored.run.steps and stored.run.auto == auto:
        return stored.run.steps
    steps = math.ceil(auto.epochs * images / config.batch.size)
    return min(max(steps, auto.least_steps), auto.most_steps)


def _duration_steps(duration: Duration, stored: Duration | None, config: Config, images: int) -> int | None:
    if duration.epochs is None and duration.share is None:
        return None
    if stored and (stored.epochs, stored.share) == (duration.epochs, duration.share):
        return stored.steps
    if duration.epochs is not None:
        return _epochs_to_steps(duration.epochs, images, config.batch.size)
    assert duration.share is not None and config.run.steps is not None
    return min(round(duration.share * config.run.steps), duration.most_steps or config.run.steps)


def _epochs_to_steps(epochs: float, images: int, batch_size: int) -> int:
    steps = math.ceil(round(epochs * images / batch_size, 6))  # a rounding error must not add a step
    if steps > MAX_STEPS:
        raise UserError(f"{epochs:g} epochs of {images:,} images are {steps:,} steps; the limit is {MAX_STEPS:,}")
    return steps


def _durations(config: Config, loss_weights: dict[str, Schedule]) -> dict[str, Duration]:
    entries = list(walk(config))
    for name, weight in loss_weights.items():
        entries += walk(weight, f"ext.{name}.weight.")
    return {key: value for key, value, _ in entries if isinstance(value, Duration)}
