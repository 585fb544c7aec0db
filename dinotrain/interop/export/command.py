"""`dinotrain export`: writes a model for another library. The folder gets its name only after it is checked."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from dinotrain.config.schema.tools import ExportSettings
from dinotrain.errors import UserError, warning
from dinotrain.interop.export.check import check_features, check_logits, check_teacher_tensors
from dinotrain.interop.export.classifier import library_classifier
from dinotrain.interop.export.model_card import ExportedModel, model_card
from dinotrain.interop.export.onnx_file import ONNX_FILE, require_onnx, write_onnx
from dinotrain.interop.export.run_facts import read_head_scores, read_run_facts
from dinotrain.interop.export.source import ExportSource, choose_image_size, head_warnings, open_source
from dinotrain.interop.layouts.classifiers import Classifier
from dinotrain.interop.model_folder import CARD_FILE
from dinotrain.interop.official.teacher_export import write_teacher
from dinotrain.interop.trainer_folder import SETTINGS_FILE, TEACHER_FILE
from dinotrain.runs.remote import located
from dinotrain.utils.files import STAGING, fresh_staging_folder, publish_folder, staging_path, write_text
from dinotrain.weights.folder import LAYOUTS, MANIFEST, TRAINING_FILE, write_folder
from dinotrain.weights.stored_backbone import StoredBackbone

_TEACHER_FORMAT = "official_teacher"
_ONNX_FORMAT = "onnx"


def export(settings: ExportSettings) -> list[str]:
    """Returns the lines to show the user."""
    out = Path(settings.out).expanduser().absolute()
    if not _is_free(out):
        raise UserError(f"out={settings.out} is not an empty folder; choose another")
    if settings.format == _ONNX_FORMAT:
        if settings.dtype != "float32":
            raise UserError("format=onnx writes float32, which every runtime computes in; leave out dtype=bf16")
        require_onnx()

    with ExitStack() as cleanup:
        source = _open_pinned(settings, cleanup)
        classifier = _fit_to_format(source, settings.format)
        fresh_staging_folder(out)
        staging = staging_path(out)
        cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        if settings.format == _TEACHER_FORMAT:
            lines = _export_teacher(staging, source.backbone, settings)
            lines.append(f"wrote {out / TEACHER_FILE} and its {SETTINGS_FILE}")
        elif settings.format == _ONNX_FORMAT:
            lines = _export_onnx(staging, source, settings)
            lines.append(f"wrote {out / ONNX_FILE}; the {CARD_FILE} beside it describes its input and its outputs")
        else:
            lines = _export_for_library(staging, source, classifier, settings)
            what = "its backbone" if classifier else "it"
            lines.append(f"wrote {out}; its {MANIFEST} also lets dinotrain open {what} exactly as the source")
        publish_folder(out)
    return [*source.remarks, *lines]


def _is_free(out: Path) -> bool:
    if not out.exists():
        return True
    return not out.is_file() and all(entry.name in (STAGING, "lost+found") for entry in out.iterdir())


def _open_pinned(settings: ExportSettings, cleanup: ExitStack) -> ExportSource:
    """Opens the source at the export's image size. A running job cannot delete its checkpoint until `cleanup` ends."""
    source = open_source(settings, with_projection_heads=settings.format == _TEACHER_FORMAT)
    stored = source.backbone
    if stored.checkpoint:
        pinned = cleanup.enter_context(stored.checkpoint.pinned())
        pinned.verify()
        reopened = StoredBackbone.in_checkpoint(pinned, stored.network)
        stored = replace(stored, get=reopened.get, heads=reopened.heads, checkpoint=pinned)
    return source._replace(backbone=replace(stored, image_size=choose_image_size(source, settings.image_size)))


def _fit_to_format(source: ExportSource, format_name: str) -> Classifier | None:
    """Refuses an architecture or a head that the library lacks, before any folder is made."""
    if format_name == _ONNX_FORMAT:
        return None
    if source.head:
        return library_classifier(source.head, source.backbone.spec, format_name)
    LAYOUTS["official" if format_name == _TEACHER_FORMAT else format_name](source.backbone.spec)
    return None


def _export_for_library(
    folder: Path, source: ExportSource, classifier: Classifier | None, settings: ExportSettings
) -> list[str]:
    stored = source.backbone
    dtype = _dtype(settings)
    lines = []
    if reason := stored.why_no_standard_processor():
        lines.append(f"only dinotrain.preprocessing gives this model its pixels, since {reason}")
    layout = write_folder(folder, stored, settings.format, dtype, classifier)
    lines += check_features(stored, folder, settings.format, dtype)
    if source.head and classifier:
        lines.append(check_logits(stored, source.head, classifier, folder, settings.format))
    if left_out := layout.left_out():
        lines.append(f"{', '.join(left_out)}: only training needs them, so they are set apart in {TRAINING_FILE}")
    return _write_card(folder, source, settings, lines, onnx_outputs={})


def _export_onnx(folder: Path, source: ExportSource, settings: ExportSettings) -> list[str]:
    written = write_onnx(folder, source.backbone, source.head)
    return _write_card(folder, source, settings, written.lines, written.outputs)


def _write_card(
    folder: Path, source: ExportSource, settings: ExportSettings, checks: list[str], onnx_outputs: dict[str, str]
) -> list[str]:
    """Returns `checks`, with the other lines of the card that the user should see at once."""
    stored = source.backbone
    facts = read_run_facts(located(source.model), stored, source.network)
    if source.head:
        checks = [*checks, *head_warnings(source.head, stored.image_size)]
        backbone_scores = [f"Its backbone: {line}" for line in facts.scores]
        facts = facts._replace(scores=read_head_scores(Path(settings.model).expanduser()) + backbone_scores, sizes=[])
    model = ExportedModel(stored, source.head, settings.format, settings.dtype, onnx_outputs)
    assumptions = replace(stored, notes=()).remarks("the source", *(["heads"] if settings.heads else []))
    write_text(folder / CARD_FILE, model_card(model, facts, [*assumptions, *checks]))
    return [*checks, *facts.sizes]


@torch.no_grad()
def _export_teacher(folder: Path, stored: StoredBackbone, settings: ExportSettings) -> list[str]:
    if settings.image_size and stored.spec.has_table:
        raise UserError(f"format={_TEACHER_FORMAT} keeps the position table as it was trained; leave out image_size=")
    dtype = _dtype(settings)
    caveats = write_teacher(folder, stored, settings.model, dtype)
    tensor_count = check_teacher_tensors(stored, folder / TEACHER_FILE, dtype)
    lines = [warning(caveat) for caveat in caveats]
    return [*lines, f"read back, all {tensor_count} tensors are the source's"]


def _dtype(settings: ExportSettings) -> torch.dtype:
    return torch.bfloat16 if settings.dtype == "bf16" else torch.float32
