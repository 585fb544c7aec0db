"""From `key=value` words to a checked `Config`. Nothing else in the package touches Hydra."""

import difflib
from collections.abc import Collection, Sequence

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.checks import check
from dinotrain.config.fields import assign, leaves, walk
from dinotrain.config.groups import GROUPS, group_options
from dinotrain.config.schema import Config
from dinotrain.errors import UserError

LENGTH_UNITS = ("steps", "epochs", "share")

ConfigStore.instance().store(name="dinotrain_schema", node=Config)


def load_config(words: Sequence[str]) -> Config:
    given = _parse(words)
    # Hydra's grammar gives a meaning to commas, brackets, `$` and more, all of which occur in file names.
    paths = {key: given[key] for key, _, rule in walk(Config()) if rule.is_path and key in given}
    config = _compose([f"{key}={value}" for key, value in given.items() if key not in paths])
    for key, path in paths.items():
        if not path:
            raise UserError(f"{key} is empty; give a path")
        assign(config, key, None if path == "null" else path)
    _prefer_given_lengths(config, [key for key, value in given.items() if value != "null"])
    config.name = given.get("name", given["recipe"])
    config.run.dir = config.run.dir or f"runs/{config.name}"
    config.batch.micro = min(config.batch.micro, config.batch.size)
    check(config)
    if config.model.position == "table" and config.model.table_grid is None:
        config.model.table_grid = config.crops.global_size // config.model.patch_size
    return config


def _parse(words: Sequence[str]) -> dict[str, str]:
    keys = {key for key, _, _ in walk(Config())} | set(GROUPS)
    given = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lstrip("+")
        if not equals:
            raise UserError(f"{word!r} is not of the form key=value (quote a value that holds spaces)")
        if key not in keys:
            raise UserError(f"unknown setting {key!r}{_suggestion(key, keys)}")
        parts = [part for part, _, _ in leaves(Config()) if part.startswith(key + ".")]
        if parts and key not in GROUPS and not value.startswith("{"):
            raise UserError(f"{key} is a section; set one of its parts: {', '.join(parts)}")
        if key in GROUPS and value not in (options := group_options(key)):
            hint = f"; for a folder of images use data.path={value}" if key == "data" else _suggestion(value, options)
            raise UserError(f"unknown {key} {value!r}{hint} (there are: {', '.join(options)})")
        given[key] = value
    if "recipe" not in given:
        raise UserError(f"choose a recipe with recipe=NAME (there are: {', '.join(group_options('recipe'))})")
    return given


def _suggestion(word: str, known: Collection[str]) -> str:
    close = sorted(key for key in known if key.endswith("." + word)) or difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {' or '.join(close[:3])}?" if close else ""


def _compose(overrides: list[str]) -> Config:
    try:
        with initialize_config_module("dinotrain.conf", version_base="1.3"):
            config = OmegaConf.to_object(compose("train", overrides))
    except OverrideParseException as error:
        raise UserError(f"cannot read {error.override!r}; a list is written like [0.1,0.5]") from error
    except (HydraException, OmegaConfBaseException) as error:
        reasons = (str(link).splitlines()[0] for link in (error, error.__cause__) if link and str(link))
        raise UserError(": ".join(reasons)) from error
    assert isinstance(config, Config)
    return config


def _prefer_given_lengths(config: Config, given: Collection[str]) -> None:
    """A length that the user gives in one unit replaces the recipe's in any other."""
    keys = {key for key, _, _ in walk(config)}
    for key in given:
        section, _, unit = key.rpartition(".")
        if unit not in LENGTH_UNITS:
            continue
        for other in sorted(keys & {f"{section}.{other}" for other in LENGTH_UNITS if other != unit}):
            if other in given:
                raise UserError(f"{key} and {other} both set one length; give only one of them")
            assign(config, other, None)
