"""What a change of settings does to the scheduled values."""

import math

from dinotrain.config.schema.training import Config
from dinotrain.optim.schedules import values_at

_NAMES = {
    "lr": "the learning rate",
    "weight_decay": "the weight decay",
    "momentum": "the EMA's momentum",
    "temperature": "the teacher's temperature",
    "local_weight": "the local crops' weight",
    "gram_weight": "the Gram term's weight",
}


def schedule_effects(before: Config, images_before: int, after: Config, images: int, steps_done: int) -> list[str]:
    """A phrase for each value that the change moves at the next step or at the end. Both configs are settled."""
    old_last, last = before.run.steps or 0, after.run.steps or 0
    if last <= steps_done:
        return []
    old, old_end = (values_at(before, step, images_before) for step in (steps_done, old_last - 1))
    new, end = (values_at(after, step, images) for step in (steps_done, last - 1))
    previous, effects = values_at(before, steps_done - 1, images_before), []
    for field, name in _NAMES.items():
        was, planned, now, old_final, final = (getattr(one, field) for one in (previous, old, new, old_end, end))
        ending = f"ends at {final:.4g} at step {last:,}"
        if not math.isclose(planned, now):
            factor = f" ({now / was:.3g} times as much)" if field == "lr" and was else ""
            effects.append(f"{name} jumps from {was:.4g} to {now:.4g}{factor} at step {steps_done + 1:,}, and {ending}")
        elif not math.isclose(old_final, final) or (field == "lr" and last != old_last):
            effects.append(f"{name} goes on from {now:.4g} without a jump, and {ending}")
    return effects


def standstill(config: Config, images: int, steps_done: int) -> str | None:
    """Why the steps that are left cannot change the backbone, as after schedules that have run out."""
    if (last := config.run.steps or 0) <= steps_done:
        return None
    ends = [values_at(config, step, images) for step in (steps_done, (steps_done + last) // 2, last - 1)]
    if all(one.lr == 0 for one in ends):
        return "the learning rate stays at 0, so nothing is learnt; set schedule.lr.end above 0"
    if all(one.momentum == 1 for one in ends):
        return "the EMA's momentum stays at 1, so backbone/ does not change; set schedule.momentum.end below 1"
    return None
