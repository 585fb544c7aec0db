"""The learning rate, the temperatures and every other scheduled value, as a function of the step."""

import math
from dataclasses import dataclass, field, replace

from dinotrain.config.schema.objective import GramConfig
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config


@dataclass(frozen=True)
class StepValues:
    """The values of all schedules at one step."""

    lr: float
    weight_decay: float
    momentum: float  # of the EMA
    temperature: float  # the teacher's, for CLS tokens
    patch_temperature: float  # the teacher's, for patches
    local_weight: float  # of the local crops in the DINO term
    gram_weight: float
    prototypes_frozen: bool
    backbone_frozen: bool
    refreshes_gram: bool  # whether the Gram teacher becomes a copy of the EMA after this step
    loss_weights: dict[str, float] = field(default_factory=dict)  # of the plug-ins' losses

    def metrics(self) -> dict[str, float]:
        """The values that the log shows."""
        metrics = {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "momentum": self.momentum,
            "temperature": self.temperature,
        }
        for name, weight in self.loss_weights.items():
            metrics[f"ext_weight/{name}"] = weight
        return metrics


def values_at(config: Config, step: int, images: int) -> StepValues:
    """`config` has its lengths resolved to steps, `step` counts from 0, and an epoch is a pass over `images`."""
    schedules = config.schedule

    def value(curve: Schedule, first_step: int = 0) -> float:
        return _value_in_run(curve, config, step, images, first_step)

    frozen_steps = schedules.backbone_freeze.steps or 0
    gram_start = config.gram.start_step
    patch_temperature = schedules.patch_temperature if schedules.patch_temperature.peak else schedules.temperature
    return StepValues(
        lr=schedules.head_lr if step < frozen_steps else value(scaled_lr(config), frozen_steps),
        weight_decay=value(schedules.weight_decay),
        momentum=value(schedules.momentum),
        temperature=value(schedules.temperature),
        patch_temperature=value(patch_temperature),
        local_weight=value(schedules.local_weight),
        gram_weight=0.0 if step < gram_start else value(schedules.gram_weight, gram_start),
        prototypes_frozen=step < (schedules.freeze.steps or 0),
        backbone_frozen=step < frozen_steps,
        refreshes_gram=_refreshes_gram(config.gram, step + 1),
        loss_weights={name: value(curve) for name, curve in config.loss_weights.items()},
    )


def scaled_lr(config: Config) -> Schedule:
    """The learning rate's curve, scaled for the batch size."""
    schedules = config.schedule
    factors = {"linear": config.batch.size / 256, "sqrt": math.sqrt(config.batch.size / 1024), "none": 1.0}
    factor = factors[schedules.lr_scaling]
    end = schedules.lr.end
    if end is not None and schedules.scale_lr_end:
        end *= factor
    return replace(schedules.lr, peak=schedules.lr.peak * factor, end=end)


def peak_lr(config: Config) -> float:
    curve = scaled_lr(config)
    return max(curve.peak, curve.end or 0)


def _value_in_run(curve: Schedule, config: Config, step: int, images: int, first_step: int) -> float:
    """The value at `step` of a curve that begins at `first_step`."""
    warmup = curve.warmup.steps or 0
    if curve.decay.steps is None:  # the decay lasts until the run ends
        time, run_length = _undo_extensions(config, step, decay_start=first_step + warmup)
        decay = run_length - first_step - warmup
    else:
        time = float(step)
        decay = curve.decay.steps
    time -= first_step

    if curve.per_epoch:
        time = time * config.batch.size // images
        warmup = _whole_epochs(warmup, config.batch.size, images)
        decay = _whole_epochs(decay, config.batch.size, images)
    exact_end = config.schedule.exact_end if curve.exact_end is None else curve.exact_end
    return _warmup_then_cosine(curve, time, warmup, decay, exact_end)


def _undo_extensions(config: Config, step: int, decay_start: int) -> tuple[float, int]:
    """Map `step` onto the run as it was planned when the decay began. Returns that time and that run's length.

    After each extension of the run, time passes more slowly, so that the decay has no jump and still ends with the run.
    """
    assert config.run.steps is not None
    time = float(step)
    length = config.run.steps
    for extended_at, earlier_length in reversed(config.record.stretches):
        if extended_at > decay_start:
            if time > extended_at:
                steps_left = max(length - extended_at, 1)
                time = extended_at + (time - extended_at) * (earlier_length - extended_at) / steps_left
            length = earlier_length
    return time, length


def _whole_epochs(steps: int, batch_size: int, images: int) -> int:
    """Round a duration to epochs. A duration of at least one step lasts at least one epoch."""
    return max(round(steps * batch_size / images), min(steps, 1))


def _warmup_then_cosine(curve: Schedule, time: float, warmup: int, decay: int, exact_end: bool) -> float:
    """A line from `start` to `peak`, and then half a cosine to `end`.

    With `exact_end`, the last step of the decay has the value `end`. Without, the last step of the warm-up has `peak`.
    """
    if time < warmup:
        warmup_span = warmup if exact_end else max(warmup - 1, 1)
        return curve.start + (curve.peak - curve.start) * time / warmup_span
    if curve.end is None:
        return curve.peak
    if time - warmup >= decay:
        return curve.end
    decay_span = max(decay - 1, 1) if exact_end else decay
    progress = min((time - warmup) / decay_span, 1)
    return curve.end + (curve.peak - curve.end) * (1 + math.cos(math.pi * progress)) / 2


def _refreshes_gram(gram: GramConfig, steps_done: int) -> bool:
    first_allowed = max(gram.first_refresh, gram.start_step + 1)
    if steps_done < first_allowed or steps_done % gram.refresh_every:
        return False
    earlier_refreshes = (steps_done - first_allowed) // gram.refresh_every
    return gram.max_refreshes is None or earlier_refreshes < gram.max_refreshes
