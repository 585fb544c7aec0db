"""Opens the teachers of an official run: its EMA model, its Gram teacher, and a distillation's frozen teacher."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.official.checkpoint import OfficialCheckpoint
from dinotrain.interop.official.settings.from_gram import names_gram_checkpoint
from dinotrain.interop.official.settings.translation import Translation
from dinotrain.interop.trainer_folder import NORM_EPS, read_settings
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.stored_backbone import StoredBackbone
from dinotrain.weights.third_party import backbone_from_tensors

TEACHER_SETTINGS_KEY = "distillation.full_cfg_path"  # its value is the path of the frozen teacher's config.yaml


def open_network(checkpoint: OfficialCheckpoint, network: str, heads: int | None) -> StoredBackbone:
    """Opens one of the checkpoint's networks, which must have projection heads. `heads` counts attention heads."""
    try:
        stored = backbone_from_tensors(checkpoint.tensors, checkpoint.path, str(checkpoint.path), heads, network)
    except UserError as error:
        raise UserError(str(error).replace("give heads=", "give model.heads=")) from error
    if not stored.heads:
        raise UserError(
            f"{checkpoint.path} holds no heads of three layers without BatchNorm, so its run cannot go on here; "
            "its backbone can be used as init.weights="
        )
    return stored


def open_external_teachers(
    checkpoint: OfficialCheckpoint,
    translation: Translation,
    config: Config,
    steps_done: int,
    overridden_keys: Sequence[str],
) -> dict[str, StoredBackbone]:
    """Opens the teachers that come from other files than the checkpoint. They are returned by our name for them."""
    teachers = {}
    if config.has_gram_teacher(steps_done):
        _take_official_gram_path(checkpoint, translation, config)
        if config.gram.weights:
            teachers["gram_teacher"] = _open_gram_teacher(config.gram.weights, config)
    if config.distill.teacher and not translation["distillation.enabled"]:
        raise UserError("that run does not distil; to start distilling, give its student as init.weights= to a new run")
    if config.distill.teacher and "distill.teacher" in overridden_keys:
        teachers["frozen_teacher"] = open_backbone(config.distill.teacher, config.distill.network)
    return teachers


def _take_official_gram_path(checkpoint: OfficialCheckpoint, translation: Translation, config: Config) -> None:
    """Sets `gram.weights` to the run's `gram.ckpt`, unless the user or the checkpoint gives a Gram teacher."""
    if config.gram.weights or checkpoint.tensors.has_prefix("gram_teacher."):
        return
    if not names_gram_checkpoint(translation):
        return
    path = translation["gram.ckpt"]
    if not Path(path).exists():
        raise UserError(f"{checkpoint.path} lacks the Gram teacher, {path}; give it as gram.weights=")
    translation.copy({"gram.ckpt": "gram.weights"})
    config.gram.weights = path


def _open_gram_teacher(path: str, config: Config) -> StoredBackbone:
    stored = open_backbone(path, config.gram.network, config.model.heads)
    if needed := stored.misfits(config.model):
        raise UserError(f"the Gram teacher {path} has another shape: {' '.join(needed)}")
    return stored


def frozen_teacher_spec(
    checkpoint: OfficialCheckpoint, translation: Translation, external: StoredBackbone | None, accepted: Sequence[str]
) -> NetworkSpec:
    """`external` is the teacher that the user named, if any. `accepted` is the user's `accept=`."""
    if external:
        return _external_teacher_spec(external, translation)
    if not checkpoint.tensors.has_prefix("frozen."):
        raise UserError(f"{checkpoint.path} lacks the run's frozen teacher; give it as distill.teacher=")
    stored = open_network(checkpoint, "frozen", None)
    assert stored.heads
    norm_eps = _frozen_norm_eps(checkpoint, translation, stored.spec.norm_eps, accepted)
    return NetworkSpec(replace(stored.spec, norm_eps=norm_eps), stored.heads.spec)


def _external_teacher_spec(teacher: StoredBackbone, translation: Translation) -> NetworkSpec:
    heads = teacher.heads
    if (
        not heads
        or heads.spec.cls.prototypes != translation.ours["heads.cls.prototypes"]
        or heads.spec.patch.prototypes != translation.ours["heads.patch.prototypes"]
    ):
        raise UserError("distill.teacher must have heads with as many prototypes as the student's")
    return NetworkSpec(teacher.spec, heads.spec)


def _frozen_norm_eps(
    checkpoint: OfficialCheckpoint, translation: Translation, usual_eps: float, accepted: Sequence[str]
) -> float:
    """No tensor tells LayerNorm's epsilon, so it is read from the frozen teacher's config.yaml."""
    path = translation[TEACHER_SETTINGS_KEY]
    if path and Path(path).is_file():
        norm_layer = read_settings(Path(path)).get("student.norm_layer", "layernorm")
        return NORM_EPS.get(norm_layer, 1e-6)
    if path and TEACHER_SETTINGS_KEY not in accepted:
        raise UserError(
            f"{TEACHER_SETTINGS_KEY}={path} is not here, and only it states the frozen teacher's LayerNorm epsilon. "
            f"Correct that path in {checkpoint.settings_path}, or add accept=[{TEACHER_SETTINGS_KEY}] "
            f"to take {usual_eps:g}"
        )
    note = f"its file is not here, so the teacher's LayerNorm epsilon is taken to be {usual_eps:g}"
    translation.set_note(TEACHER_SETTINGS_KEY, note)
    return usual_eps
