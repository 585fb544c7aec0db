"""From `key=value` words to a checked `Config`. Nothing outside `config` touches Hydra."""

import copy
import operator
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.fields import Flag, assign, differing, flagged, leaves
from dinotrain.config.groups import GROUPS, group_options, user_folder
from dinotrain.config.hints import suggestion
from dinotrain.config.overrides import (
    DEFAULTS_EXAMPLE,
    OPEN_SECTIONS,
    composition_error,
    keys_within,
    parse_words,
    paths_among,
)
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.schedule import LENGTH_UNITS as LENGTH_UNITS
from dinotrain.config.schema.training import Config
from dinotrain.config.stored import (
    FindStored,
    Stored,
    carried_settings,
    is_whole,
    other_units,
    student_values,
)
from dinotrain.config.students import differences, is_own
from dinotrain.config.urls import refuse_credentials, take_secrets
from dinotrain.config.validate import check, check_values
from dinotrain.config.without_recipe import load_settings as load_settings
from dinotrain.config.yaml_limits import check_chosen_files
from dinotrain.errors import UserError
from dinotrain.plugins.selection import apply_plugin_words

Inherit = Callable[[Config, Collection[str]], dict[str, Any]]  # also takes the keys that the user typed

ConfigStore.instance().store(name="dinotrain_schema", node=Config)
OmegaConf.register_new_resolver("dinotrain.times", operator.mul, replace=True)  # for sizes that follow the model's
OmegaConf.register_new_resolver(  # the first choice that divides all the sizes, or else the last
    "dinotrain.divisor",
    lambda choices, *sizes: next((one for one in choices if not any(size % one for size in sizes)), choices[-1]),
    replace=True,
)


def load_config(
    words: Sequence[str], config_dir: str | None = None, inherit: Inherit | None = None, find: FindStored | None = None
) -> Config:
    """`config_dir`, or else DINOTRAIN_CONF, is a folder with the user's own `recipe/`, `cluster/` and so on.

    What `inherit` returns, or `find` for a run that has begun, replaces the recipe's values, but not those in `words`.
    """
    folder, common = user_folder(config_dir), [word for word in words if not word.startswith("students.")]
    (config, earlier), typed = _load(common, folder, inherit, find), dict[str, list[str] | None]()
    for word in (word.removeprefix("students.") for word in words if word not in common):
        name, _, override = word.partition(".")
        if name.endswith("=null") and (name.removesuffix("=null") in config.students or earlier):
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
                if earlier and name in earlier.students and own == earlier.students[name]:
                    student = _resumed_student(name, earlier, config, shared, typed.get(name) or [], folder)
                else:
                    student, _ = _load([*own, *shared, *(typed.get(name) or [])], folder, inherit, student=name)
                    student.record = config.record
                    for key, value, rule in leaves(config):  # they may be the stored ones
                        if not (rule.shapes_result or is_own(key) or _is_among(key, [*own, *(typed.get(name) or [])])):
                            assign(student, key, value)
            except UserError as error:
                raise UserError(f"students.{name}: {error}") from error
            students[name] = differences(name, config, student)
    config.students = dict(students)
    check(config)
    return config


def _resumed_student(
    name: str, earlier: Config, common: Config, shared: list[str], typed: list[str], folder: Path | None
) -> Config:
    """It keeps its own values, unless they are typed for it, or typed anew for all."""
    changed, base = set(differing(common, earlier)), copy.deepcopy(common)
    changed = (changed | _typed_keys(parse_words(shared, Config(), _groups(folder)))) - {"batch.micro"}
    kept = {key: value for key, value in student_values(earlier, name).items() if key not in changed}
    for key, value in kept.items():
        assign(base, key, value)
    own = _typed_keys(parse_words(typed, Config(), _groups(folder)))
    words = [word for word in shared if not word.startswith("recipe=")] + typed
    words += [f"plugins={file}" for file in common.plugins]  # the recipe may have named them
    student, _ = _load(words, folder, None, lambda *unused: Stored(base, True), name, kept.keys() - own)
    for key, value, rule in leaves(common):
        if key not in own and rule.flags & (Flag.ONE_START | Flag.JOB_WIDE):
            assign(student, key, value)
    return student


def _is_among(key: str, words: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(word.lstrip("+").partition("=")[0] + ".") for word in words)


def _groups(folder: Path | None) -> dict[str, list[str]]:
    return {group: group_options(group, folder) for group in GROUPS}


def _load(
    words: Sequence[str],
    folder: Path | None,
    inherit: Inherit | None,
    find: FindStored | None = None,
    student: str = "",
    untyped: Collection[str] = (),
) -> tuple[Config, Config | None]:
    """Also returns the stored settings, if all the others come from them."""
    given = parse_words(words, Config(), _groups(folder))
    if "run.from" in given and "run.dir" not in given:
        raise UserError("a fork needs a folder of its own: give run.dir=FOLDER beside run.from")
    can_start = "recipe" in given or given.get("run.from", "null") != "null"
    config = _from_words(given, folder)
    stored = find(config.run.dir or "", can_start) if find and (can_start or student or "run.dir" in given) else None
    if not (can_start or stored):
        no_run = f"run.dir={config.run.dir} holds no run to resume; " * bool(find and "run.dir" in given)
        recipes = ", ".join(group_options("recipe", folder))
        raise UserError(f"{no_run}choose a recipe with recipe=NAME (there are: {recipes})")
    if student:
        config.run.dir = os.path.join(config.run.dir or "", student)  # noqa: PTH118 (it may be a URL)
    check_values(config)
    typed, whole = _typed_keys(given) - set(untyped), stored is not None and is_whole(stored, given)
    if stored:
        carried = carried_settings(stored, config, given)
        for key in (key for key in OPEN_SECTIONS if key in carried):  # typed entries join the stored ones
            entries = getattr(config.cluster, key.removeprefix("cluster.")).items()
            carried[key] |= {name: value for name, value in entries if f"{key}.{name}" in given}
        _fill(config, carried, typed)
    if not whole:
        _fill_untyped(config, typed, inherit)
    elif "crops.global_size" in typed:
        _fill(config, {"crops.sizes": []}, typed)
    if student:
        config.students = {}
    config.batch.micro = min(config.batch.micro, config.batch.size)
    apply_plugin_words(config, words)
    check(config)
    if config.model.has_table and config.model.table_grid is None:
        config.model.table_grid = config.crops.global_size // config.model.patch_size
    return config, stored.config if stored and whole else None


def _from_words(given: dict[str, str], folder: Path | None) -> Config:
    """A fork or a resume needs no recipe, since stored settings take its place."""
    paths, recipe = paths_among(Config(), given), given.get("recipe")
    config = _compose({key: value for key, value in given.items() if key not in paths}, folder)
    for key, path in paths.items():
        assign(config, key, path)
    _prefer_given_lengths(config, [key for key, value in given.items() if value != "null"])
    if config.run.steps and config.run.epochs:
        raise UserError(f"recipe={recipe} has both run.steps and run.epochs; set one of them to null in it")
    config.data.path = config.data.path or config.cluster.data or os.environ.get("DINOTRAIN_DATA") or None
    take_secrets(config)
    if config.run.recipe not in (None, recipe):
        raise UserError(f"run.recipe is set by dinotrain; choose a recipe with recipe={config.run.recipe}")
    if config.record != Record() or any(key.partition(".")[0] == "record" for key in given):
        raise UserError("record.* is set by dinotrain")
    config.run.recipe, config.record.cwd = recipe, str(Path.cwd())
    if recipe and folder and (folder / "recipe" / f"{recipe}.yaml").exists():
        pairs = zip(leaves(_compose({"recipe": recipe}, folder)), leaves(Config()), strict=True)
        config.record.recipe = {  # a site's environment may hold keys, and checkpoints travel
            key: value for (key, value, _), (_, usual, _) in pairs if value != usual and not key.startswith("cluster.")
        }
    if recipe and "name" not in given and config.name == Config().name:
        config.name = recipe
    elif recipe and "name" not in given and Path(f"runs/{recipe}/run.json").exists():
        is_old = not Path(f"runs/{config.name}").exists()  # b1bc6dd took no name from a recipe
        config.run.dir = config.run.dir or (f"runs/{recipe}" if is_old else None)
    config.run.dir = config.run.dir or f"runs/{config.name}"
    return config


def _typed_keys(given: dict[str, str]) -> set[str]:
    typed = set(flagged(Config, Flag.OF_MODEL_GROUP)) if "model" in given else set()
    typed |= {key for one, value in given.items() if one not in GROUPS for key in keys_within(one, value)}
    keys = {key for key, _, _ in leaves(Config())}
    return typed | {other for key in typed for other in other_units(key, keys)} | {"recipe"}.intersection(given)


def _fill(config: Config, values: dict[str, Any], typed: Collection[str]) -> None:
    for key in values.keys() - typed:
        assign(config, key, values[key])


def _fill_untyped(config: Config, typed: Collection[str], inherit: Inherit | None) -> None:
    fill = partial(_fill, config, typed=typed)
    if not config.model.has_attention:  # a recipe's values of these are meant for its ViT
        fill({"model.norm_eps": 1e-6, "model.mask_token": False, "model.rope_rescale": 1.0})
    patch = config.model.patch_size
    fill(inherit(config, typed) if inherit else {})
    if "crops.global_size" in typed:
        fill({"crops.sizes": []})
    if config.model.patch_size != patch and not config.run.from_:

        def snapped(side: float) -> int:
            return max(round(side / config.model.patch_size), 1) * config.model.patch_size

        crops = config.crops
        fill({"crops.global_size": snapped(crops.global_size), "crops.local_size": snapped(crops.local_size)})
        fill({"crops.sizes": [[*map(snapped, row[:3]), row[3]] for row in crops.sizes]})


def _compose(given: dict[str, str], folder: Path | None) -> Config:
    overrides = [_as_override(key, value) for key, value in given.items() if key != "recipe"]
    overrides.insert(0, _as_override("recipe", given["recipe"]) if "recipe" in given else "~recipe@_global_")
    if folder:
        check_chosen_files(folder, [f"{group}/{given[group]}" for group in GROUPS if group in given])
        overrides.append(f"hydra.searchpath=[{QuotedString(f'file://{folder}', Quote.single).with_quotes()}]")
    try:
        with _apart_from_callers_hydra(), initialize_config_module("dinotrain.conf", version_base="1.3"):
            composed = compose("train", overrides)
        # In these, ${NAME} is meant for the shell and not for Hydra.
        literal = {name: OmegaConf.to_container(composed.cluster[name]) for name in ("setup", "environment")}
        composed.cluster.setup, composed.cluster.environment = [], {}
        config = OmegaConf.to_object(composed)
        for name, value in literal.items():
            assign(config, f"cluster.{name}", value)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"a file in {folder} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    except (ValueError, RecursionError, OverflowError) as error:
        if isinstance(error, OmegaConfBaseException | OverflowError) or not folder:
            raise composition_error(error, given) from error
        raise UserError(f"`defaults` in a file of {folder} must list other files, like {DEFAULTS_EXAMPLE}") from error
    except OverrideParseException as error:
        raise UserError(f"cannot read {error.override!r}; a list is written like [0.1,0.5]") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise composition_error(error, given) from error
    assert isinstance(config, Config)
    take_secrets(config)
    refuse_credentials(config, "ext")
    return config


@contextmanager
def _apart_from_callers_hydra() -> Iterator[None]:
    """Hydra allows one instance in a process, and the caller may be a Hydra app."""
    theirs, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs


def _as_override(key: str, value: str) -> str:
    if key.rpartition(".")[0] in OPEN_SECTIONS:
        return f"++{key}={QuotedString(value, Quote.single).with_quotes()}"
    return f"{'recipe@_global_' if key == 'recipe' else '++' * (key in OPEN_SECTIONS) + key}={value}"


def _prefer_given_lengths(config: Config, given: Collection[str]) -> None:
    """A length that the user gives in one unit replaces the recipe's in any other."""
    keys = {key for key, _, _ in leaves(config)}
    for key in given:
        for other in other_units(key, keys):
            if other in given:
                raise UserError(f"{key} and {other} both set one length; give only one of them")
            assign(config, other, None)
