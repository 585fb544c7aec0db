"""The order in which the settings of one run are resolved: recipe, weights, stored run, command line."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinotrain.config.fields import assign
from dinotrain.config.groups import group_options
from dinotrain.config.schema.training import Config
from dinotrain.config.validate import check, check_values
from dinotrain.errors import UserError
from dinotrain.plugins.settings import apply_plugin_overrides
from dinotrain.resolve.recipe import compose_recipe, overridden_keys, parse_training_overrides
from dinotrain.resolve.stored import StoredRun, stored_values

# Takes the settings so far and the overridden keys, and returns what the weights dictate, by key.
ReadWeights = Callable[[Config, Collection[str]], dict[str, Any]]
# Takes `run.dir`, and whether the overrides could start a new run by themselves.
FindStored = Callable[[str, bool], StoredRun | None]

# A recipe's values of these settings are meant for its ViT.
_CONVNET_VALUES = {"model.norm_eps": 1e-6, "model.mask_token": False, "model.rope_rescale": 1.0}


@dataclass(frozen=True)
class Sources:
    """Where settings may come from, besides the built-in recipes and the command line. None leaves a source out."""

    folder: Path | None = None  # with the user's recipes and profiles
    read_weights: ReadWeights | None = None
    find_stored: FindStored | None = None


@dataclass(frozen=True)
class ResolvedRun:
    config: Config
    resumed_from: Config | None  # the stored settings, if they replaced the whole recipe


def resolve_run(
    overrides: Sequence[str], sources: Sources, student: str | None = None, keep_stored: Collection[str] = ()
) -> ResolvedRun:
    """Resolves and checks the settings of a run, or of one `student`. Each source replaces the values before it.

    For the keys in `keep_stored`, the stored value holds even against an override.
    """
    given = parse_training_overrides(overrides, sources.folder)

    # 1. The recipe. The overrides are already applied here, because they say which weights and which run to read.
    config = compose_recipe(given, sources.folder)
    overridden = overridden_keys(given) - set(keep_stored)
    stored = _find_stored_run(config, given, sources, student)
    if student:
        config.run.dir = os.path.join(config.run.dir or "", student)  # noqa: PTH118 (it may be a URL)
    check_values(config)
    resumed_from = stored.config if stored and stored.replaces_recipe(given) else None

    # 2. The weights: the architecture and normalisation of `init.weights`, `distill.teacher` or `run.from`.
    # A run that resumes with its recipe has stored all that, so its weights may be gone by now.
    if not resumed_from:
        _apply_weights(config, overridden, sources.read_weights)

    # 3. The stored run.
    if stored:
        _update(config, stored_values(stored, config, given), keep=overridden)

    # 4. The command line. Steps 2 and 3 kept its values, so only its side effects and the plug-ins are left.
    if "crops.global_size" in overridden:
        _update(config, {"crops.sizes": []}, keep=overridden)
    apply_plugin_overrides(config, overrides)

    if student:
        config.students = {}
    config.batch.micro = min(config.batch.micro, config.batch.size)
    check(config)
    if config.model.has_table and config.model.table_grid is None:
        config.model.table_grid = config.crops.global_size // config.model.patch_size
    return ResolvedRun(config, resumed_from)


def _update(config: Config, values: dict[str, Any], keep: Collection[str]) -> None:
    for key, value in values.items():
        if key not in keep:
            assign(config, key, value)


def _find_stored_run(config: Config, given: dict[str, str], sources: Sources, student: str | None) -> StoredRun | None:
    """The run that these overrides resume. Refuses them if there is none, and they cannot start one either."""
    can_start = "recipe" in given or given.get("run.from", "null") != "null"
    stored = None
    problem = ""
    if sources.find_stored and (can_start or student or "run.dir" in given):
        stored = sources.find_stored(config.run.dir or "", can_start)
        problem = f"run.dir={config.run.dir} holds no run to resume; "
    if not stored and not can_start:
        recipes = ", ".join(group_options("recipe", sources.folder))
        raise UserError(f"{problem}choose a recipe with recipe=NAME (there are: {recipes})")
    return stored


def _apply_weights(config: Config, overridden: Collection[str], read_weights: ReadWeights | None) -> None:
    """Fits the recipe to the chosen architecture and weights."""
    if not config.model.has_attention:
        _update(config, _CONVNET_VALUES, keep=overridden)
    recipe_patch_size = config.model.patch_size
    if read_weights:
        _update(config, read_weights(config, overridden), keep=overridden)
    if config.model.patch_size != recipe_patch_size and not config.run.from_:
        _update(config, _crop_sizes_in_whole_patches(config), keep=overridden)


def _crop_sizes_in_whole_patches(config: Config) -> dict[str, Any]:
    """The crop sizes, each rounded to the nearest multiple of the patch size."""
    patch = config.model.patch_size

    def round_size(size: float) -> int:
        return max(round(size / patch), 1) * patch

    rows = []
    for global_size, local_size, gram_size, share in config.crops.sizes:
        rows.append([round_size(global_size), round_size(local_size), round_size(gram_size), share])
    return {
        "crops.global_size": round_size(config.crops.global_size),
        "crops.local_size": round_size(config.crops.local_size),
        "crops.sizes": rows,
    }
