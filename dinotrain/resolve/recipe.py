"""The first source of a run's settings: its recipe, composed with the overrides."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dinotrain.config.composition import compose_config
from dinotrain.config.fields import Flag, assign, differing, flagged, is_within, values_by_key
from dinotrain.config.groups import GROUPS, group_options
from dinotrain.config.lengths import other_units
from dinotrain.config.overrides import given_paths, keys_set_by, parse_overrides
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.training import Config
from dinotrain.config.urls import take_secrets
from dinotrain.errors import UserError


def parse_training_overrides(overrides: Sequence[str], folder: Path | None) -> dict[str, str]:
    groups = {group: group_options(group, folder) for group in GROUPS}
    return parse_overrides(overrides, Config(), groups)


def overridden_keys(given: dict[str, str]) -> set[str]:
    """The keys that the command line decides, and that weights and stored settings therefore must not change."""
    keys: set[str] = set()
    if "model" in given:
        keys |= flagged(Config, Flag.OF_MODEL_GROUP)
    for key, value in given.items():
        if key not in GROUPS:
            keys.update(keys_set_by(key, value))

    all_keys = values_by_key(Config()).keys()
    for key in list(keys):
        keys.update(other_units(key, all_keys))
    if "recipe" in given:
        keys.add("recipe")
    return keys


def compose_recipe(given: dict[str, str], folder: Path | None) -> Config:
    """The recipe with the overrides on top. A resume or a fork may name no recipe, and then gets the defaults."""
    if "run.from" in given and "run.dir" not in given:
        raise UserError("a fork needs a folder of its own: give run.dir=FOLDER beside run.from")
    paths = given_paths(Config(), given)
    config = compose_config({key: value for key, value in given.items() if key not in paths}, folder)
    for key, path in paths.items():
        assign(config, key, path)
    _prefer_given_lengths(config, given)
    config.data.path = config.data.path or config.cluster.data or os.environ.get("DINOTRAIN_DATA") or None
    take_secrets(config)
    _record_origin(config, given, folder)
    _name_run(config, given)
    return config


def _prefer_given_lengths(config: Config, given: dict[str, str]) -> None:
    """A length that is overridden in one unit replaces the recipe's length in any other unit."""
    all_keys = values_by_key(config).keys()
    given_keys = [key for key, value in given.items() if value != "null"]
    for key in given_keys:
        for other in other_units(key, all_keys):
            if other in given_keys:
                raise UserError(f"{key} and {other} both set one length; give only one of them")
            assign(config, other, None)
    if config.run.steps and config.run.epochs:
        raise UserError(
            f"recipe={given.get('recipe')} has both run.steps and run.epochs; set one of them to null in it"
        )


def _record_origin(config: Config, given: dict[str, str], folder: Path | None) -> None:
    """Notes the recipe and the working directory, which a resume needs to know."""
    recipe = given.get("recipe")
    if config.run.recipe not in (None, recipe):
        raise UserError(f"run.recipe is set by dinotrain; choose a recipe with recipe={config.run.recipe}")
    if config.record != Record() or any(is_within(key, "record") for key in given):
        raise UserError("record.* is set by dinotrain")
    config.run.recipe = recipe
    config.record.cwd = str(Path.cwd())
    if recipe and folder and (folder / "recipe" / f"{recipe}.yaml").exists():
        config.record.recipe = _user_recipe_values(recipe, folder)
        config.record.recipe_knows_auto = True


def _user_recipe_values(recipe: str, folder: Path) -> dict[str, Any]:
    values = differing(compose_config({"recipe": recipe}, folder), Config())
    # A cluster's environment may hold secrets, and checkpoints get passed on.
    return {key: value for key, value in values.items() if not key.startswith("cluster.")}


def _name_run(config: Config, given: dict[str, str]) -> None:
    """A run is named after its recipe, unless it or the recipe has a `name`. The folder is named after the run."""
    recipe = given.get("recipe")
    if recipe and "name" not in given:
        if config.name == Config().name:
            config.name = recipe
        elif Path(f"runs/{recipe}/run.json").exists() and not Path(f"runs/{config.name}").exists():
            # Release 0.1 ignored a recipe's `name`, so a run that it began is in the folder of the recipe.
            config.run.dir = config.run.dir or f"runs/{recipe}"
    config.run.dir = config.run.dir or f"runs/{config.name}"
