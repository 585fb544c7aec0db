"""Resolves the settings of the commands that take no recipe: the defaults, then the overrides. It needs no Hydra."""

from collections.abc import Sequence
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.applicability import refuse_inapplicable
from dinotrain.config.fields import assign, flattened, leaves, walk
from dinotrain.config.overrides import check_repeats, given_paths, parse_overrides, parse_path, values_given
from dinotrain.config.parse_errors import composition_error, wrong_type
from dinotrain.config.reading import READING_KEYS
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.urls import strip_url_secrets
from dinotrain.config.validate import check_values
from dinotrain.plugins.settings import apply_plugin_overrides

Settings = TypeVar("Settings")


def command_settings(kind: type[Settings], overrides: Sequence[str]) -> tuple[Settings, list[str]]:
    """The settings of a command, and the notices about them."""
    overrides = strip_url_secrets(overrides)
    # Someone who gives an input twice probably expects both to be read, so that is refused.
    # But `curate` is made to be run again with other settings appended, such as another model.
    replaceable = ("out", "model") if kind is CurateSettings else ("out",)
    inputs = [key for key, _, info in walk(kind()) if info.is_path and key not in replaceable]
    notices = check_repeats(overrides, kind(), only_once=inputs)
    return load_settings(kind, overrides), notices


def load_settings(kind: type[Settings], overrides: Sequence[str]) -> Settings:
    """Parses and checks the overrides of the dataclass `kind`."""
    given = parse_overrides(overrides, kind(), groups={})
    paths = given_paths(kind(), given)
    settings = _parse_values(kind, {key: value for key, value in given.items() if key not in paths})
    for key, path in paths.items():
        all_paths = [parse_path(key, value) for value in values_given(overrides, key)]
        is_list = getattr(settings, key, None) == []  # a list of paths is given by repeating its key
        assign(settings, key, all_paths if is_list else path)
    if isinstance(settings, InferenceSettings):
        settings.given_as_null = _reading_keys_given_as_null(settings, given)

    check_values(settings)
    refuse_inapplicable(settings)
    if isinstance(settings, PluginSettings):
        apply_plugin_overrides(settings, overrides)
    return settings


def _parse_values(kind: type, given: dict[str, str]) -> Any:
    structured = OmegaConf.structured(kind)
    for key, value in given.items():
        try:
            structured.merge_with_dotlist([f"{key}={value}"])
        except (OmegaConfBaseException, yaml.YAMLError, ValueError, OverflowError) as error:
            raise wrong_type(kind, key, value) from error
    try:
        return OmegaConf.to_object(structured)
    except OmegaConfBaseException as error:
        raise composition_error(error, {}) from error


def _reading_keys_given_as_null(settings: InferenceSettings, given: dict[str, str]) -> list[str]:
    """A window or scale that is left out takes the model's value. One that is given as null does not."""
    given_keys = set(given)
    for section in given.keys() & {"data", "data.scans", "data.tiles"}:
        entries = {section: yaml.safe_load(given[section])}
        given_keys.update(key for key, _ in flattened(entries))
    return [key for key, value, _ in leaves(settings) if key in READING_KEYS and key in given_keys and value is None]
