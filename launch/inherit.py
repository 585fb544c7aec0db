"""The settings that a run takes from its starting weights, its teacher or its parent, in place of its recipe's."""

from collections.abc import Collection
from typing import Any, cast

from dinotrain.config.fields import leaves
from dinotrain.config.schema import Config
from dinotrain.config.stored import FOR_ONE_START, seen_from_here
from dinotrain.launch.dependencies import awaited_config
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, run_of
from dinotrain.runs.recovery import newest_listed
from dinotrain.runs.remote import located
from dinotrain.train.start.resume import fork_parent
from dinotrain.weights.backbone import choosing_by, find_checkpoint, open_backbone
from dinotrain.weights.stored import TRAINING_ONLY, StoredBackbone

_CARRIED_ON = ("seed", "batch.", "crops.", "colour.", "masks.", "loss.targets", "optim.name", "data.unit_range")
_FROM_A_TEACHER = ("model.patch_size", "model.channels", "data.mean", "data.std", "data.unit_range")
_NOT_FROM_A_PARENT = (*FOR_ONE_START, "run.from", "run.skip", "wandb.name", "cluster.", "record.stretches")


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
            return {key: value for key, value, _ in leaves(own) if not key.startswith(_NOT_FROM_A_PARENT)}
    if config.distill.teacher:
        with choosing_by("distill.network"):
            settings |= _from_teacher(config, own or awaited_config(config, config.distill.teacher))
    if config.init.weights:
        with choosing_by("init.network"):
            settings |= _from_start(config, own, config.model.heads if "model.heads" in typed else None)
    return settings


def _from_teacher(config: Config, own: Config | None) -> dict[str, Any]:
    saved = None if own else find_checkpoint(located(config.distill.teacher or ""))
    theirs = own or (saved and saved.config)
    if not theirs:
        return {
            key: value
            for key, value in _described(open_backbone(config.distill.teacher or "", config.distill.network)).items()
            if key in _FROM_A_TEACHER
        }
    settings = _some(theirs, *_FROM_A_TEACHER, "heads.cls.prototypes")
    if theirs.heads.for_patches is None:
        return settings | {"heads.patch_mode": "none"}
    if config.heads.patch_mode == "separate":
        settings["heads.patch.prototypes"] = theirs.heads.for_patches.prototypes
    return settings


def _from_start(config: Config, own: Config | None, heads: int | None = None) -> dict[str, Any]:
    init, known = config.init, own or awaited_config(config, config.init.weights)
    saved = None if known or init.carry == "backbone" else find_checkpoint(located(init.weights or ""))
    if theirs := known or (saved and saved.config):
        settings = _some(theirs, "model.", "data.mean", "data.std", "data.unit_range")
        settings |= _some(theirs, *["heads."] * (init.carry != "backbone"))
        if init.carry == "everything":
            settings |= _some(theirs, *_CARRIED_ON)
    else:
        settings = _described(open_backbone(init.weights or "", init.network, heads))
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
