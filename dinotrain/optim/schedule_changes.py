"""Tells the user what changed settings will do to the schedules of a run that is under way."""

import math

from dinotrain.config.schema.training import Config
from dinotrain.optim.schedules import values_at

_TITLES = {
    "lr": "the learning rate",
    "weight_decay": "the weight decay",
    "momentum": "the EMA's momentum",
    "temperature": "the teacher's temperature",
    "local_weight": "the local crops' weight",
    "gram_weight": "the Gram term's weight",
}


def schedule_effects(before: Config, images_before: int, after: Config, images: int, steps_done: int) -> list[str]:
    """A phrase for each value that the change moves at the next step or at the end.

    Both configs have their lengths resolved to steps.
    """
    old_length = before.run.steps or 0
    new_length = after.run.steps or 0
    if new_length <= steps_done:
        return []
    previous = values_at(before, steps_done - 1, images_before)
    old_next = values_at(before, steps_done, images_before)
    old_last = values_at(before, old_length - 1, images_before)
    new_next = values_at(after, steps_done, images)
    new_last = values_at(after, new_length - 1, images)

    effects = []
    for name, title in _TITLES.items():
        previous_value = getattr(previous, name)
        next_value = getattr(new_next, name)
        last_value = getattr(new_last, name)
        ending = f"ends at {last_value:.4g} at step {new_length:,}"
        if not math.isclose(getattr(old_next, name), next_value):
            jump = f"from {previous_value:.4g} to {next_value:.4g}"
            if name == "lr" and previous_value:
                jump += f" ({next_value / previous_value:.3g} times as much)"
            effects.append(f"{title} jumps {jump} at step {steps_done + 1:,}, and {ending}")
        elif not math.isclose(getattr(old_last, name), last_value) or (name == "lr" and new_length != old_length):
            effects.append(f"{title} goes on from {next_value:.4g} without a jump, and {ending}")
    return effects


def why_nothing_is_learnt(config: Config, images: int, steps_done: int) -> str | None:
    """The reason why the remaining steps cannot change the backbone, as when the schedules have run out, or None."""
    length = config.run.steps or 0
    if length <= steps_done:
        return None
    first_middle_last = (steps_done, (steps_done + length) // 2, length - 1)
    samples = [values_at(config, step, images) for step in first_middle_last]
    if all(values.lr == 0 for values in samples):
        return "the learning rate stays at 0, so nothing is learnt; set schedule.lr.end above 0"
    if all(values.momentum == 1 for values in samples):
        return "the EMA's momentum stays at 1, so backbone/ does not change; set schedule.momentum.end below 1"
    return None
