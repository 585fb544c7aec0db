"""`dinotrain import`: turns an official checkpoint into a run folder, or an official config file into a recipe."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from dinotrain.config.fields import format_value, leaves
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.network import NetworkSpec
from dinotrain.config.paths import is_gone
from dinotrain.config.schema.tools import ImportSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.folders.dinotrain_outputs import check_empty
from dinotrain.errors import UserError
from dinotrain.interop.files.sharded import count_writing_ranks
from dinotrain.interop.official.checkpoint import OfficialCheckpoint, open_official_checkpoint
from dinotrain.interop.official.import_config import (
    data_path_reminder,
    keys_of_overrides,
    summarise_import,
    take_pixel_settings,
    take_sizes_from_tensors,
    translate_checkpoint_settings,
    translated_config,
)
from dinotrain.interop.official.import_recipe import write_recipe
from dinotrain.interop.official.settings.translation import Translation
from dinotrain.interop.official.teachers import (
    TEACHER_SETTINGS_KEY,
    frozen_teacher_spec,
    open_external_teachers,
    open_network,
)
from dinotrain.interop.official.tensor_conversion import TensorConversion
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.history import Change, Origin
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path, write_text
from dinotrain.weights.stored_backbone import StoredBackbone

_RANDOMNESS_NOTICE = (
    "The order of the images and the random draws cannot carry over: from here on the run has other batches, "
    "crops and masks than it would have had in the official trainer, from the same distributions."
)
# An unsupported value of these settings gives the networks or the optimizer other tensors than ours have,
# so `accept=` could not help.
_SETTINGS_THAT_CHANGE_TENSORS = (
    "student.untie_cls_and_patch_norms",
    "student.proj_bias",
    "student.ffn_bias",
    "student.pos_embed_rope_min_period",
    "dino.head_nlayers",
    "ibot.head_nlayers",
    "use_bn_in_head",
    "norm_in_head",
    "optimizer",
)
_OTHER_ACCEPT_KEYS = ("gpus", TEACHER_SETTINGS_KEY)  # `accept=` takes these besides the unsupported settings
_OVERRIDES_THAT_NO_TENSOR_TELLS = ("model.norm_eps=", "model.rope_base=")


def import_official(source: str, settings: ImportSettings, overrides: Sequence[str]) -> list[str]:
    """`overrides` are the user's training settings. Returns the lines to show the user."""
    path = Path(source).expanduser()
    out = Path(settings.out).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
        return write_recipe(path, out, settings, overrides)
    return _import_run(path, out, settings, overrides)


def _import_run(source: Path, out: Path, settings: ImportSettings, overrides: Sequence[str]) -> list[str]:
    check_empty(out)
    checkpoint = open_official_checkpoint(source)
    _check_out_is_outside(out, source, checkpoint)
    translation, steps_done = translate_checkpoint_settings(checkpoint, settings, overrides)
    _check_consent(checkpoint, translation, settings)

    overridden_keys = keys_of_overrides(overrides)
    teacher = open_network(checkpoint, "teacher", _overridden_heads(overrides))
    take_sizes_from_tensors(translation, teacher, overridden_keys, str(checkpoint.path))
    take_pixel_settings(translation, checkpoint, teacher)
    config = translated_config(translation, overrides, out.absolute().name)
    _check_config(config, overridden_keys, steps_done)
    config = resolve_lengths(config, 1)
    config.run.dir = settings.out
    _check_tensors_fit(teacher, config, checkpoint.path)

    external_teachers = open_external_teachers(checkpoint, translation, config, steps_done, overridden_keys)
    frozen_teacher = None
    if config.distill.teacher:
        external = external_teachers.get("frozen_teacher")
        frozen_teacher = frozen_teacher_spec(checkpoint, translation, external, settings.accept)
    conversion = TensorConversion(checkpoint, config)
    conversion.add_run(steps_done, frozen_teacher, external_teachers)

    lines = summarise_import(translation, config, overrides)
    lines += [f"read {checkpoint.path}, after {steps_done:,} steps.", *conversion.notes, _RANDOMNESS_NOTICE]
    _write_run(out, config, steps_done, frozen_teacher, conversion, translation.trainer, lines)
    command = f"dinotrain train run.dir={settings.out}{data_path_reminder(config)}"
    return [*lines, f"wrote {out}; resume it with: {command}"]


def _check_out_is_outside(out: Path, source: Path, checkpoint: OfficialCheckpoint) -> None:
    output_folder = checkpoint.settings_path.parent
    inputs = [source if source.is_dir() else checkpoint.path, output_folder / "ckpt", output_folder / "eval"]
    for path in inputs:
        if path.exists() and out.resolve().is_relative_to(path.resolve()):
            raise UserError(f"out={out} lies within {path}, which an import never changes; choose a folder beside it")


def _check_consent(checkpoint: OfficialCheckpoint, translation: Translation, settings: ImportSettings) -> None:
    """Refuses whatever would change the run's result, unless the user can accept it and has done so."""
    unsupported = translation.keys_that_change_result()
    for key in _SETTINGS_THAT_CHANGE_TENSORS:
        if key in unsupported:
            reason = translation.outcomes[key].note
            raise UserError(f"a run with {key}={format_value(translation[key])} cannot be imported: {reason}")

    ranks = count_writing_ranks(checkpoint.path)
    if ranks and ranks != settings.gpus and "gpus" not in settings.accept:
        noun = "rank" if ranks == 1 else "ranks"
        raise UserError(
            f"{checkpoint.path} was written by {ranks} {noun}, and gpus={settings.gpus} would give the run another "
            f"batch and learning rate. Give gpus={ranks}; or, if the checkpoint was saved again on another number, "
            "add accept=[gpus]"
        )

    accepted = [key for key in settings.accept if key not in _OTHER_ACCEPT_KEYS]
    translation.require_consent(accepted, str(checkpoint.settings_path))


def _overridden_heads(overrides: Sequence[str]) -> int | None:
    for override in reversed(overrides):  # the last one wins
        key, _, value = override.lstrip("+").partition("=")
        if key == "model.heads" and value.isdecimal():
            return int(value)
    return None


def _check_config(config: Config, overridden_keys: Sequence[str], steps_done: int) -> None:
    if any(value is not None for key, value, _ in leaves(config) if key.endswith(".epochs")):
        raise UserError("give lengths in steps here, since an import does not count the images")
    if "data.path" in overridden_keys and is_gone(config.data.path):
        raise UserError(f"data.path={config.data.path} does not exist")
    if (config.run.steps or 0) < steps_done:
        raise UserError(
            f"the checkpoint is at step {steps_done:,}, past the run's {config.run.steps:,}; give run.steps="
        )


def _check_tensors_fit(teacher: StoredBackbone, config: Config, path: Path) -> None:
    misfits = teacher.misfits(config.model)
    needed = [override for override in misfits if not override.startswith(_OVERRIDES_THAT_NO_TENSOR_TELLS)]
    if needed:
        raise UserError(f"the tensors of {path} do not fit the settings; they need {' '.join(needed)}")


def _write_run(
    out: Path,
    config: Config,
    step: int,
    frozen_teacher: NetworkSpec | None,
    conversion: TensorConversion,
    trainer: str,
    lines: Sequence[str],
) -> None:
    """The run folder gets its name only when it is complete."""
    lineage = [Origin(f"a run of the official {trainer} trainer", step, "parent")]
    changes = [Change(step, f"imported from {conversion.source.absolute()}")]
    report = "\n".join(lines).encode(errors="backslashreplace").decode()  # a path in it may not be valid UTF-8
    fresh_staging_folder(out)
    run = RunFolder(staging_path(out))
    try:
        path = run.checkpoint_path(step)
        checkpoint = Checkpoint(path, step, config, 0, "", frozen_teacher, lineage=lineage, changes=changes)
        checkpoint.save_one_by_one(conversion.shapes, conversion.get)
        write_text(run.path / "import.txt", report + "\n")
        run.begin(config, step, lineage, changes)
        publish_folder(out)
    finally:
        shutil.rmtree(run.path, ignore_errors=True)
