"""The teachers of an official run: its EMA, a Gram teacher, and the frozen one of a distillation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.official.checkpoint import Found
from dinotrain.interop.official.settings import equivalents as tables
from dinotrain.interop.official.settings.translation import Translation, read_settings
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.stored_backbone import StoredBackbone
from dinotrain.weights.third_party import read_network

TEACHER_SETTINGS = "distillation.full_cfg_path"


def network_in(found: Found, role: str, heads: int | None) -> StoredBackbone:
    try:
        stored = read_network(found.tensors, found.path, str(found.path), heads, role)
    except UserError as error:
        raise UserError(str(error).replace("give heads=", "give model.heads=")) from error
    if not stored.heads:
        raise UserError(
            f"{found.path} holds no heads of three layers without BatchNorm, so its run cannot go on here; "
            "its backbone can be used as init.weights="
        )
    return stored


def other_teachers(
    found: Found, theirs: Translation, config: Config, steps_done: int, typed: Sequence[str]
) -> dict[str, StoredBackbone]:
    """Those that the user names, or that their settings name and the checkpoint lacks."""
    others = {}
    if config.has_gram_teacher(steps_done):
        named = theirs["gram.ckpt"] not in (None, "", "ignore") and not _has(found, "gram_teacher.")
        if named and not config.gram.weights:
            if not Path(theirs["gram.ckpt"]).exists():
                raise UserError(f"{found.path} lacks the Gram teacher, {theirs['gram.ckpt']}; give it as gram.weights=")
            theirs.copy({"gram.ckpt": "gram.weights"})
            config.gram.weights = theirs["gram.ckpt"]
        if config.gram.weights:
            stored = others["gram_teacher"] = open_backbone(
                config.gram.weights, config.gram.network, config.model.heads
            )
            if needs := stored.misfits(config.model):
                raise UserError(f"the Gram teacher {config.gram.weights} has another shape: {' '.join(needs)}")
    if config.distill.teacher and not theirs["distillation.enabled"]:
        raise UserError("that run does not distil; to start distilling, give its student as init.weights= to a new run")
    if config.distill.teacher and "distill.teacher" in typed:
        others["frozen_teacher"] = open_backbone(config.distill.teacher, config.distill.network)
    return others


def frozen_teacher(
    found: Found, theirs: Translation, named: StoredBackbone | None, accepted: Sequence[str]
) -> NetworkSpec:
    if named:
        sizes = named.heads and (named.heads.spec.cls.prototypes, named.heads.spec.patch.prototypes)
        if not named.heads or sizes != (theirs.ours["heads.cls.prototypes"], theirs.ours["heads.patch.prototypes"]):
            raise UserError("distill.teacher must have heads with as many prototypes as the student's")
        return NetworkSpec(named.spec, named.heads.spec)
    if not _has(found, "frozen."):
        raise UserError(f"{found.path} lacks the run's frozen teacher; give it as distill.teacher=")
    stored = network_in(found, "frozen", None)
    assert stored.heads
    spec, own_settings = stored.spec, Path(theirs[TEACHER_SETTINGS] or "")
    if own_settings.is_file():  # no tensor tells it
        norm = read_settings(own_settings).get("student.norm_layer", "layernorm")
        spec = replace(spec, norm_eps=tables.NORM_EPS.get(norm, 1e-6))
    elif theirs[TEACHER_SETTINGS] and TEACHER_SETTINGS not in accepted:
        raise UserError(
            f"{TEACHER_SETTINGS}={theirs[TEACHER_SETTINGS]} is not here, and only it states the frozen teacher's "
            f"LayerNorm epsilon. Correct that path in {found.settings_path}, or add accept=[{TEACHER_SETTINGS}] "
            f"to take {spec.norm_eps:g}"
        )
    else:
        note = f"its file is not here, so the teacher's LayerNorm epsilon is taken to be {spec.norm_eps:g}"
        theirs.rows[TEACHER_SETTINGS] = theirs.rows[TEACHER_SETTINGS]._replace(note=note)
    return NetworkSpec(spec, stored.heads.spec)


def _has(found: Found, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in found.tensors.shapes)
