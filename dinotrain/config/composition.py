"""Composes the YAML files of `conf/` and the overrides into a `Config`, with Hydra."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.fields import assign
from dinotrain.config.groups import GROUPS
from dinotrain.config.overrides import OPEN_SECTIONS, is_open_entry
from dinotrain.config.parse_errors import DEFAULTS_EXAMPLE, composition_error
from dinotrain.config.schema.training import Config
from dinotrain.config.urls import refuse_credentials, take_secrets
from dinotrain.config.yaml_limits import check_chosen_files
from dinotrain.errors import UserError


def _first_divisor(choices: Sequence[int], *sizes: int) -> int:
    """The first choice that divides all the sizes, or else the last choice."""
    for choice in choices:
        if all(size % choice == 0 for size in sizes):
            return choice
    return choices[-1]


ConfigStore.instance().store(name="dinotrain_schema", node=Config)
# Recipes use these for sizes that depend on the model.
OmegaConf.register_new_resolver("dinotrain.times", operator.mul, replace=True)
OmegaConf.register_new_resolver("dinotrain.divisor", _first_divisor, replace=True)


def compose_config(given: dict[str, str], folder: Path | None = None) -> Config:
    """The defaults, then the chosen groups' files, then the other overrides in `given`. Only the types are checked.

    `folder` holds the user's recipes and profiles.
    """
    if folder:
        check_chosen_files(folder, [f"{group}/{given[group]}" for group in GROUPS if group in given])
    try:
        with _separate_hydra(), initialize_config_module("dinotrain.conf", version_base="1.3"):
            composed = compose("train", _hydra_overrides(given, folder))
        config = _to_dataclass(composed)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"a file in {folder} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    except OverrideParseException as error:
        raise UserError(f"cannot read {error.override!r}; a list is written like [0.1,0.5]") from error
    except (HydraException, OmegaConfBaseException, OverflowError) as error:
        raise composition_error(error, given) from error
    except (ValueError, RecursionError) as error:
        if not folder:
            raise composition_error(error, given) from error
        raise UserError(f"`defaults` in a file of {folder} must list other files, like {DEFAULTS_EXAMPLE}") from error
    take_secrets(config)
    refuse_credentials(config, "ext")
    return config


def _hydra_overrides(given: dict[str, str], folder: Path | None) -> list[str]:
    recipe = given.get("recipe")
    overrides = [f"recipe@_global_={recipe}" if recipe else "~recipe@_global_"]  # `~` removes the group
    for key, value in given.items():
        if is_open_entry(key):
            overrides.append(f"++{key}={_quote(value)}")  # `++` adds an entry or replaces it
        elif key in OPEN_SECTIONS:
            overrides.append(f"++{key}={value}")
        elif key != "recipe":
            overrides.append(f"{key}={value}")
    if folder:
        overrides.append(f"hydra.searchpath=[{_quote(f'file://{folder}')}]")
    return overrides


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _to_dataclass(composed: DictConfig) -> Config:
    # In these two settings ${NAME} is meant for the shell, so they bypass OmegaConf's interpolation.
    setup = OmegaConf.to_container(composed.cluster.setup)
    environment = OmegaConf.to_container(composed.cluster.environment)
    composed.cluster.setup = []
    composed.cluster.environment = {}

    config = OmegaConf.to_object(composed)
    assert isinstance(config, Config)
    assign(config, "cluster.setup", setup)
    assign(config, "cluster.environment", environment)
    return config


@contextmanager
def _separate_hydra() -> Iterator[None]:
    """Sets the caller's Hydra aside. Hydra allows one instance in a process, and the caller may be a Hydra app."""
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().hydra = None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra
