"""From `key=value` words to the settings of a command that needs no recipe, and so need not import Hydra."""

from collections.abc import Sequence
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.fields import assign, flattened, leaves
from dinotrain.config.overrides import composition_error, parse_words, paths_among, unquoted, wrong_type
from dinotrain.config.reading import KEYS
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.validate import check_values
from dinotrain.errors import UserError
from dinotrain.plugins.selection import apply_plugin_words

Settings = TypeVar("Settings")


def load_settings(kind: type[Settings], words: Sequence[str]) -> Settings:
    given = parse_words(words, kind(), {})
    paths, typed = paths_among(kind(), given), OmegaConf.structured(kind)
    for key in (key for key in given if key not in paths):
        try:
            typed.merge_with_dotlist([f"{key}={given[key]}"])
        except (OmegaConfBaseException, yaml.YAMLError, ValueError, OverflowError) as error:
            raise wrong_type(kind, key, given[key]) from error
    try:
        settings: Any = OmegaConf.to_object(typed)
    except OmegaConfBaseException as error:
        raise composition_error(error, {}) from error
    for key, path in paths.items():
        every = [unquoted(word.partition("=")[2]) for word in words if word.lstrip("+").startswith(f"{key}=")]
        if "" in every:
            raise UserError(f"{key} is empty; give a path")
        assign(settings, key, every if getattr(settings, key, None) == [] else path)  # a list takes its key repeated
    if isinstance(settings, InferenceSettings):
        settings.typed_null = _typed_null(settings, given)
    check_values(settings)
    if isinstance(settings, PluginSettings):
        apply_plugin_words(settings, words)
    return settings


def _typed_null(settings: InferenceSettings, given: dict[str, str]) -> list[str]:
    """A reading setting that is left out takes the model's value, and one that is given as null does not."""
    typed = set(given)
    for section in typed & {"data", "data.scans", "data.tiles"}:
        typed |= {key for key, _ in flattened({section: yaml.safe_load(given[section])})}
    return [key for key, value, _ in leaves(settings) if key in KEYS and key in typed and value is None]
