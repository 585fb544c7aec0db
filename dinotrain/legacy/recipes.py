"""Reads the record of a user's recipe from the releases in which `compute.recompute` had no `auto`."""

from typing import Any

from dinotrain.config.schema.record import Record

_RECOMPUTE = "compute.recompute"


def recorded_recipe(record: Record, current: dict[str, Any]) -> dict[str, Any]:
    """Return `record.recipe` in a form that differs from the recipe's `current` values only by the user's edits.

    A record holds the values that differ from the defaults, including those inherited from a built-in recipe. In those
    releases the default was `none`, and the largest built-in recipes set a value.
    """
    values = dict(record.recipe)
    if record.recipe_knows_auto or not values:
        return values
    recorded = values.pop(_RECOMPUTE, "none")
    if _RECOMPUTE in current:
        values[_RECOMPUTE] = recorded
    return values
