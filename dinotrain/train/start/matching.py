"""Opens a new run's starting weights and its teacher, and refuses those that do not fit its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dinotrain.config.fields import Flag, flagged, format_value, values_by_key
from dinotrain.config.network import HeadsSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Model
from dinotrain.plugins.selection import active
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located
from dinotrain.weights.backbone import choosing_by, find_checkpoint, in_checkpoint, open_backbone
from dinotrain.weights.heads import identity_heads
from dinotrain.weights.stored_backbone import StoredBackbone, changed_by


def open_starting_weights(config: Config) -> tuple[StoredBackbone, Checkpoint | None]:
    """The backbone of `init.weights`, and its checkpoint if more than the backbone is taken from that."""
    init = config.init
    assert init.weights is not None
    stage = None if init.carry == "backbone" else find_checkpoint(located(init.weights))
    if init.carry == "everything":
        _check_whole_state_can_carry(config, stage)
    with choosing_by("init.network"):
        if stage:
            backbone = in_checkpoint(stage, init.network)
        else:
            backbone = open_backbone(init.weights, init.network, config.model.heads)

    needed = backbone.misfits(config.model)
    if stage:
        needed += _missing_overrides(config, _settings_fixed_by(stage, init.carry))
    elif backbone.heads and init.carry == "teacher":
        needed += _missing_overrides(config, head_settings(backbone.heads.spec, config))
    refuse_misfit(f"init.weights={init.weights}", needed)
    return backbone, stage


def matching_teacher(config: Config) -> StoredBackbone | None:
    """The frozen teacher of `distill.teacher`. It has no heads if those must be trained first."""
    path = config.distill.teacher
    if path is None:
        return None
    saved = find_checkpoint(located(path))
    if saved and changed_by(saved):
        saved = None  # a plug-in changed that run's backbone, so its plain export teaches, with new heads
    with choosing_by("distill.network"):
        network = config.distill.network
        teacher = in_checkpoint(saved, network) if saved else open_backbone(path, network)

    needed = _missing_overrides(config, _input_settings(teacher))
    if config.distill.loss == "features":
        teacher = replace(teacher, heads=identity_heads(teacher.spec.dim, config.heads.patch_mode))
        needed += _missing_overrides(config, feature_head_settings(teacher.spec.dim))
    elif teacher.heads:
        needed_by_heads = _overrides_to_fit_heads(teacher.heads.spec, config)
        if not saved and (needed_by_heads or _has_trained_heads(config)):
            teacher = replace(teacher, heads=None)  # it gets heads that fit, like a file that has none
        else:
            needed += needed_by_heads
    refuse_misfit(f"distill.teacher={path}", needed)
    return teacher


def feature_head_settings(teacher_dim: int) -> dict[str, object]:
    """The settings of the heads that predict a teacher's features."""
    return {
        "heads.cls.last_layer": "linear",
        "heads.cls.bottleneck": teacher_dim,
        "heads.patch.last_layer": "linear",
        "heads.patch.bottleneck": teacher_dim,
    }


def head_settings(stored_heads: HeadsSpec, config: Config) -> dict[str, object]:
    """The settings that a run needs to start from these heads. If they have no patch head, the run gets a new one."""
    settings = values_by_key(stored_heads.cls, "heads.cls.")
    if stored_heads.for_patches and config.heads.for_patches:
        settings["heads.patch_mode"] = stored_heads.patch_mode
        if stored_heads.patch_mode == "separate":
            settings |= values_by_key(stored_heads.patch, "heads.patch.")
    return settings


def refuse_misfit(given: str, needed_overrides: Sequence[str]) -> None:
    """Refuses the weights that the override `given` names, if they need other settings."""
    if needed_overrides:
        raise UserError(f"{given} does not fit these settings; it needs {' '.join(dict.fromkeys(needed_overrides))}")


def _check_whole_state_can_carry(config: Config, stage: Checkpoint | None) -> None:
    if not stage:
        raise UserError(
            f"init.weights={config.init.weights} must be a checkpoint or a run folder with one, to carry on its "
            "optimizer; `dinotrain import` makes one of an official run"
        )
    model_plugins = [plugin.name for plugin in active(config, Model)] or changed_by(stage)
    if model_plugins:
        raise UserError(
            f"the plug-in {model_plugins[0]!r} changes the backbone; set init.carry=backbone, or fork with run.from="
        )


def _settings_fixed_by(stage: Checkpoint, carry: str) -> dict[str, object]:
    """The earlier stage's settings that give the carried tensors their shape or meaning."""
    if carry != "everything":
        return values_by_key(stage.config.heads, "heads.")
    not_carried = ("distill.", "neighbours.")
    keys = {key for key in flagged(Config, Flag.FIXED) if not key.startswith(not_carried)} | {"loss.targets"}
    return {key: value for key, value in values_by_key(stage.config).items() if key in keys}


def _input_settings(teacher: StoredBackbone) -> dict[str, object]:
    """The settings that a student must share with its teacher, because both see the same crops."""
    return {
        "model.patch_size": teacher.spec.patch_size,
        "model.channels": teacher.spec.channels,
        "data.mean": teacher.mean,
        "data.std": teacher.std,
        "data.standardise": teacher.standardises,
    }


def _has_trained_heads(config: Config) -> bool:
    """An earlier release trained heads for every file of weights, and a run that it began keeps those."""
    run = located(config.run.dir or "")
    job_folder = run.parent if config.distill.is_shared else run
    return RunFolder(job_folder).teacher_heads.exists()


def _overrides_to_fit_heads(teacher_heads: HeadsSpec, config: Config) -> list[str]:
    """A student's heads must have as many prototypes as its teacher's."""
    needed = _missing_overrides(config, {"heads.cls.prototypes": teacher_heads.cls.prototypes})
    student_patch_head = config.heads.for_patches
    teacher_patch_head = teacher_heads.for_patches
    if not student_patch_head:
        return needed
    if not teacher_patch_head:
        needed.append("heads.patch_mode=none")
    elif student_patch_head.prototypes != teacher_patch_head.prototypes:
        needed.append(f"heads.patch_mode=separate heads.patch.prototypes={teacher_patch_head.prototypes}")
    return needed


def _missing_overrides(config: Config, required: Mapping[str, object]) -> list[str]:
    """The overrides that would give `config` the required values."""
    present = values_by_key(config)
    return [f"{key}={format_value(value)}" for key, value in required.items() if value != present[key]]
