"""Writes a recipe from a config file of DINOv2 or DINOv3."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from dinotrain.config.fields import Flag, format_value, leaves
from dinotrain.config.groups import group_options
from dinotrain.config.schema.tools import ImportSettings
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.official.import_config import (
    data_path_reminder,
    keys_of_overrides,
    summarise_import,
    translate_yaml_settings,
    translated_config,
)
from dinotrain.interop.official.settings.translation import Translation, nest_by_dots
from dinotrain.interop.trainer_folder import read_settings
from dinotrain.utils.files import write_text

_MODEL_GROUPS = {  # our `model=` for each official `student.arch`
    "vit_small": "vit_s",
    "vit_base": "vit_b",
    "vit_large": "vit_l",
    "vit_giant2": "vit_g",
    "vit_7b": "vit_7b",
}
_SWIGLU_MODEL_GROUPS = ("vit_g", "vit_7b")
_SIZE_KEYS = {"model.dim", "model.depth", "model.heads"}


def write_recipe(path: Path, out: Path, settings: ImportSettings, overrides: Sequence[str]) -> list[str]:
    """Returns the lines to show the user."""
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    _check_out(out)
    translation = translate_yaml_settings(read_settings(path), settings, steps_done=None, source=str(path))
    translation.require_consent(settings.accept, str(path))
    overridden_keys = keys_of_overrides(overrides)
    _require_sizes(translation, overridden_keys, path)
    config = translated_config(translation, overrides, out.stem)

    model_group = None if "model.dim" in overridden_keys else _MODEL_GROUPS.get(translation["student.arch"])
    content: dict[str, Any] = {}
    if model_group:
        content["defaults"] = ["_self_", {"override /model": model_group}]
    content |= nest_by_dots(_recipe_values(config, model_group))
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None)
    text = text.replace("${", "\\${")  # or Hydra would resolve an interpolation that the official file holds
    file_name = format_value([path.name])[1:-1]  # quoted as in a list, so that no character can end the comment
    comment = f"# Translated from {file_name} of {translation.trainer}, for {settings.gpus} GPUs.\n"
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, comment + text)

    command = f"dinotrain train --config-dir {out.parent.parent} recipe={out.stem}{data_path_reminder(config)}"
    return [*summarise_import(translation, config, overrides), f"wrote {out}; train it with: {command}"]


def _check_out(out: Path) -> None:
    if out.suffix != ".yaml" or out.absolute().parent.name != "recipe" or out.stem in group_options("recipe"):
        raise UserError(
            f"out={out} must be a new recipe's file, like conf/recipe/mine.yaml, and no built-in one's name"
        )
    if out.exists() or out.is_symlink():
        raise UserError(f"out={out} exists; choose another name, or delete it")


def _require_sizes(translation: Translation, overridden_keys: Sequence[str], source: Path) -> None:
    """Without tensors, only the user can tell the sizes of an unofficial architecture."""
    if "model.dim" not in translation.ours and not _SIZE_KEYS.issubset(overridden_keys):
        raise UserError(
            f"{source} has student.arch={translation['student.arch']}, which is no official size; "
            "give model.dim=, model.depth= and model.heads="
        )


def _recipe_values(config: Config, model_group: str | None) -> dict[str, Any]:
    """The settings that differ from the defaults and belong in a recipe, by dotted key."""
    defaults = {key: value for key, value, _ in leaves(Config())}
    omitted_keys = {"name", "model.table_grid"}
    if model_group:
        omitted_keys |= _SIZE_KEYS
    values = {}
    for key, value, rule in leaves(config):
        is_for_one_run = rule.flags & (Flag.INTERNAL | Flag.ONE_START) or key.startswith("cluster.")
        if value != defaults[key] and key not in omitted_keys and not is_for_one_run:
            values[key] = value
    if model_group in _SWIGLU_MODEL_GROUPS:  # the group changes the default, so even `mlp` must be stated
        values["model.ffn"] = config.model.ffn
    return values
