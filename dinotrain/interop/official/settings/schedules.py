"""Translates the two forms of the official schedules. Their "epoch" is a fixed number of steps."""

from dinotrain.interop.official.settings.translation import Translation

V3_LR_FACTOR = 4  # DINOv3's square-root rule has it, and DINOv2's of the same name has not
FORM_B = {"lr": "lr", "weight_decay": "weight_decay", "momentum": "momentum", "teacher_temp": "temperature"}
_FORM_A = (
    "optim.lr optim.min_lr optim.warmup_epochs optim.freeze_last_layer_epochs optim.weight_decay "
    "optim.weight_decay_end teacher.momentum_teacher teacher.final_momentum_teacher teacher.teacher_temp "
    "teacher.warmup_teacher_temp teacher.warmup_teacher_temp_epochs"
)


def steps_of(theirs: Translation, key: str) -> int:
    return round(float(theirs[key]) * int(theirs["train.OFFICIAL_EPOCH_LENGTH"]))


def carry_schedules(theirs: Translation, version: int) -> None:
    theirs.carry("optim.epochs train.OFFICIAL_EPOCH_LENGTH", {"run.steps": steps_of(theirs, "optim.epochs")})
    scaling = {"sqrt_wrt_1024": "sqrt", "linear_wrt_256": "linear"}.get(theirs["optim.scaling_rule"], "none")
    theirs.carry("optim.scaling_rule", {"schedule.lr_scaling": scaling})
    if scaling == "none" and theirs["optim.scaling_rule"] != "none":
        theirs.unsupported("optim.scaling_rule", "the learning rate is then not scaled")
    factor = V3_LR_FACTOR if (version, scaling) == (3, "sqrt") else 1
    if version == 3 and any(key.startswith("schedules.") for key in theirs.given):
        theirs.ours |= {"schedule.exact_end": True, "schedule.scale_lr_end": True}
        for name, ours in FORM_B.items():
            carry_form_b(theirs, f"schedules.{name}", ours, factor if name == "lr" else 1)
        freeze = "schedules.lr.freeze_last_layer_epochs"
        theirs.carry(freeze, {"schedule.freeze.steps": steps_of(theirs, freeze)})
        theirs.idle(_FORM_A, "`schedules` takes its place")
        return
    base = "optim.lr" if version == 3 else "optim.base_lr"
    theirs.carry(base, {"schedule.lr.peak": factor * theirs[base]})
    theirs.copy(
        {
            "optim.min_lr": "schedule.lr.end",
            "optim.weight_decay": "schedule.weight_decay.peak",
            "optim.weight_decay_end": "schedule.weight_decay.end",
            "teacher.momentum_teacher": "schedule.momentum.peak",
            "teacher.final_momentum_teacher": "schedule.momentum.end",
            "teacher.warmup_teacher_temp": "schedule.temperature.start",
            "teacher.teacher_temp": "schedule.temperature.peak",
        }
    )
    lengths = {"optim.warmup_epochs": "lr.warmup", "teacher.warmup_teacher_temp_epochs": "temperature.warmup"}
    for key, ours in (lengths | {"optim.freeze_last_layer_epochs": "freeze"}).items():
        theirs.carry(key, {f"schedule.{ours}.steps": steps_of(theirs, key)})


def carry_form_b(theirs: Translation, section: str, name: str, factor: float = 1, also: str = "") -> None:
    """The two loss weights have this form even where the other schedules have not."""
    ours = f"schedule.{name}"
    for part, own_factor in (("start", 1), ("peak", factor), ("end", factor)):
        theirs.carry(f"{section}.{part}", {f"{ours}.{part}": own_factor * float(theirs[f"{section}.{part}"])})
    theirs.carry(f"{section}.warmup_epochs", {f"{ours}.warmup.steps": steps_of(theirs, f"{section}.warmup_epochs")})
    if theirs[cosine := f"{section}.cosine_epochs"] is not None:
        theirs.carry(cosine, {f"{ours}.decay.steps": steps_of(theirs, cosine)})
    theirs.idle(cosine)
    if also:
        theirs.carry(also, {f"{ours}.exact_end": True})
