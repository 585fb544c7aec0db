"""`dinotrain eval`: finds the two sets of images, runs a task, and writes `results.json`."""

import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import FROZEN_TASKS, EvalSettings
from dinotrain.distributed.collectives import is_main, on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval.comparison import compare
from dinotrain.eval.probes.classifiers import finetune, linear
from dinotrain.eval.probes.dense import depth, segmentation
from dinotrain.eval.probes.frozen import frozen_probe
from dinotrain.eval.probes.neighbours import knn, retrieval
from dinotrain.eval.results import FORMAT, RESULTS, check_comparison, check_inputs, check_settings, headlines, is_done
from dinotrain.eval.set_identity import identify_set
from dinotrain.eval.sets import is_one_set_of_images, labelled_sets, paired_sets
from dinotrain.eval.unreadable import TooManyUnreadable
from dinotrain.inference.features import inference, joined_for_inference, say
from dinotrain.inference.interim import FOLDER, Interim
from dinotrain.runs.lock import claim
from dinotrain.utils.files import read_manifest, refuse_dangling_link, write_manifest
from dinotrain.weights.stored import StoredBackbone

_BY_CLASS = {"knn": knn, "linear": linear, "finetune": finetune, "retrieval": retrieval}
_BY_CLASS |= dict.fromkeys(FROZEN_TASKS, frozen_probe)
_BY_TARGETS = ("multilabel", "regression")
_DENSE = {"segmentation": (segmentation, 512), "depth": (depth, 480)}  # with the protocol's size
_DENSE_STRIDE = 16


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Returns what it has written."""
    if not (settings.compare or settings.history):
        return _evaluate(settings, reuses=False)
    check_comparison(settings)
    with joined_for_inference(settings):
        protocol_size = _DENSE[settings.task][1] if settings.task in _DENSE else None
        return compare(settings, partial(_evaluate, reuses=settings.task != "finetune"), protocol_size)


def _evaluate(settings: EvalSettings, reuses: bool) -> dict[str, Any]:
    if settings.train and settings.data.path not in (None, settings.train):
        raise UserError("train= and data.path= both name the images to learn from; give one of them")
    settings, out = replace(settings, train=settings.train or settings.data.path), Path(settings.out).expanduser()
    _check(settings, out)

    def usual_size(stored: StoredBackbone) -> int:
        patch = stored.spec.least_side
        return -(-_DENSE[settings.task][1] // patch) * patch if settings.task in _DENSE else stored.image_size

    with inference(settings, usual_size, trains=settings.task == "finetune") as run, ExitStack() as held:
        sets: tuple[Any, Any]
        data: dict[str, Any] = {"train": settings.train, "val": settings.val}
        if settings.task in _DENSE:
            if not run.backbone.spec.embeds_patches:
                run.backbone.spec = replace(run.backbone.spec, patch_size=min(_DENSE_STRIDE, run.backbone.spec.stride))
            sets = on_main_rank_patiently(lambda: paired_sets(settings))
        else:
            sets = labelled_sets(run, settings)
        data |= {"train_images": len(sets[0]), "val_images": len(sets[1])}
        about = {"task": settings.task, **run.describe(), "weights": run.identity(), "data": data}
        identities = on_main_rank_patiently(lambda: [identify_set(one, settings).as_json() for one in sets])
        about["identity"] = {"train": identities[0], "val": identities[1]}

        def begin() -> bool:
            held.enter_context(claim(out, key="out"))
            check_settings(settings, out)  # again, since another job may have ended meanwhile
            check_inputs(about, sets, out)
            return reuses and is_done(out)

        if on_main_rank_patiently(begin):
            return on_main_rank(lambda: read_manifest(out / RESULTS, FORMAT))
        run.interim = Interim(out / FOLDER, _interim_name(about, settings))
        task: Any = _DENSE[settings.task][0] if settings.task in _DENSE else _BY_CLASS[settings.task]
        try:
            scores = task(run, settings, *sets)
        except TooManyUnreadable as error:
            if not run.problems:  # other ranks met them
                raise
            raise TooManyUnreadable(f"{error}. The fault of one: {min(run.problems)}") from error
        problems = sorted({problem for part in on_all_ranks(lambda: run.problems) for problem in part})
        if is_main():
            about["data"] = data | {"unreadable": problems}
            write_manifest(out / RESULTS, FORMAT, about | scores | {"settings": asdict(settings)})
            shutil.rmtree(out / FOLDER, ignore_errors=True)
        say(
            *[
                f"warning: {len(problems)} unreadable images were left out, such as {problem}"
                for problem in problems[:1]
            ]
        )
        say(*(f"{name}: {score}" for name, score in headlines(about | scores).items()), f"wrote {out / RESULTS}")
        return on_main_rank(lambda: read_manifest(out / RESULTS, FORMAT))


def _check(settings: EvalSettings, out: Path) -> None:
    if settings.k == []:
        raise UserError("k=[] names no number of neighbours; leave it out for the usual ones")
    if settings.task in _BY_TARGETS and not settings.targets:
        raise UserError(f"task={settings.task} needs targets=[COLUMN,...]")
    if not settings.shots:
        raise UserError("shots=[] names no number of cases; leave it out for the usual ones")
    if settings.val and settings.holdout:
        raise UserError("give val= or holdout=, not both")
    if settings.task == "retrieval":
        if not (settings.train or settings.val):
            raise UserError("give val=PATH: labelled images that are each searched for among the others, or in train=")
        is_one_set = not settings.holdout and (not (settings.train and settings.val) or is_one_set_of_images(settings))
        if is_one_set and settings.max_train and settings.max_val:
            raise UserError("these images are searched among themselves, so give max_train or max_val, not both")
    elif not settings.train or not (settings.val or settings.holdout):
        raise UserError(f"task={settings.task} needs train=PATH, and val=PATH or holdout=0.1")
    if settings.task in _BY_CLASS and settings.task != "retrieval" and is_one_set_of_images(settings):
        raise UserError("train and val are the same images; leave val out, and give holdout=0.1")
    if settings.task == "finetune" and (out / "finetuned").exists():
        raise UserError(f"out={out} holds a fine-tuned model; choose another folder")
    refuse_dangling_link(out)
    check_settings(settings, out)


def _interim_name(about: dict[str, Any], settings: EvalSettings) -> str:
    """The identity stands for the data's paths, so that an evaluation goes on with a copy."""
    placeless = replace(settings, train=None, val=None, data=SourceConfig(), ext={}, out="", workers=None)
    return ascii((about | {"data": None}, placeless))
