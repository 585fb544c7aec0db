"""Writes an evaluation's head and predictions into `out`, and refuses a folder where that would overwrite a file."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.errors import UserError
from dinotrain.eval.keeping.dense import describe_dense
from dinotrain.eval.keeping.image_level import describe_image_level
from dinotrain.eval.probes.finetune import FINETUNED
from dinotrain.eval.probes.result import DensePredictions, TaskResult
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.backbone_reference import BackboneReference
from dinotrain.inference.heads.dense import DenseHead
from dinotrain.inference.heads.folder import MANIFEST, TENSORS, StoredHead, has_head, write_head
from dinotrain.inference.heads.image_level import ImageHead
from dinotrain.inference.predictions.manifest import PREDICTIONS_FORMAT, PREDICTIONS_MANIFEST
from dinotrain.inference.predictions.table import TABLE
from dinotrain.report.evaluation import PREDICTIONS
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path, write_manifest
from dinotrain.utils.spreadsheets import write_csv
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.folder import write_folder
from dinotrain.weights.loaded import is_loaded
from dinotrain.weights.stored_backbone import StoredBackbone

_BACKBONE_COPY = "head_backbone"  # of a module that was passed in Python, and so has no files
_KEPT_NAMES = (MANIFEST, TENSORS, TABLE, PREDICTIONS, _BACKBONE_COPY)
_PICTURE_SUFFIXES = (".png", ".tif")


def keeps_head(settings: EvalSettings) -> bool:
    return settings.keep_head and settings.task != "retrieval"


def check_names_are_free(out: Path) -> None:
    """`head.json` is written first, so the other files are ours if that one is."""
    if has_head(out):
        return
    for name in _KEPT_NAMES:
        if os.path.lexists(out / name):
            raise UserError(f"out={out} holds a {name} that `dinotrain eval` did not write; choose another folder")


def refer_to_backbone(run: Inference, settings: EvalSettings, out: Path) -> BackboneReference:
    """Call this before the task, because a running job may delete its checkpoint meanwhile."""
    model = str(out / _BACKBONE_COPY) if is_loaded(settings.model) else settings.model
    return BackboneReference.of(run.stored, model, settings.network, out)


def keep_result(
    run: Inference, settings: EvalSettings, result: TaskResult, backbone: BackboneReference | None, out: Path
) -> dict[str, Any]:
    """Writes the files, and returns the head's scores. A fine-tuned model needs no `backbone`, since it has its own."""
    head = result.head
    predictions = result.predictions
    assert head is not None and predictions is not None
    needs_copy = backbone is not None and is_loaded(settings.model)
    if backbone is None:
        backbone = BackboneReference.of(open_backbone(out / FINETUNED), str(out / FINETUNED), "teacher", out)
    reading = run.reading().or_else(run.stored.reading) if settings.as_trained else run.reading()
    plane = run.settings.data.scans.plane
    write_head(out, StoredHead(settings.task, head, backbone, run.viewing, reading, plane, settings.pool))
    if needs_copy:
        _copy_backbone(run.stored, out / _BACKBONE_COPY)

    if isinstance(predictions, DensePredictions):
        assert isinstance(head, DenseHead)
        description = describe_dense(run, settings, head, predictions, result.scores)
    else:
        assert isinstance(head, ImageHead)
        description = describe_image_level(run, head, predictions)
    write_csv(out / TABLE, description.header, description.rows)

    folder = out / PREDICTIONS
    _remove_pictures(folder)
    folder.mkdir(exist_ok=True)
    summary = description.summary(folder)
    write_manifest(folder / PREDICTIONS_MANIFEST, PREDICTIONS_FORMAT, {"task": settings.task, **summary}, indent=None)
    if isinstance(predictions, DensePredictions) and predictions.files:
        predictions.files.move_to(folder)
    return description.scores


def _copy_backbone(stored: StoredBackbone, folder: Path) -> None:
    fresh_staging_folder(folder)
    write_folder(staging_path(folder), stored, "own")
    publish_folder(folder)


def _remove_pictures(folder: Path) -> None:
    """Removes the masks, depths and examples of an earlier evaluation."""
    for subfolder in ("masks", "depths", "examples"):
        for parent, _, names in os.walk(folder / subfolder, topdown=False):
            for name in names:
                if name.endswith(_PICTURE_SUFFIXES):
                    Path(parent, name).unlink()
            with suppress(OSError):  # It holds other files.
                Path(parent).rmdir()
