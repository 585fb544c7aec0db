"""`dinotrain export`: writes a backbone for another library. The folder gets its name only after it is checked."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from dinotrain.config.schema.tools import ExportSettings
from dinotrain.errors import UserError, warning
from dinotrain.interop.export.check import check_features, check_teacher_tensors
from dinotrain.interop.export.model_card import model_card
from dinotrain.interop.export.run_facts import read_run_facts
from dinotrain.interop.model_folder import CARD_FILE
from dinotrain.interop.official.teacher_export import write_teacher
from dinotrain.interop.trainer_folder import SETTINGS_FILE, TEACHER_FILE
from dinotrain.runs.remote import located
from dinotrain.utils.files import STAGING, fresh_staging_folder, publish_folder, staging_path, write_text
from dinotrain.weights.backbone import open_as_asked
from dinotrain.weights.folder import LAYOUTS, MANIFEST, TRAINING_FILE, write_folder
from dinotrain.weights.stored_backbone import StoredBackbone

_TEACHER_FORMAT = "official_teacher"
_MAX_PATCHES = 128  # along a side, because the check runs the model at the stated size on a CPU


def export(settings: ExportSettings) -> list[str]:
    """Returns the lines to show the user."""
    out = Path(settings.out).expanduser().absolute()
    if not _is_free(out):
        raise UserError(f"out={settings.out} is not an empty folder; choose another")
    is_teacher = settings.format == _TEACHER_FORMAT
    dtype = torch.bfloat16 if settings.dtype == "bf16" else torch.float32

    with ExitStack() as cleanup:
        stored, lines = open_as_asked(settings.model, settings.network, settings.heads, with_heads=is_teacher)
        if stored.checkpoint:
            pinned = cleanup.enter_context(stored.checkpoint.pinned())  # a running job may delete it meanwhile
            pinned.verify()
            stored = StoredBackbone.in_checkpoint(pinned, stored.network)
        stored = replace(stored, image_size=_choose_image_size(stored, settings.image_size))
        # Building the layout refuses an architecture that the library lacks, before any folder is made.
        LAYOUTS["official" if is_teacher else settings.format](stored.spec)

        fresh_staging_folder(out)
        staging = staging_path(out)
        cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        if is_teacher:
            lines += _export_teacher(staging, stored, settings, dtype)
            lines.append(f"wrote {out / TEACHER_FILE} and its {SETTINGS_FILE}")
        else:
            lines += _export_backbone(staging, stored, settings.format, dtype)
            facts = read_run_facts(located(settings.model), stored, settings.network)
            write_text(staging / CARD_FILE, model_card(stored, settings.format, settings.dtype, facts, lines))
            lines += facts.sizes
            lines.append(f"wrote {out}; its {MANIFEST} also lets dinotrain open it exactly as the source")
        publish_folder(out)
    return lines


def _is_free(out: Path) -> bool:
    if not out.exists():
        return True
    return not out.is_file() and all(entry.name in (STAGING, "lost+found") for entry in out.iterdir())


def _choose_image_size(stored: StoredBackbone, given: int | None) -> int:
    """A size that the user gave is obeyed or refused. The stored size is rounded to one that the model can take."""
    spec = stored.spec
    nearest_valid = stored.valid_size(given or stored.image_size)
    if not given:
        return nearest_valid
    if given != nearest_valid:
        if spec.embeds_patches:
            requirement = f"a multiple of this model's {spec.patch_size} px patch"
        else:
            requirement = "at least this model's stride"
        raise UserError(f"image_size={given} must be {requirement}, such as {nearest_valid}")
    largest = _MAX_PATCHES * spec.stride
    if given > largest:
        raise UserError(f"image_size={given} must be at most {largest}, which is {_MAX_PATCHES} patches a side")
    return given


def _export_backbone(folder: Path, stored: StoredBackbone, layout_name: str, dtype: torch.dtype) -> list[str]:
    lines = []
    if reason := stored.why_no_standard_processor():
        lines.append(f"only dinotrain.preprocessing gives this model its pixels, since {reason}")
    layout = write_folder(folder, stored, layout_name, dtype)
    lines += check_features(stored, folder, layout_name, dtype)
    if left_out := layout.left_out():
        lines.append(f"{', '.join(left_out)}: only training needs them, so they are set apart in {TRAINING_FILE}")
    return lines


@torch.no_grad()
def _export_teacher(folder: Path, stored: StoredBackbone, settings: ExportSettings, dtype: torch.dtype) -> list[str]:
    if settings.image_size and stored.spec.has_table:
        raise UserError(f"format={_TEACHER_FORMAT} keeps the position table as it was trained; leave out image_size=")
    caveats = write_teacher(folder, stored, settings.model, dtype)
    tensor_count = check_teacher_tensors(stored, folder / TEACHER_FILE, dtype)
    lines = [warning(caveat) for caveat in caveats]
    return [*lines, f"read back, all {tensor_count} tensors are the source's"]
