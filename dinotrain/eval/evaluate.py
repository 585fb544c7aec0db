"""`dinotrain eval`: finds the training and validation images, runs a task, and writes `results.json`."""

import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import FROZEN_TASKS, EvalSettings
from dinotrain.data.folders.dinotrain_outputs import RESULTS
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError
from dinotrain.eval.comparison import check_comparison, compare
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.splits import is_one_set_of_images, labelled_sets, paired_sets
from dinotrain.eval.datasets.unreadable import TooManyUnreadable
from dinotrain.eval.keeping.folder import check_names_are_free, keep_result, keeps_head, refer_to_backbone
from dinotrain.eval.probes.depth import depth
from dinotrain.eval.probes.finetune import FINETUNED, finetune
from dinotrain.eval.probes.frozen import frozen_probe
from dinotrain.eval.probes.linear import linear
from dinotrain.eval.probes.neighbours import knn, retrieval
from dinotrain.eval.probes.result import TaskResult
from dinotrain.eval.probes.segmentation import segmentation
from dinotrain.eval.results import (
    ImageSet,
    check_same_inputs,
    check_settings,
    has_reusable_results,
    identify_set,
)
from dinotrain.eval.verdict.models import (
    IMAGE_SCORES,
    compare_with_start,
    gives_verdict,
    save_image_scores,
    warn_of_choosing_images,
)
from dinotrain.inference.features import Inference, inference, say, shared_process_group
from dinotrain.inference.heads.dense import dense_spec
from dinotrain.inference.heads.folder import has_head
from dinotrain.inference.saved_progress import PROGRESS_FOLDER, SavedProgress
from dinotrain.report.evaluation import FORMAT, describe_head, format_main_scores, write_evaluation_page
from dinotrain.report.verdict import Verdict
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.files import read_manifest, refuse_dangling_link, write_manifest
from dinotrain.weights.stored_backbone import StoredBackbone

# A task takes the loaded model, the settings, and the training and validation sets.
Task = Callable[[Inference, EvalSettings, Any, Any], TaskResult]

_BY_CLASS: dict[str, Task] = {"knn": knn, "linear": linear, "finetune": finetune, "retrieval": retrieval}
_BY_CLASS |= dict.fromkeys(FROZEN_TASKS, frozen_probe)
_BY_TARGETS = ("multilabel", "regression")
_DENSE: dict[str, Task] = {"segmentation": segmentation, "depth": depth}
_PROTOCOL_IMAGE_SIZES = {"segmentation": 512, "depth": 480}


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Evaluates one model or compares several, and returns the contents of the file that it has written."""
    if not (settings.compare or settings.history):
        return _evaluate_model(settings, is_compared=False)
    check_comparison(settings)
    with shared_process_group(settings):
        evaluate_model = partial(_evaluate_model, is_compared=True)
        return compare(settings, evaluate_model, _PROTOCOL_IMAGE_SIZES.get(settings.task))


def _evaluate_model(settings: EvalSettings, is_compared: bool) -> dict[str, Any]:
    """A model that `is_compared` with others reuses earlier results, and leaves its verdict to the comparison."""
    if settings.train and settings.data.path not in (None, settings.train):
        raise UserError("train= and data.path= both name the images to learn from; give one of them")
    settings = replace(settings, train=settings.train or settings.data.path)
    out = Path(settings.out).expanduser()
    _check(settings, out)

    default_size = partial(_default_image_size, settings.task)
    with inference(settings, default_size, trains=settings.task == "finetune") as run, ExitStack() as locks:
        if settings.task in _DENSE:
            run.backbone.spec = dense_spec(run.backbone.spec)
        train, val = _open_sets(run, settings)
        header = _describe_inputs(run, settings, train, val)

        def lock_and_check_folder() -> bool:
            locks.enter_context(lock_folder(out, key="out"))
            check_settings(settings, out)  # Another job may have written its results since the first check.
            check_same_inputs(header, (train, val), out)
            if not is_compared or settings.task == "finetune":
                return False
            lacks_image_scores = gives_verdict(settings) and not (out / IMAGE_SCORES).exists()
            lacks_head = keeps_head(settings) and not has_head(out)
            return has_reusable_results(out) and not lacks_image_scores and not lacks_head

        is_done = on_main_rank_patiently(lock_and_check_folder)
        if not is_done:
            run.saved_progress = SavedProgress(out / PROGRESS_FOLDER, _progress_identity(header, settings))
            scores = _run_task_and_keep_head(run, settings, train, val, out)
            if gives_verdict(settings):
                scores |= _judge(run, settings, train, val, out, is_compared)
            _write_results(run, settings, header | scores, out)
        return on_main_rank(lambda: read_manifest(out / RESULTS, FORMAT))


def _check(settings: EvalSettings, out: Path) -> None:
    if settings.k == []:
        raise UserError("k=[] names no number of neighbours; leave it out for the usual ones")
    if settings.task in _BY_TARGETS and not settings.targets:
        raise UserError(f"task={settings.task} needs targets=[COLUMN,...]")
    if not settings.shots:
        raise UserError("shots=[] names no number of cases; leave it out for the usual ones")
    _check_image_sets(settings)
    if settings.task == "finetune" and (out / FINETUNED).exists():
        raise UserError(f"out={out} holds a fine-tuned model; choose another folder")
    refuse_dangling_link(out)
    check_settings(settings, out)
    if keeps_head(settings):
        check_names_are_free(out)
    elif has_head(out):
        raise UserError(f"out={out} holds a head, and this evaluation keeps none to replace it; choose another folder")


def _check_image_sets(settings: EvalSettings) -> None:
    """Checks that `train`, `val` and `holdout` name the images that the task needs."""
    if settings.val and settings.holdout:
        raise UserError("give val= or holdout=, not both")
    if settings.task == "retrieval":
        _check_retrieval_sets(settings)
        return
    if not settings.train or not (settings.val or settings.holdout):
        raise UserError(f"task={settings.task} needs train=PATH, and val=PATH or holdout=0.1")
    if settings.task in _BY_CLASS and is_one_set_of_images(settings):
        raise UserError("train and val are the same images; leave val out, and give holdout=0.1")


def _check_retrieval_sets(settings: EvalSettings) -> None:
    if not (settings.train or settings.val):
        raise UserError("give val=PATH: labelled images that are each searched for among the others, or in train=")
    is_one_set = not settings.holdout and (not (settings.train and settings.val) or is_one_set_of_images(settings))
    if is_one_set and settings.max_train and settings.max_val:
        raise UserError("these images are searched among themselves, so give max_train or max_val, not both")


def _default_image_size(task: str, stored: StoredBackbone) -> int:
    if task not in _PROTOCOL_IMAGE_SIZES:
        return stored.image_size
    patch = stored.spec.least_side
    return math.ceil(_PROTOCOL_IMAGE_SIZES[task] / patch) * patch


def _open_sets(run: Inference, settings: EvalSettings) -> tuple[ImageSet, ImageSet]:
    if settings.task in _DENSE:
        return on_main_rank_patiently(lambda: paired_sets(settings))
    return labelled_sets(run, settings)


def _describe_inputs(run: Inference, settings: EvalSettings, train: ImageSet, val: ImageSet) -> dict[str, Any]:
    """Returns the entries of `results.json` that identify the model and the images."""

    def identify_sets() -> dict[str, Any]:
        return {"train": identify_set(train, settings).as_json(), "val": identify_set(val, settings).as_json()}

    return {
        "task": settings.task,
        **run.describe(),
        "weights": run.identity(),
        "checksum": on_main_rank_patiently(lambda: run.stored.checksum),
        "data": {"train": settings.train, "val": settings.val, "train_images": len(train), "val_images": len(val)},
        "identity": on_main_rank_patiently(identify_sets),
    }


def _progress_identity(header: dict[str, Any], settings: EvalSettings) -> str:
    """Leaves out the data's paths, so that an interrupted evaluation can resume on a copy of the data."""
    without_paths = replace(settings, train=None, val=None, data=SourceConfig(), ext={}, out="", workers=None)
    return ascii((header | {"data": None}, without_paths))


def _run_task_and_keep_head(
    run: Inference, settings: EvalSettings, train: ImageSet, val: ImageSet, out: Path
) -> dict[str, Any]:
    """Returns the scores."""
    if not keeps_head(settings):
        return _run_task(run, settings, train, val).scores
    backbone = None
    if settings.task != "finetune":
        backbone = on_main_rank_patiently(lambda: refer_to_backbone(run, settings, out))
    result = _run_task(run, settings, train, val)
    head_scores = on_main_rank_patiently(lambda: keep_result(run, settings, result, backbone, out))
    return result.scores | {"head": head_scores}


def _run_task(run: Inference, settings: EvalSettings, train: ImageSet, val: ImageSet) -> TaskResult:
    task = (_BY_CLASS | _DENSE)[settings.task]
    try:
        return task(run, settings, train, val)
    except TooManyUnreadable as error:
        if not run.read_errors:  # Only other ranks met the unreadable images.
            raise
        raise TooManyUnreadable(f"{error}. One of the errors: {min(run.read_errors)}") from error


def _judge(
    run: Inference, settings: EvalSettings, train: ImageSet, val: ImageSet, out: Path, is_compared: bool
) -> dict[str, Any]:
    """Returns the entries that the verdict adds to the results."""
    assert isinstance(train, LabelledImages) and isinstance(val, LabelledImages)
    on_main_rank_patiently(lambda: warn_of_choosing_images(run, settings))
    if is_compared:
        save_image_scores(run, settings, train, val, out)
        return {}
    verdict = compare_with_start(run, settings, train, val)
    return {"verdict": verdict} if verdict else {}


def _write_results(run: Inference, settings: EvalSettings, results: dict[str, Any], out: Path) -> None:
    """Every rank must call this, because the file lists the unreadable images of all ranks."""
    errors_by_rank = on_all_ranks(lambda: run.read_errors)
    if not is_main():
        return
    read_errors = sorted(set().union(*errors_by_rank))
    data = results["data"] | {"unreadable": read_errors}
    write_manifest(out / RESULTS, FORMAT, results | {"data": data, "settings": asdict(settings)})
    shutil.rmtree(out / PROGRESS_FOLDER, ignore_errors=True)

    if read_errors:
        say(f"warning: {len(read_errors)} unreadable images were left out, such as {read_errors[0]}")
    for name, score in format_main_scores(results).items():
        say(f"{name}: {score}")
    if "verdict" in results:
        say(f"verdict {Verdict.from_json(results['verdict']).describe()}")
    if "head" in results:
        say(f"kept {describe_head(results)} in {out}, for `dinotrain predict`")
    page = write_evaluation_page(out)
    say(f"wrote {out / RESULTS}" + (f" and {page.name}" if page else ""))
