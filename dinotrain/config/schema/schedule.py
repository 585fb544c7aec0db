"""The settings that say how values move over a run."""

from dataclasses import dataclass

from dinotrain.config.fields import MOST_EPOCHS, MOST_STEPS, Flag, setting

LENGTH_UNITS = ("steps", "epochs", "share")


@dataclass
class Duration:
    """A stretch of a run. `steps` wins over `epochs`, which wins over `share`; `settle` fills in `steps`."""

    steps: int | None = setting(None, "Length in steps.", least=0, most=MOST_STEPS)
    epochs: float | None = setting(None, "Length in passes over the data.", least=0, most=MOST_EPOCHS)
    share: float | None = setting(None, "Length as a share of the run.", least=0, most=1)
    most_steps: int | None = setting(None, "A limit on a length that is given as a share.", least=0)


@dataclass
class Schedule:
    """A line from `start` to `peak`, then half a cosine to `end`."""

    start: float = setting(0.0, "Value at the start of the warm-up.", least=0)
    peak: float = setting(0.0, "Value after the warm-up.", least=0)
    end: float | None = setting(None, "Value after the decay; null stays at the peak.", least=0)
    warmup: Duration = setting(Duration(), "The linear part; none if unset.")
    decay: Duration = setting(Duration(), "The cosine part; the rest of the run if unset.")
    per_epoch: bool = setting(False, "Change the value only between passes over the data.")
    exact_end: bool | None = setting(None, "As `schedule.exact_end`, for this schedule alone; null follows that.")


@dataclass
class ScheduleConfig:
    lr: Schedule = setting(Schedule(peak=1e-3), "Learning rate, before batch scaling.")
    weight_decay: Schedule = setting(Schedule(peak=0.04), "Weight decay.")
    momentum: Schedule = setting(Schedule(peak=0.994), "Momentum of the teacher's EMA.")
    temperature: Schedule = setting(Schedule(peak=0.04), "The teacher's temperature.")
    patch_temperature: Schedule = setting(
        Schedule(), "The teacher's temperature on patches; a peak of 0 follows the above."
    )
    local_weight: Schedule = setting(Schedule(peak=1.0), "Weight of local crops in the DINO term.")
    gram_weight: Schedule = setting(
        Schedule(),
        "Weight of the Gram term, which is off while all its values are 0; from `gram.start_step`.",
        without=Flag.PER_STUDENT,
    )
    freeze: Duration = setting(Duration(), "How long the prototypes stay frozen.")
    backbone_freeze: Duration = setting(Duration(), "How long only the heads learn. `schedule.lr` begins after it.")
    head_lr: float = setting(5e-4, "The learning rate during that time; it does not scale with the batch.", least=0)
    lr_scaling: str = setting(
        "sqrt",
        "The learning rate is multiplied by batch/256 (`linear`) or by the root of batch/1024 (`sqrt`).",
        choices=("linear", "sqrt", "none"),
    )
    scale_lr_end: bool = setting(False, "Apply batch scaling to the final learning rate as well as to the peak.")
    exact_end: bool = setting(
        False,
        "True: the peak comes on the step after the warm-up, and `end` on the decay's last step. False: the peak "
        "comes on the warm-up's last step, and `end` on the step after the decay.",
    )
