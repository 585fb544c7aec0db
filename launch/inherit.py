"""The settings that a run takes from the weights that it starts from, or from its teacher, in place of its recipe's."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from dinotrain.config.fields import leaves
from dinotrain.config.schema import Config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.weights.backbone import find_checkpoint, open_backbone
from dinotrain.weights.stored import TRAINING_ONLY, StoredBackbone

_CARRIED_ON = ("seed", "batch.", "crops.", "colour.", "masks.", "loss.targets", "optim.name", "data.unit_range")
_FROM_A_TEACHER = ("model.patch_size", "model.channels", "data.mean", "data.std", "data.unit_range")


def inherited_settings(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """A run that has begun takes them from its own checkpoint, so that its sources may be gone."""
    run = RunFolder(Path(config.run.dir or "").expanduser())
    own = next(filter(None, map(newest_listed, [run, *(RunFolder(run.path / name) for name in config.students)])), None)
    settings: dict[str, Any] = {}
    if config.distill.teacher:
        settings |= _from_teacher(config, own.config if own else None)
    if config.init.weights:
        settings |= _from_start(config, own.config if own else None, typed)
    return settings


def _from_teacher(config: Config, own: Config | None) -> dict[str, Any]:
    saved = None if own else find_checkpoint(Path(config.distill.teacher or "").expanduser())
    theirs = own or (saved and saved.config)
    if not theirs:
        return {
            key: value
            for key, value in _described(open_backbone(config.distill.teacher or "")).items()
            if key in _FROM_A_TEACHER
        }
    settings = _some(theirs, *_FROM_A_TEACHER, "heads.cls.prototypes")
    if theirs.heads.for_patches is None:
        return settings | {"heads.patch_mode": "none"}
    if config.heads.patch_mode == "separate":
        settings["heads.patch.prototypes"] = theirs.heads.for_patches.prototypes
    return settings


def _from_start(config: Config, own: Config | None, typed: Collection[str]) -> dict[str, Any]:
    init = config.init
    saved = None if own or init.carry == "backbone" else find_checkpoint(Path(init.weights or "").expanduser())
    if theirs := own or (saved and saved.config):
        settings = _some(theirs, "model.", "data.mean", "data.std", "data.unit_range")
        settings |= _some(theirs, *["heads."] * (init.carry != "backbone"))
        if init.carry == "everything":
            settings |= _some(theirs, *_CARRIED_ON, "init.first_step")
            if saved:
                size = config.batch.size if "batch.size" in typed else theirs.batch.size
                settings["init.first_step"] = -(-(theirs.init.first_step + saved.step) * theirs.batch.size // size)
    else:
        settings = _described(open_backbone(init.weights or ""))
        settings["model.local_norm"] |= config.model.local_norm
    if init.carry != "everything":
        settings["model.mask_token"] |= config.model.mask_token and settings["model.kind"] == "vit"
    if init.resize_table and not own:
        settings["model.table_grid"] = None
    settings = {key: value for key, value in settings.items() if key.removeprefix("model.") not in TRAINING_ONLY}
    if settings["model.kind"] != "vit" and config.distill.teacher:
        del settings["model.patch_size"]  # it is the teacher's grid
    elif settings["model.kind"] != "vit":
        settings["heads.patch_mode"] = "none"
    if settings["model.position"] != "rope":
        settings["model.rope_rescale"] = 1.0
    if settings["model.kind"] == "resnet":
        settings["model.drop_path"] = 0.0
    return settings


def _described(stored: StoredBackbone) -> dict[str, Any]:
    model = {f"model.{key}": value for key, value, _ in leaves(stored.spec)}
    return model | {"data.mean": list(stored.mean), "data.std": list(stored.std), "data.unit_range": stored.unit_range}


def _some(config: Config, *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value, _ in leaves(config) if key.startswith(prefixes)}
