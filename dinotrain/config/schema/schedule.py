"""The settings that say how values change over a run."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import MAX_EPOCHS, MAX_STEPS, Flag, setting

LENGTH_UNITS = ("steps", "epochs", "share")


@dataclass
class Duration:
    """A length of time in a run. The first of its units that is set holds. `lengths.py` fills in `steps`."""

    steps: int | None = setting(None, "Length in steps.", least=0, most=MAX_STEPS)
    epochs: float | None = setting(None, "Length in epochs.", least=0, most=MAX_EPOCHS)
    share: float | None = setting(None, "Length as a share of the run.", least=0, most=1)
    most_steps: int | None = setting(
        None, "The most steps that a length given as a share may have.", least=0, applies_when=conditions.GIVEN_AS_SHARE
    )

    @property
    def is_positive(self) -> bool:
        return bool(self.steps or self.epochs or self.share)


@dataclass
class Schedule:
    """A linear warm-up from `start` to `peak`, then a cosine decay to `end`."""

    start: float = setting(0.0, "Value at the start of the warm-up.", least=0, applies_when=conditions.WARMUP)
    peak: float = setting(0.0, "Value after the warm-up.", least=0)
    end: float | None = setting(None, "Value after the decay; null: the value stays at the peak.", least=0)
    warmup: Duration = setting(Duration(), "Length of the linear warm-up. If it is unset, there is none.")
    decay: Duration = setting(
        Duration(),
        "Length of the cosine decay. If it is unset, the decay lasts for the rest of the run.",
        applies_when=conditions.DECAY,
    )
    per_epoch: bool = setting(False, "Change the value only between epochs.")
    exact_end: bool | None = setting(None, "Replaces `schedule.exact_end` for this schedule; null: that setting holds.")


@dataclass
class ScheduleConfig:
    lr: Schedule = setting(
        Schedule(peak=1e-3),
        "Learning rate, before it is scaled with the batch size.",
        common_parts=("peak", "warmup.share"),
    )
    weight_decay: Schedule = setting(Schedule(peak=0.04), "Weight decay.", common_parts=("peak",))
    momentum: Schedule = setting(Schedule(peak=0.994), "Momentum of the teacher's EMA.", common_parts=("peak",))
    temperature: Schedule = setting(
        Schedule(peak=0.04),
        "The teacher's temperature.",
        applies_when=conditions.PROTOTYPE_LOSS,
        common_parts=("peak",),
    )
    patch_temperature: Schedule = setting(
        Schedule(),
        "The teacher's temperature on patches. With a peak of 0, `schedule.temperature` is used.",
        applies_when=(conditions.PATCH_LOSS, conditions.PROTOTYPE_LOSS, conditions.PATCH_TEMPERATURE),
    )
    local_weight: Schedule = setting(
        Schedule(peak=1.0), "Weight of the local crops in the DINO loss.", applies_when=conditions.LOCAL_CROPS
    )
    gram_weight: Schedule = setting(
        Schedule(),
        "Weight of the Gram anchoring loss, from `gram.start_step` on. The loss is off while all values are 0.",
        without=Flag.PER_STUDENT,
    )
    freeze: Duration = setting(
        Duration(),
        "How long the prototypes, which are the heads' last layer, stay frozen.",
        applies_when=conditions.PROTOTYPE_LOSS,
    )
    backbone_freeze: Duration = setting(
        Duration(), "How long the backbone stays frozen while the heads learn. `schedule.lr` begins after that."
    )
    head_lr: float = setting(
        5e-4,
        "The learning rate while the backbone is frozen. It is not scaled with the batch size.",
        least=0,
        applies_when=conditions.BACKBONE_FREEZE,
    )
    lr_scaling: str = setting(
        "sqrt",
        "The learning rate is multiplied by batch/256 (`linear`) or by the square root of batch/1024 (`sqrt`).",
        choices=("linear", "sqrt", "none"),
    )
    scale_lr_end: bool = setting(False, "Apply batch scaling to the final learning rate as well as to the peak.")
    exact_end: bool = setting(
        False,
        "True: the peak comes on the step after the warm-up, and `end` on the decay's last step. False: the peak "
        "comes on the warm-up's last step, and `end` on the step after the decay.",
    )
