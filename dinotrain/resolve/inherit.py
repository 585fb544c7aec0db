"""The settings that a run takes from its starting weights, its teacher or its parent, in place of its recipe's."""

from collections.abc import Collection
from typing import Any, cast

from dinotrain.config.fields import Flag, flagged, leaves
from dinotrain.config.network import BackboneSpec
from dinotrain.config.reading import MAGNIFICATION, MICRONS, Reading
from dinotrain.config.schema.training import Config
from dinotrain.config.stored import seen_from_here
from dinotrain.launch.slurm.dependencies import awaited_config
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, run_of
from dinotrain.runs.recovery import newest_listed
from dinotrain.runs.remote import located
from dinotrain.train.start.changes import fork_parent
from dinotrain.train.start.matching import heads_settings, matching_heads
from dinotrain.weights.backbone import choosing_by, find_checkpoint, open_backbone
from dinotrain.weights.pixels import reading_of_run
from dinotrain.weights.stored_backbone import StoredBackbone


def inherited_settings(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """A run that has begun takes them from its own checkpoint, so that its sources may be gone."""
    run = RunFolder(located(config.run.dir or ""))
    folders = [run, *(RunFolder(run.path / name) for name in config.students)]
    own = next((saved.config for saved in map(newest_listed, folders) if saved), None)
    settings: dict[str, Any] = {}
    if config.run.from_:
        if not (own := own or awaited_config(config, config.run.from_)):
            parent = cast(Checkpoint, fork_parent(config))
            own = seen_from_here(parent.config, run_of(parent.path).path)
        if "recipe" not in typed or config.run.recipe == (own.run.recipe or own.name):
            return {
                key: value for key, value, rule in leaves(own) if not rule.flags & (Flag.ONE_START | Flag.NOT_FORKED)
            }
    if config.distill.teacher:
        with choosing_by("distill.network"):
            settings |= _from_teacher(config, own)
    if config.init.weights:
        with choosing_by("init.network"):
            settings |= _from_start(config, own, typed)
    if own:
        settings |= _reading_settings(Reading.of_settings(own.data))
    if any(key in typed and value for key, value in _scale(config).items()):  # it replaces the other's too
        settings |= dict.fromkeys(_scale(config))
    return settings


def _scale(config: Config) -> dict[str, float | None]:
    return {MICRONS: config.data.tiles.microns, MAGNIFICATION: config.data.tiles.magnification}


def _reading_settings(reading: Reading) -> dict[str, Any]:
    """A scale in one unit replaces the recipe's in the other."""
    settings = reading.settings()
    if settings.keys() & {MICRONS, MAGNIFICATION}:
        return {MICRONS: None, MAGNIFICATION: None} | settings
    return settings


def _reading_of(theirs: Config, path: str | None) -> dict[str, Any]:
    """`theirs` are the settings of the run or checkpoint at `path`."""
    return _reading_settings(reading_of_run(theirs, run_of(located(path or "")).path))


def _from_teacher(config: Config, begun: Config | None) -> dict[str, Any]:
    own = begun or awaited_config(config, config.distill.teacher)
    saved = None if own else find_checkpoint(located(config.distill.teacher or ""))
    if theirs := own or (saved and saved.config):
        settings, heads = _with_flag(theirs, Flag.FROM_TEACHER), theirs.heads
        if not begun:
            settings |= _reading_of(theirs, config.distill.teacher)
        if config.distill.loss == "features":  # a run that has begun knows its teacher's width from its heads
            return settings | matching_heads(heads.cls.bottleneck if begun else theirs.model.dim)
        if not heads.cls.has_prototypes:
            return settings
    else:
        stored = open_backbone(config.distill.teacher or "", config.distill.network)
        settings = {
            key: value for key, value in _described(stored).items() if key in flagged(Config, Flag.FROM_TEACHER)
        }
        settings |= _reading_settings(stored.reading)
        if config.distill.loss == "features":
            return settings | matching_heads(stored.spec.dim)
        if not stored.heads:
            return settings
        heads = stored.heads.spec
    settings["heads.cls.prototypes"] = heads.cls.prototypes
    if heads.for_patches is None:
        return settings | {"heads.patch_mode": "none"}
    if config.heads.patch_mode == "separate":
        settings["heads.patch.prototypes"] = heads.for_patches.prototypes
    return settings


def _from_start(config: Config, own: Config | None, typed: Collection[str]) -> dict[str, Any]:
    init, known = config.init, own or awaited_config(config, config.init.weights)
    saved = None if known or init.carry == "backbone" else find_checkpoint(located(init.weights or ""))
    if theirs := known or (saved and saved.config):
        settings = _section(theirs, "model") | _with_flag(theirs, Flag.FROM_TEACHER)
        if not own:
            settings |= _reading_of(theirs, init.weights)
        if not (own or theirs.data.standardise):  # a recipe may turn it on
            del settings["data.standardise"]
        if own and own.init.carry == "teacher" and init.carry == "backbone":  # it took an official file's heads
            settings["init.carry"] = "teacher"
        settings |= _section(theirs, "heads") if settings.get("init.carry", init.carry) != "backbone" else {}
        if init.carry == "everything":
            settings |= _with_flag(theirs, Flag.CARRIED)
            kinds = {name: about["kind"] for name, about in theirs.record.plugins.items()}
            carried = {name: own for name, own in theirs.ext.items() if kinds.get(name) in ("Transform", "UpdateRule")}
            settings |= {"ext": carried | config.ext, "record.plugins": theirs.record.plugins}
    else:
        stored = open_backbone(init.weights or "", init.network, config.model.heads if "model.heads" in typed else None)
        settings, wants_others = _described(stored), any(key.startswith(("heads.", "init.carry")) for key in typed)
        # A student's heads must fit its teacher's.
        takes_heads = init.carry == "teacher" or not (stored.checkpoint or wants_others or config.distill.teacher)
        if stored.heads and takes_heads:
            settings |= heads_settings(stored.heads.spec, config) | {
                "init.carry": init.carry.replace("backbone", "teacher")
            }
        settings["model.local_norm"] |= config.model.local_norm
    model = BackboneSpec(kind=settings["model.kind"])
    if init.carry != "everything":
        settings["model.mask_token"] |= config.model.mask_token and model.has_attention
    if init.resize_table and not own:
        settings["model.table_grid"] = None
    settings = {key: value for key, value in settings.items() if key not in flagged(Config, Flag.TRAINING_ONLY)}
    if not model.has_attention and config.distill.teacher:
        del settings["model.patch_size"]  # it is the teacher's grid
    elif not model.has_attention:
        settings["heads.patch_mode"] = "none"
    if settings["model.position"] != "rope":
        settings |= {"model.rope_rescale": 1.0, "model.rope_jitter": 1.0, "model.rope_shift": 0.0}
    if model.has_batch_norm:
        settings["model.drop_path"] = 0.0
    return settings


def _described(stored: StoredBackbone) -> dict[str, Any]:
    model = {f"model.{key}": value for key, value, _ in leaves(stored.spec)}
    model |= {"data.standardise": True} if stored.standardises else {}
    model |= _reading_settings(stored.reading)
    return model | {"data.mean": list(stored.mean), "data.std": list(stored.std), "data.unit_range": stored.unit_range}


def _section(config: Config, name: str) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value, _ in leaves(getattr(config, name))}


def _with_flag(config: Config, flag: Flag) -> dict[str, Any]:
    return {key: value for key, value, rule in leaves(config) if flag in rule.flags}
