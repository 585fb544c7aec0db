"""From `key=value` words to a checked `Config`. Nothing outside `config` touches Hydra."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.checks import check, check_values
from dinotrain.config.fields import assign, leaves, walk
from dinotrain.config.groups import GROUPS, group_options, user_folder
from dinotrain.config.schema import Config
from dinotrain.config.students import differences
from dinotrain.config.words import (
    DEFAULTS_EXAMPLE,
    OPEN_SECTIONS,
    composition_error,
    parse_words,
    paths_among,
    suggestion,
    wrong_type,
)
from dinotrain.errors import UserError

Settings = TypeVar("Settings")
Inherit = Callable[[Config, Collection[str]], dict[str, Any]]  # also takes the keys that the user typed
_SET_BY_MODEL_GROUP = ("kind", "dim", "depth", "heads", "ffn", "ffn_ratio", "ffn_align", "stages", "stage_widths")
LENGTH_UNITS = ("steps", "epochs", "share")

ConfigStore.instance().store(name="dinotrain_schema", node=Config)


def load_config(words: Sequence[str], config_dir: str | None = None, inherit: Inherit | None = None) -> Config:
    """`config_dir`, or else DINOTRAIN_CONF, is a folder with the user's own `recipe/`, `cluster/` and so on.

    What `inherit` returns replaces the recipe's values, but not those in `words`.
    """
    folder, common = user_folder(config_dir), [word for word in words if not word.startswith("students.")]
    config, typed = _load(common, folder, inherit), dict[str, list[str] | None]()
    for word in (word.removeprefix("students.") for word in words if word not in common):
        name, _, override = word.partition(".")
        if name.endswith("=null") and name.removesuffix("=null") in config.students:
            typed[name.removesuffix("=null")] = None
        elif "=" in name or "=" not in override:
            known = f"; there are {', '.join(config.students)}" * bool(config.students)
            raise UserError(f"students.{word} must be students.NAME.KEY=VALUE, or students.NAME=null{known}")
        else:
            typed[name] = [*(typed.get(name) or []), override]
    for name, own in typed.items():
        if own and name not in config.students and not any(word.startswith(("model=", "model.")) for word in own):
            raise UserError(
                f"there is no student {name!r}{suggestion(name, config.students)} "
                f"(a new one needs students.{name}.model=)"
            )
    students = {}
    for name in config.students | typed:
        if typed.get(name, config.students.get(name)) is not None:
            own = config.students.get(name) or []
            has_micro = any(word.startswith("batch.micro=") for word in own)  # then the common one is the teacher's
            shared = [word for word in common if not (has_micro and word.startswith("batch.micro="))]
            try:
                student = _load([*own, *shared, *(typed.get(name) or [])], folder, inherit, student=name)
            except UserError as error:
                raise UserError(f"students.{name}: {error}") from error
            students[name] = differences(name, config, student)
    config.students = dict(students)
    check(config)
    return config


def _load(words: Sequence[str], folder: Path | None, inherit: Inherit | None, student: str = "") -> Config:
    given = parse_words(words, Config(), {group: group_options(group, folder) for group in GROUPS})
    if "run.from" in given and "run.dir" not in given:
        raise UserError("a fork needs a folder of its own: give run.dir=FOLDER beside run.from")
    if "recipe" not in given and given.get("run.from", "null") == "null":
        raise UserError(f"choose a recipe with recipe=NAME (there are: {', '.join(group_options('recipe', folder))})")
    paths = paths_among(Config(), given)
    recipe = given.get("recipe", "demo")  # a fork needs none, since its parent's settings replace them all
    config = _compose({"recipe": recipe} | {key: value for key, value in given.items() if key not in paths}, folder)
    for key, path in paths.items():
        assign(config, key, path)
    _prefer_given_lengths(config, [key for key, value in given.items() if value != "null"])
    if config.run.steps and config.run.epochs:
        raise UserError(f"recipe={recipe} has both run.steps and run.epochs; set one of them to null in it")
    config.data.path = config.data.path or config.cluster.data or os.environ.get("DINOTRAIN_DATA") or None
    config.name, config.run.recipe = given.get("name", recipe), recipe
    config.run.dir = config.run.dir or f"runs/{config.name}"
    if student:
        config.run.dir, config.students = str(Path(config.run.dir) / student), {}
    check_values(config)
    _fill_untyped(config, given, inherit)
    config.batch.micro = min(config.batch.micro, config.batch.size)
    check(config)
    if config.model.has_table and config.model.table_grid is None:
        config.model.table_grid = config.crops.global_size // config.model.patch_size
    return config


def _fill_untyped(config: Config, given: Collection[str], inherit: Inherit | None) -> None:
    typed = {f"model.{name}" for name in _SET_BY_MODEL_GROUP} if "model" in given else set()
    typed |= {
        key for key, _, _ in leaves(config) for one in given if f"{key}.".startswith(f"{one}.") and one not in GROUPS
    }

    typed |= {other for key in given for other in _other_units(config, key)} | {"recipe"}.intersection(given)

    def fill(values: dict[str, Any]) -> None:
        for key in values.keys() - typed:
            assign(config, key, values[key])

    if config.model.kind != "vit":  # a recipe's values of these are meant for its ViT
        fill({"model.norm_eps": 1e-6, "model.mask_token": False, "model.rope_rescale": 1.0})
    patch = config.model.patch_size
    fill(inherit(config, typed) if inherit else {})
    if "crops.global_size" in given:
        fill({"crops.sizes": []})
    if config.model.patch_size != patch and not config.run.from_:

        def snapped(side: float) -> int:
            return max(round(side / config.model.patch_size), 1) * config.model.patch_size

        crops = config.crops
        fill({"crops.global_size": snapped(crops.global_size), "crops.local_size": snapped(crops.local_size)})
        fill({"crops.sizes": [[*map(snapped, row[:3]), row[3]] for row in crops.sizes]})


def load_settings(kind: type[Settings], words: Sequence[str]) -> Settings:
    """For a command that needs no recipe."""
    given = parse_words(words, kind(), {})
    paths, typed = paths_among(kind(), given), OmegaConf.structured(kind)
    for key in given.keys() - paths.keys():
        try:
            typed.merge_with_dotlist([f"{key}={given[key]}"])
        except (OmegaConfBaseException, yaml.YAMLError) as error:
            raise wrong_type(kind, key, given[key]) from error
    settings: Any = OmegaConf.to_object(typed)
    for key, path in paths.items():
        every = [word.partition("=")[2] for word in words if word.startswith(f"{key}=")]
        assign(settings, key, every if getattr(settings, key, None) == [] else path)  # a list takes its key repeated
    check_values(settings)
    return settings


def _compose(given: dict[str, str], folder: Path | None) -> Config:
    overrides = [_as_override(key, value) for key, value in given.items()]
    if folder:
        overrides.append(f"hydra.searchpath=[{QuotedString(f'file://{folder}', Quote.single).with_quotes()}]")
    try:
        with initialize_config_module("dinotrain.conf", version_base="1.3"):
            composed = compose("train", overrides)
        # In these, ${NAME} is meant for the shell and not for Hydra.
        literal = {name: OmegaConf.to_container(composed.cluster[name]) for name in ("setup", "environment")}
        composed.cluster.setup, composed.cluster.environment = [], {}
        config = OmegaConf.to_object(composed)
        for name, value in literal.items():
            assign(config, f"cluster.{name}", value)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"a file in {folder} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    except (ValueError, RecursionError) as error:
        if isinstance(error, OmegaConfBaseException):
            raise composition_error(error, given) from error
        raise UserError(f"`defaults` in a file of {folder} must list other files, like {DEFAULTS_EXAMPLE}") from error
    except OverrideParseException as error:
        raise UserError(f"cannot read {error.override!r}; a list is written like [0.1,0.5]") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise composition_error(error, given) from error
    assert isinstance(config, Config)
    return config


def _as_override(key: str, value: str) -> str:
    if key.rpartition(".")[0] in OPEN_SECTIONS:
        return f"++{key}={QuotedString(value, Quote.single).with_quotes()}"
    return f"{'recipe@_global_' if key == 'recipe' else '++' * (key in OPEN_SECTIONS) + key}={value}"


def _prefer_given_lengths(config: Config, given: Collection[str]) -> None:
    """A length that the user gives in one unit replaces the recipe's in any other."""
    for key in given:
        for other in _other_units(config, key):
            if other in given:
                raise UserError(f"{key} and {other} both set one length; give only one of them")
            assign(config, other, None)


def _other_units(config: Config, key: str) -> list[str]:
    section, _, unit = key.rpartition(".")
    if unit not in LENGTH_UNITS:
        return []
    return [
        other for other, _, _ in walk(config) if other != key and other in [f"{section}.{one}" for one in LENGTH_UNITS]
    ]
