"""Translates the schedules of DINOv2 and DINOv3. Their "epoch" is a fixed number of steps.

Schedules come in two forms. Both trainers have flat keys under `optim` and `teacher`. DINOv3 can instead have a
`schedules` section, in which each curve has a start, a peak and an end.
"""

from dinotrain.interop.official.settings.equivalents import CURVES, V3_LR_FACTOR
from dinotrain.interop.official.settings.translation import Translation

_LR_SCALING = {"sqrt_wrt_1024": "sqrt", "linear_wrt_256": "linear", "none": "none"}
_FLAT_VALUES = {
    "optim.min_lr": "schedule.lr.end",
    "optim.weight_decay": "schedule.weight_decay.peak",
    "optim.weight_decay_end": "schedule.weight_decay.end",
    "teacher.momentum_teacher": "schedule.momentum.peak",
    "teacher.final_momentum_teacher": "schedule.momentum.end",
    "teacher.warmup_teacher_temp": "schedule.temperature.start",
    "teacher.teacher_temp": "schedule.temperature.peak",
}
_FLAT_LENGTHS = {
    "optim.warmup_epochs": "schedule.lr.warmup.steps",
    "teacher.warmup_teacher_temp_epochs": "schedule.temperature.warmup.steps",
    "optim.freeze_last_layer_epochs": "schedule.freeze.steps",
}


def length_in_steps(translation: Translation, epochs_key: str) -> int:
    return round(float(translation[epochs_key]) * int(translation["train.OFFICIAL_EPOCH_LENGTH"]))


def carry_schedules(translation: Translation, version: int) -> None:
    steps = length_in_steps(translation, "optim.epochs")
    translation.carry(["optim.epochs", "train.OFFICIAL_EPOCH_LENGTH"], {"run.steps": steps})

    rule = translation["optim.scaling_rule"]
    scaling = _LR_SCALING.get(rule, "none")
    translation.carry("optim.scaling_rule", {"schedule.lr_scaling": scaling})
    if rule not in _LR_SCALING:
        translation.mark_unsupported("optim.scaling_rule", "the learning rate is then not scaled")
    lr_factor = V3_LR_FACTOR if version == 3 and scaling == "sqrt" else 1

    if version == 3 and any(key.startswith("schedules.") for key in translation.given):
        _carry_schedules_section(translation, lr_factor)
    else:
        _carry_flat_keys(translation, "optim.lr" if version == 3 else "optim.base_lr", lr_factor)


def _carry_flat_keys(translation: Translation, lr_key: str, lr_factor: float) -> None:
    translation.carry(lr_key, {"schedule.lr.peak": lr_factor * translation[lr_key]})
    translation.copy(_FLAT_VALUES)
    for theirs, ours in _FLAT_LENGTHS.items():
        _carry_length(translation, theirs, ours)


def _carry_schedules_section(translation: Translation, lr_factor: float) -> None:
    translation.ours |= {"schedule.exact_end": True, "schedule.scale_lr_end": True}
    for theirs, ours in CURVES.items():
        factor = lr_factor if theirs == "lr" else 1
        _carry_curve(translation, f"schedules.{theirs}", f"schedule.{ours}", factor)
    _carry_length(translation, "schedules.lr.freeze_last_layer_epochs", "schedule.freeze.steps")
    translation.mark_unused("optim.lr", *_FLAT_VALUES, *_FLAT_LENGTHS, why="`schedules` takes its place")


def carry_loss_weight_curve(translation: Translation, theirs: str, ours: str, switch_key: str) -> None:
    """A loss weight is a curve even if the other schedules are flat keys. `switch_key` is what turns it on."""
    _carry_curve(translation, theirs, ours)
    translation.carry(switch_key, {f"{ours}.exact_end": True})


def _carry_curve(translation: Translation, theirs: str, ours: str, factor: float = 1) -> None:
    """`theirs` and `ours` are the curve's sections. `factor` scales the peak and the end, but not the start."""
    translation.carry(f"{theirs}.start", {f"{ours}.start": float(translation[f"{theirs}.start"])})
    for point in ("peak", "end"):
        value = factor * float(translation[f"{theirs}.{point}"])
        translation.carry(f"{theirs}.{point}", {f"{ours}.{point}": value})
    _carry_length(translation, f"{theirs}.warmup_epochs", f"{ours}.warmup.steps")
    cosine_key = f"{theirs}.cosine_epochs"
    if translation[cosine_key] is None:
        translation.mark_unused(cosine_key)
    else:
        _carry_length(translation, cosine_key, f"{ours}.decay.steps")


def _carry_length(translation: Translation, epochs_key: str, steps_key: str) -> None:
    translation.carry(epochs_key, {steps_key: length_in_steps(translation, epochs_key)})
