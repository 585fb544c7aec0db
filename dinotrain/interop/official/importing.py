"""Writes the run folder or the recipe. Either gets its name only when it is whole."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml

from dinotrain.config.fields import Flag, as_typed, leaves
from dinotrain.config.groups import group_options
from dinotrain.config.lengths import settle
from dinotrain.config.network import NetworkSpec
from dinotrain.config.paths import is_gone
from dinotrain.config.schema.tools import ImportSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.file_types import check_empty
from dinotrain.errors import UserError
from dinotrain.interop.official.finding import Found, find_official
from dinotrain.interop.official.run_settings import (
    composed,
    take_pixels,
    take_sizes,
    translate_arguments,
    translate_file,
    typed_keys,
)
from dinotrain.interop.official.settings import later
from dinotrain.interop.official.settings.translation import Translation, nested, read_settings
from dinotrain.interop.official.teachers import TEACHER_SETTINGS, frozen_teacher, network_in, other_teachers
from dinotrain.interop.official.tensors import Conversion, with_canonical_names
from dinotrain.interop.sharded import ranks_that_wrote
from dinotrain.optim.schedules import peak_lr
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.history import Change, Origin
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path, write_text

_NOT_CARRIED = (
    "Their order of the images and their random draws cannot carry over: from here on the run has other batches, "
    "crops and masks than it would have had there, from the same distributions."
)
# With these, their networks or optimizer have tensors that ours have not, so consent would not help.
_OTHER_TENSORS = (
    *(
        "student.untie_cls_and_patch_norms",
        "student.proj_bias",
        "student.ffn_bias",
        "student.pos_embed_rope_min_period",
    ),
    *("dino.head_nlayers", "ibot.head_nlayers", "use_bn_in_head", "norm_in_head", "optimizer"),
)
_OWN_CONSENTS = ("gpus", TEACHER_SETTINGS)  # in `accept`, beside their unsupported settings
_IN_NO_TENSOR = ("model.norm_eps=", "model.rope_base=")
_MODEL_GROUPS = {
    "vit_small": "vit_s",
    "vit_base": "vit_b",
    "vit_large": "vit_l",
    "vit_giant2": "vit_g",
    "vit_7b": "vit_7b",
}


def import_official(source: str, settings: ImportSettings, words: Sequence[str]) -> list[str]:
    """`words` are training settings. Returns the lines to show."""
    path, out = Path(source).expanduser(), Path(settings.out).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
        return _write_recipe(path, out, settings, words)
    check_empty(out)
    found = find_official(path)
    for read in (
        path if path.is_dir() else found.path,
        *(found.settings_path.parent / one for one in ("ckpt", "eval")),
    ):
        if read.exists() and out.resolve().is_relative_to(read.resolve()):
            raise UserError(f"out={out} lies within {read}, which an import never changes; choose a folder beside it")
    if found.is_first_generation:
        theirs, steps_done = translate_arguments(found, settings, words)
    else:
        steps_done = found.steps_done()
        theirs = translate_file(found.settings, settings, steps_done, str(found.settings_path))
    for key in (key for key in _OTHER_TENSORS if key in theirs.rows and theirs.rows[key].changes_result):
        raise UserError(f"a run with {key}={as_typed(theirs[key])} cannot be imported: {theirs.rows[key].note}")
    _check_gpus(found, settings)
    theirs.require_consent([key for key in settings.accept if key not in _OWN_CONSENTS], str(found.settings_path))
    take_sizes(theirs, teacher := network_in(found, "teacher", _typed_heads(words)), typed_keys(words), str(found.path))
    take_pixels(theirs, found, teacher)
    config = _checked(composed(theirs, words, out.absolute().name), words, steps_done)
    config.run.dir = settings.out
    if needs := [one for one in teacher.misfits(config.model) if not one.startswith(_IN_NO_TENSOR)]:
        raise UserError(f"the tensors of {found.path} do not fit the settings; they need {' '.join(needs)}")
    others = other_teachers(found, theirs, config, steps_done, typed_keys(words))
    frozen = None
    if config.distill.teacher:
        frozen = frozen_teacher(found, theirs, others.get("frozen_teacher"), settings.accept)
    fixed_gain = config.heads.cls.last_layer == "unit"
    conversion = Conversion(with_canonical_names(found.tensors, fixed_gain, str(found.path)), str(found.path))
    conversion.add_run(config, steps_done, frozen, others)
    lines = [*_summary(theirs, config, words), f"read {found.path}, after {steps_done:,} steps.", *conversion.notes]
    _write_run(out, config, steps_done, frozen, conversion, theirs.trainer, [*lines, _NOT_CARRIED])
    data = " data.path=IMAGES" * is_gone(config.data.path)
    return [*lines, _NOT_CARRIED, f"wrote {out}; resume it with: dinotrain train run.dir={settings.out}{data}"]


def _check_gpus(found: Found, settings: ImportSettings) -> None:
    ranks = ranks_that_wrote(found.path)
    if ranks and ranks != settings.gpus and "gpus" not in settings.accept:
        raise UserError(
            f"{found.path} was written by {ranks} {'rank' if ranks == 1 else 'ranks'}, and gpus={settings.gpus} would "
            f"give the run another batch and learning rate. Give gpus={ranks}; or, if the checkpoint was saved again "
            "on another number, add accept=[gpus]"
        )


def _typed_heads(words: Sequence[str]) -> int | None:
    values = (word.partition("=")[2] for word in reversed(words) if typed_keys([word]) == ["model.heads"])
    return next((int(value) for value in values if value.isdecimal()), None)


def _checked(config: Config, words: Sequence[str], steps_done: int) -> Config:
    if any(value is not None for key, value, _ in leaves(config) if key.endswith(".epochs")):
        raise UserError("give lengths in steps here, since an import does not count the images")
    if "data.path" in typed_keys(words) and is_gone(config.data.path):
        raise UserError(f"data.path={config.data.path} does not exist")
    if (config.run.steps or 0) < steps_done:
        raise UserError(
            f"the checkpoint is at step {steps_done:,}, past the run's {config.run.steps:,}; give run.steps="
        )
    return settle(config, 1)


def _summary(theirs: Translation, config: Config, words: Sequence[str]) -> list[str]:
    return [
        *theirs.table(),
        *[f"yours, on top of those: {' '.join(words)}"] * bool(words),
        f"{theirs.trainer} with a batch of {config.batch.size:,} and a peak learning rate of {peak_lr(config):.3g}.",
    ]


def _write_run(
    out: Path,
    config: Config,
    step: int,
    frozen: NetworkSpec | None,
    conversion: Conversion,
    trainer: str,
    lines: Sequence[str],
) -> None:
    lineage = [Origin(f"a run of the official {trainer} trainer", step, "parent")]
    changes = [Change(step, f"imported from {Path(conversion.source).absolute()}")]
    fresh_staging_folder(out)
    run = RunFolder(staging_path(out))
    try:
        saved = Checkpoint(run.checkpoint_path(step), step, config, 0, "", frozen, lineage=lineage, changes=changes)
        saved.save_one_by_one(conversion.shapes, lambda name: conversion.getters[name]())
        write_text(run.path / "import.txt", "\n".join(lines).encode(errors="backslashreplace").decode() + "\n")
        run.begin(config, step, lineage, changes)
        publish_folder(out)
    finally:
        shutil.rmtree(run.path, ignore_errors=True)


def _write_recipe(path: Path, out: Path, settings: ImportSettings, words: Sequence[str]) -> list[str]:
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    if out.suffix != ".yaml" or out.absolute().parent.name != "recipe" or out.stem in group_options("recipe"):
        raise UserError(
            f"out={out} must be a new recipe's file, like conf/recipe/mine.yaml, and no built-in one's name"
        )
    if out.exists() or out.is_symlink():
        raise UserError(f"out={out} exists; choose another name, or delete it")
    theirs = translate_file(read_settings(path), settings, None, str(path))
    theirs.require_consent(settings.accept, str(path))
    later.require_sizes(theirs, typed_keys(words), str(path))
    config, usual = composed(theirs, words, out.stem), {key: value for key, value, _ in leaves(Config())}
    group = _MODEL_GROUPS.get(theirs["student.arch"]) if "model.dim" not in typed_keys(words) else None
    values = {
        key: value
        for key, value, rule in leaves(config)
        if value != usual[key]
        and not rule.flags & (Flag.INTERNAL | Flag.ONE_START)
        and key not in ("name", "model.table_grid")
        if not key.startswith("cluster.") and not (group and key in ("model.dim", "model.depth", "model.heads"))
    }
    values |= {"model.ffn": config.model.ffn} if group in ("vit_g", "vit_7b") else {}
    content = ({"defaults": ["_self_", {"override /model": group}]} if group else {}) | nested(values)
    out.parent.mkdir(parents=True, exist_ok=True)
    comment = f"# Translated from {as_typed([path.name])[1:-1]} of {theirs.trainer}, for {settings.gpus} GPUs.\n"
    write_text(out, comment + yaml.safe_dump(content, sort_keys=False, default_flow_style=None).replace("${", "\\${"))
    command = f"dinotrain train --config-dir {out.parent.parent} recipe={out.stem}"
    return [
        *_summary(theirs, config, words),
        f"wrote {out}; train it with: {command}{' data.path=IMAGES' * is_gone(config.data.path)}",
    ]
