"""Writes an evaluation's head and predictions into `out`, and refuses a folder where that would overwrite a file."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.errors import UserError
from dinotrain.eval.keeping.dense import describe_dense
from dinotrain.eval.keeping.description import Description
from dinotrain.eval.keeping.image_level import describe_image_level
from dinotrain.eval.probes.finetune import FINETUNED
from dinotrain.eval.probes.result import DensePredictions, TaskResult
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.backbone_reference import BackboneReference
from dinotrain.inference.heads.dense import DenseHead, DepthHead
from dinotrain.inference.heads.folder import MANIFEST, TENSORS, StoredHead, has_head, write_head
from dinotrain.inference.heads.image_level import ImageHead
from dinotrain.inference.predictions.manifest import PREDICTIONS_FORMAT, PREDICTIONS_MANIFEST
from dinotrain.inference.predictions.table import TABLE
from dinotrain.report.evaluation import PREDICTIONS
from dinotrain.utils.files import fresh_staging_folder, publish_folder, read_manifest, staging_path, write_manifest
from dinotrain.utils.spreadsheets import write_csv
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.folder import write_folder
from dinotrain.weights.loaded import is_loaded
from dinotrain.weights.stored_backbone import StoredBackbone

_BACKBONE_COPY = "head_backbone"  # of a module that was passed in Python, and so has no files
_KEPT_NAMES = (MANIFEST, TENSORS, TABLE, PREDICTIONS, _BACKBONE_COPY)


def keeps_head(settings: EvalSettings) -> bool:
    return settings.keep_head and settings.task != "retrieval"


def check_names_are_free(out: Path) -> None:
    """`head.json` is written first, so the other files are ours if that one is."""
    if has_head(out):
        _listed_pictures(out / PREDICTIONS)  # A damaged list is refused before the task, and not after it.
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
    image_side = predictions.image_side if isinstance(predictions, DensePredictions) else None
    write_head(out, StoredHead(settings.task, head, backbone, run.viewing, reading, plane, settings.pool, image_side))
    if needs_copy:
        _copy_backbone(run.stored, out / _BACKBONE_COPY)

    if isinstance(predictions, DensePredictions):
        assert isinstance(head, DenseHead)
        description = describe_dense(run, settings, head, predictions, result.scores)
    else:
        assert isinstance(head, ImageHead)
        description = describe_image_level(run, head, predictions)
    write_csv(out / TABLE, description.header, description.rows)
    _replace_pictures(out / PREDICTIONS, settings.task, result, description)
    return description.scores


def _replace_pictures(folder: Path, task: str, result: TaskResult, description: Description) -> None:
    _remove_pictures(folder)
    folder.mkdir(exist_ok=True)
    manifest = {"task": task, **description.summary(folder)}
    if isinstance(result.head, DepthHead):
        manifest["depth_unit"] = result.head.unit
    write_manifest(folder / PREDICTIONS_MANIFEST, PREDICTIONS_FORMAT, manifest, indent=None)
    if isinstance(result.predictions, DensePredictions) and result.predictions.files:
        result.predictions.files.move_to(folder)


def _copy_backbone(stored: StoredBackbone, folder: Path) -> None:
    fresh_staging_folder(folder)
    write_folder(staging_path(folder), stored, "own")
    publish_folder(folder)


def _listed_pictures(folder: Path) -> list[Path]:
    """The masks, depths and examples that an earlier evaluation wrote, relative to `folder`."""
    if not (folder / PREDICTIONS_MANIFEST).exists():
        return []
    manifest = read_manifest(folder / PREDICTIONS_MANIFEST, PREDICTIONS_FORMAT)
    if "files" not in manifest:
        raise UserError(f"{folder} was not written by `dinotrain eval`; move it away, or choose another `out`")
    names = map(Path, manifest["files"])
    return [name for name in names if not name.is_absolute() and ".." not in name.parts]


def _remove_pictures(folder: Path) -> None:
    """Users' own files stay."""
    for name in _listed_pictures(folder):
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # A folder holds other files.
            for parent in name.parents[:-1]:
                (folder / parent).rmdir()
