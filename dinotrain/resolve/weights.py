"""The second source of a run's settings: its starting weights, its teacher, or the parent of a fork.

Each function returns values by key. Weights either belong to a run of ours, whose settings are all known, or are a
bare backbone, which tells only its architecture and its input.
"""

from collections.abc import Collection
from typing import Any

from dinotrain.config.fields import Flag, flagged, leaves, values_by_key
from dinotrain.config.network import BackboneSpec, HeadsSpec
from dinotrain.config.paths import rebase_paths
from dinotrain.config.reading import MAGNIFICATION, MICRONS, Reading
from dinotrain.config.schema.training import Config
from dinotrain.resolve.awaited import awaited_config
from dinotrain.resolve.stored import recipe_of
from dinotrain.runs.folder import RunFolder, run_of
from dinotrain.runs.recovery import newest_listed
from dinotrain.runs.remote import located
from dinotrain.train.start.matching import feature_head_settings, head_settings
from dinotrain.train.start.resume import fork_parent
from dinotrain.weights.backbone import choosing_by, find_checkpoint, open_backbone
from dinotrain.weights.pixels import reading_of_run
from dinotrain.weights.stored_backbone import StoredBackbone

_NO_SCALE: dict[str, Any] = {MICRONS: None, MAGNIFICATION: None}


def values_from_weights(config: Config, overridden: Collection[str]) -> dict[str, Any]:
    """The values that replace those of the recipe.

    A run that has begun takes them from its own checkpoint, because the weights that it began with may be gone.
    """
    begun = _checkpoint_config(config)
    if config.run.from_:
        begun = begun or _parent_config(config)
        if "recipe" not in overridden or config.run.recipe == recipe_of(begun):
            not_inherited = flagged(Config, Flag.ONE_START | Flag.NOT_FORKED)
            return {key: value for key, value, _ in leaves(begun) if key not in not_inherited}

    values: dict[str, Any] = {}
    if config.distill.teacher:
        with choosing_by("distill.network"):
            values |= _from_teacher(config, config.distill.teacher, begun)
    if config.init.weights:
        with choosing_by("init.network"):
            values |= _from_starting_weights(config, config.init.weights, begun, overridden)
    if begun:
        values |= _reading_values(Reading.of_settings(begun.data))
    if _overrides_scale(config, overridden):  # an override in one unit also replaces a scale in the other
        values |= _NO_SCALE
    return values


def _checkpoint_config(config: Config) -> Config | None:
    """The settings in the newest checkpoint of this run, or of one of its students."""
    run = RunFolder(located(config.run.dir or ""))
    for folder in (run, *(RunFolder(run.path / name) for name in config.students)):
        if saved := newest_listed(folder):
            return saved.config
    return None


def _parent_config(config: Config) -> Config:
    if awaited := awaited_config(config, config.run.from_):
        return awaited
    parent = fork_parent(config)
    assert parent is not None
    return rebase_paths(parent.config)


def _config_at(path: str) -> Config | None:
    """The settings of the run or checkpoint at `path`, or None for a bare backbone."""
    saved = find_checkpoint(located(path))
    return saved.config if saved else None


def _overrides_scale(config: Config, overridden: Collection[str]) -> bool:
    scales = {MICRONS: config.data.tiles.microns, MAGNIFICATION: config.data.tiles.magnification}
    return any(value and key in overridden for key, value in scales.items())


# The teacher


def _from_teacher(config: Config, path: str, begun: Config | None) -> dict[str, Any]:
    """A student takes its teacher's input format, and heads that fit the teacher's."""
    heads: HeadsSpec | None
    teacher_run = begun or awaited_config(config, path) or _config_at(path)
    if teacher_run:
        values = _flagged_values(teacher_run, Flag.FROM_TEACHER)
        if not begun:
            values |= _run_reading_values(teacher_run, path)
        # A run that has begun has its teacher's width only in the size of its heads.
        teacher_dim = begun.heads.cls.bottleneck if begun else teacher_run.model.dim
        heads = teacher_run.heads if teacher_run.heads.cls.has_prototypes else None
    else:
        teacher = open_backbone(path, config.distill.network)
        shared_keys = flagged(Config, Flag.FROM_TEACHER)
        values = {key: value for key, value in _backbone_values(teacher).items() if key in shared_keys}
        values |= _reading_values(teacher.reading)
        teacher_dim = teacher.spec.dim
        heads = teacher.heads.spec if teacher.heads else None

    if config.distill.loss == "features":
        values |= feature_head_settings(teacher_dim)
    elif heads:
        values |= _prototype_values(heads, config)
    return values


def _prototype_values(teacher_heads: HeadsSpec, config: Config) -> dict[str, Any]:
    values: dict[str, Any] = {"heads.cls.prototypes": teacher_heads.cls.prototypes}
    if teacher_heads.for_patches is None:
        values["heads.patch_mode"] = "none"
    elif config.heads.patch_mode == "separate":
        values["heads.patch.prototypes"] = teacher_heads.for_patches.prototypes
    return values


# The starting weights


def _from_starting_weights(
    config: Config, path: str, begun: Config | None, overridden: Collection[str]
) -> dict[str, Any]:
    earlier = begun or awaited_config(config, path)
    if not earlier and config.init.carry != "backbone":
        earlier = _config_at(path)
    if earlier:
        values = _from_earlier_stage(config, path, earlier, has_begun=begun is not None)
    else:
        values = _from_bare_backbone(config, path, overridden)

    if config.init.resize_table and not begun:
        values["model.table_grid"] = None
    # The recipe keeps its drop path and its other training-only settings.
    training_only = flagged(Config, Flag.TRAINING_ONLY)
    values = {key: value for key, value in values.items() if key not in training_only}
    _fit_to_architecture(values, config)
    return values


def _from_earlier_stage(config: Config, path: str, earlier: Config, has_begun: bool) -> dict[str, Any]:
    """If the run `has_begun`, `earlier` holds the settings of its own checkpoint."""
    carry = config.init.carry
    values = values_by_key(earlier.model, "model.") | _flagged_values(earlier, Flag.FROM_TEACHER)
    if not has_begun:
        values |= _run_reading_values(earlier, path)
        if not earlier.data.standardise:  # the recipe may turn it on
            del values["data.standardise"]
    elif earlier.init.carry == "teacher" and carry == "backbone":  # the run took the heads of an official file
        carry = "teacher"
        values["init.carry"] = carry

    if carry != "backbone":
        values |= values_by_key(earlier.heads, "heads.")
    if carry == "everything":
        values |= _flagged_values(earlier, Flag.CARRIED)
        values["ext"] = _carried_plugins(earlier) | config.ext
        values["record.plugins"] = earlier.record.plugins
    return values


def _carried_plugins(earlier: Config) -> dict[str, Any]:
    """The augmentations and the optimizer go on in the next stage. The other plug-ins must be turned on again."""
    kinds = {name: record["kind"] for name, record in earlier.record.plugins.items()}
    return {name: entry for name, entry in earlier.ext.items() if kinds.get(name) in ("Transform", "UpdateRule")}


def _from_bare_backbone(config: Config, path: str, overridden: Collection[str]) -> dict[str, Any]:
    attention_heads = config.model.heads if "model.heads" in overridden else None
    backbone = open_backbone(path, config.init.network, attention_heads)
    values = _backbone_values(backbone)
    values["model.local_norm"] |= config.model.local_norm

    # A file's projection heads are taken by default, unless the user chose others or they must fit a teacher's.
    wants_other_heads = any(key.startswith(("heads.", "init.carry")) for key in overridden)
    needs_heads = config.heads.cls.exists and not config.distill.teacher
    takes_heads_by_default = needs_heads and not (backbone.checkpoint or wants_other_heads)
    if backbone.heads and (config.init.carry == "teacher" or takes_heads_by_default):
        values |= head_settings(backbone.heads.spec, config)
        if config.init.carry == "backbone":
            values["init.carry"] = "teacher"
    return values


def _fit_to_architecture(values: dict[str, Any], config: Config) -> None:
    """Adds what the recipe needs and the weights lack, and turns off what their architecture cannot do."""
    architecture = BackboneSpec(kind=values["model.kind"])
    if architecture.has_attention:
        if config.init.carry != "everything":
            values["model.mask_token"] |= config.model.mask_token
    elif config.distill.teacher:
        del values["model.patch_size"]  # a convolutional student resizes its features to the teacher's grid
    else:
        values["heads.patch_mode"] = "none"
    if values["model.position"] != "rope":
        values |= {"model.rope_rescale": 1.0, "model.rope_jitter": 1.0, "model.rope_shift": 0.0}
    if architecture.has_batch_norm:
        values["model.drop_path"] = 0.0


# Values of any weights


def _backbone_values(backbone: StoredBackbone) -> dict[str, Any]:
    values = values_by_key(backbone.spec, "model.") | _reading_values(backbone.reading)
    values["data.mean"] = list(backbone.mean)
    values["data.std"] = list(backbone.std)
    values["data.unit_range"] = backbone.unit_range
    if backbone.standardises:
        values["data.standardise"] = True
    return values


def _flagged_values(config: Config, flag: Flag) -> dict[str, Any]:
    return {key: value for key, value, info in leaves(config) if flag in info.flags}


def _run_reading_values(config: Config, path: str) -> dict[str, Any]:
    """`config` holds the settings of the run or checkpoint at `path`."""
    run = run_of(located(path))
    return _reading_values(reading_of_run(config, run.path))


def _reading_values(reading: Reading) -> dict[str, Any]:
    """The window, scale and tile size. A scale in one unit also replaces the recipe's scale in the other."""
    values = reading.settings()
    if MICRONS in values or MAGNIFICATION in values:
        return _NO_SCALE | values
    return values
