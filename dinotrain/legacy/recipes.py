"""Reads the record of a user's recipe from releases whose defaults or built-in recipes were different."""

from typing import Any

from dinotrain.config.composition import compose_config
from dinotrain.config.fields import differing
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.training import Config

_RECOMPUTE = "compute.recompute"
# The values of `continue` in the releases in which it began with a frozen backbone. None stands for the default.
_FROZEN_FIRST = {
    "run.steps": 5000,
    "run.auto.epochs": None,
    "run.auto.least_steps": None,
    "run.auto.most_steps": None,
    "heads.cls.prototypes": 8192,
    "heads.patch.prototypes": 8192,
    "neighbours.weight": None,
    "neighbours.memory_size": None,
    "schedule.backbone_freeze.share": 0.5,
    "schedule.backbone_freeze.most_steps": 1000,
    "schedule.lr.peak": 2e-5,
    "schedule.lr.end": None,
    "schedule.lr.warmup.share": 0.05,
    "schedule.momentum.peak": 0.97,
    "eval.source_size_images": None,
}


def recorded_recipe(record: Record, current: dict[str, Any]) -> dict[str, Any]:
    """Return `record.recipe` in a form that differs from the recipe's `current` values only by the user's edits.

    A record holds the values that differ from the defaults, including those inherited from a built-in recipe.
    """
    values = dict(record.recipe)
    if not values:
        return values
    if not record.recipe_knows_auto:
        _update_recompute(values, current)
    if "run.auto.epochs" in current and "run.auto.epochs" not in values:
        _update_continue(values, current)
    return values


def _update_recompute(values: dict[str, Any], current: dict[str, Any]) -> None:
    """Before `compute.recompute` had `auto`, its default was `none`, and the largest built-in recipes set a value."""
    recorded = values.pop(_RECOMPUTE, "none")
    if _RECOMPUTE in current:
        values[_RECOMPUTE] = recorded


def _update_continue(values: dict[str, Any], current: dict[str, Any]) -> None:
    """Where the recipe inherited a value from `continue` and still does, the user has edited nothing."""
    built_in = differing(compose_config({"recipe": "continue"}), Config())
    for key, earlier in _FROZEN_FIRST.items():
        if values.get(key) == earlier and current.get(key) == built_in.get(key):
            values[key] = current.get(key)
