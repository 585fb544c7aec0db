"""The scheduled values of a step, as a function of the step."""

import math
from dataclasses import dataclass, field, replace

from dinotrain.config.schema.objective import GramConfig
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config


@dataclass(frozen=True)
class StepValues:
    lr: float
    weight_decay: float
    momentum: float
    temperature: float
    patch_temperature: float
    local_weight: float
    gram_weight: float
    prototypes_frozen: bool
    backbone_frozen: bool
    refreshes_gram: bool
    loss_weights: dict[str, float] = field(default_factory=dict)  # of plug-ins

    def logged(self) -> dict[str, float]:
        own = {name: getattr(self, name) for name in ("lr", "weight_decay", "momentum", "temperature")}
        return own | {f"ext_weight/{name}": weight for name, weight in self.loss_weights.items()}


def scaled_lr(config: Config) -> Schedule:
    """The learning rate's curve after batch scaling."""
    schedule, size = config.schedule, config.batch.size
    factor = {"linear": size / 256, "sqrt": math.sqrt(size / 1024), "none": 1.0}[schedule.lr_scaling]
    end = schedule.lr.end
    if end is not None and schedule.scale_lr_end:
        end *= factor
    return replace(schedule.lr, peak=schedule.lr.peak * factor, end=end)


def peak_lr(config: Config) -> float:
    curve = scaled_lr(config)
    return max(curve.peak, curve.end or 0)


def values_at(config: Config, step: int, images: int) -> StepValues:
    """`config` is settled, `step` counts from 0, and an epoch is a pass over `images`."""
    schedule, size = config.schedule, config.batch.size

    def at(curve: Schedule, begins: int = 0) -> float:
        assert config.run.steps is not None
        time, length, warmup = float(step), config.run.steps, curve.warmup.steps or 0
        # From each extension on, time passes so much more slowly that the decay still ends with the run.
        for done, earlier in reversed(config.record.stretches) if curve.decay.steps is None else ():
            if done > begins + warmup:
                if time > done:
                    time = done + (time - done) * (earlier - done) / max(length - done, 1)
                length = earlier
        time -= begins
        decay = length - begins - warmup if curve.decay.steps is None else curve.decay.steps
        if curve.per_epoch:
            time = time * size // images
            warmup, decay = (max(round(steps * size / images), min(steps, 1)) for steps in (warmup, decay))
        exact_end = schedule.exact_end if curve.exact_end is None else curve.exact_end
        return _schedule_value(curve, time, warmup, decay, exact_end)

    thaw, anchored = schedule.backbone_freeze.steps or 0, config.gram.start_step
    return StepValues(
        lr=schedule.head_lr if step < thaw else at(scaled_lr(config), thaw),
        weight_decay=at(schedule.weight_decay),
        momentum=at(schedule.momentum),
        temperature=at(schedule.temperature),
        patch_temperature=at(schedule.patch_temperature if schedule.patch_temperature.peak else schedule.temperature),
        local_weight=at(schedule.local_weight),
        gram_weight=0.0 if step < anchored else at(schedule.gram_weight, anchored),
        prototypes_frozen=step < (schedule.freeze.steps or 0),
        backbone_frozen=step < thaw,
        refreshes_gram=_refreshes_gram(config.gram, step + 1),
        loss_weights={name: at(weight) for name, weight in config.loss_weights.items()},
    )


def _schedule_value(curve: Schedule, time: float, warmup: int, decay: int, exact_end: bool) -> float:
    if time < warmup:
        return curve.start + (curve.peak - curve.start) * time / (warmup if exact_end else max(warmup - 1, 1))
    if curve.end is None:
        return curve.peak
    if time - warmup >= decay:
        return curve.end
    progress = min((time - warmup) / (max(decay - 1, 1) if exact_end else decay), 1)
    return curve.end + (curve.peak - curve.end) * (1 + math.cos(math.pi * progress)) / 2


def _refreshes_gram(gram: GramConfig, steps_done: int) -> bool:
    first = max(gram.first_refresh, gram.start_step + 1)
    if steps_done < first or steps_done % gram.refresh_every:
        return False
    earlier = (steps_done - first) // gram.refresh_every
    return gram.max_refreshes is None or earlier < gram.max_refreshes
