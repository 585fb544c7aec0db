"""`dinotrain eval`: finds the two sets of images, runs a task, and writes `results.json`."""

import hashlib
import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.config.fields import leaves
from dinotrain.config.inference import FROZEN_TASKS, EvalSettings, refuse_unused
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.contents import sampled_contents
from dinotrain.data.sources.described import refuse_shared_rows
from dinotrain.distributed import is_main, on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval.cases import targets_of
from dinotrain.eval.comparison import compare
from dinotrain.eval.inference import Inference, inference, joined_for_inference, say
from dinotrain.eval.interim import FOLDER, Interim
from dinotrain.eval.labelled import LabelledImages, held_out_count
from dinotrain.eval.probes.classifiers import finetune, linear
from dinotrain.eval.probes.dense import depth, segmentation
from dinotrain.eval.probes.frozen import frozen_probe
from dinotrain.eval.probes.neighbours import knn, retrieval
from dinotrain.eval.probes.pairs import Pair, find_pairs
from dinotrain.eval.results import FORMAT, RESULTS, check_inputs, check_settings, headlines, is_done
from dinotrain.runs.claim import claim
from dinotrain.utils.files import read_manifest, refuse_dangling_link, write_manifest
from dinotrain.weights.stored import StoredBackbone

_BY_CLASS = {"knn": knn, "linear": linear, "finetune": finetune, "retrieval": retrieval}
_BY_CLASS |= dict.fromkeys(FROZEN_TASKS, frozen_probe)
_BY_TARGETS = ("multilabel", "regression")
_DENSE = {"segmentation": (segmentation, 512), "depth": (depth, 480)}  # with the protocol's size
_ONLY_FOR = {
    "k": ("knn", "retrieval"),
    **dict.fromkeys(("steps", "step_batch", "augment"), ("linear", "finetune", *_DENSE)),
    "seed": ("linear", "finetune", *_DENSE, *FROZEN_TASKS),
    "targets": _BY_TARGETS,
    "l2": ("logistic", *_BY_TARGETS),
    "shots": ("fewshot",),
    "pool": FROZEN_TASKS,
    "bootstrap": ("knn", "logistic", *_BY_TARGETS),
    **{f"data.{key}": tuple(_BY_CLASS) for key, _, _ in leaves(SourceConfig()) if key not in ("path", "max_pixels")},
    "crop_share": tuple(_BY_CLASS),
    "compile": tuple(task for task in _BY_CLASS if task != "finetune"),
    "lr": ("finetune", *_DENSE),
    "layer_decay": ("finetune",),
    "ignore": ("segmentation",),
    **dict.fromkeys(("depth_unit", "max_depth"), ("depth",)),
}
_DENSE_STRIDE = 16


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Returns what it has written."""
    if not (settings.compare or settings.history):
        return _evaluate(settings, reuses=False)
    with joined_for_inference(settings):
        return compare(settings, partial(_evaluate, reuses=settings.task != "finetune"))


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
            sets = on_main_rank_patiently(lambda: _pairs(settings))
        else:
            sets = _labelled(run, settings)
            data["fingerprints"] = [one.source.fingerprint for one in sets]
        data |= {"train_images": len(sets[0]), "val_images": len(sets[1])}
        about = {"task": settings.task, **run.describe(), "weights": run.identity(), "data": data}
        about["contents"] = on_main_rank_patiently(lambda: _contents(sets))

        def begin() -> bool:
            held.enter_context(claim(out, key="out"))
            check_settings(settings, out)  # again, since another job may have ended meanwhile
            check_inputs(about, out)
            return reuses and is_done(about, out)

        if on_main_rank(begin):
            return on_main_rank(lambda: read_manifest(out / RESULTS, FORMAT))
        run.interim = Interim(out / FOLDER, ascii((about, replace(settings, workers=None))))
        task: Any = _DENSE[settings.task][0] if settings.task in _DENSE else _BY_CLASS[settings.task]
        scores = task(run, settings, *sets)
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
    refuse_unused(settings, _ONLY_FOR)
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
        is_one_set = not settings.holdout and (not (settings.train and settings.val) or _is_one_set(settings))
        if is_one_set and settings.max_train and settings.max_val:
            raise UserError("these images are searched among themselves, so give max_train or max_val, not both")
    elif not settings.train or not (settings.val or settings.holdout):
        raise UserError(f"task={settings.task} needs train=PATH, and val=PATH or holdout=0.1")
    if settings.task in _BY_CLASS and settings.task != "retrieval" and _is_one_set(settings):
        raise UserError("train and val are the same images; leave val out, and give holdout=0.1")
    if settings.task == "finetune" and (out / "finetuned").exists():
        raise UserError(f"out={out} holds a fine-tuned model; choose another folder")
    refuse_dangling_link(out)
    check_settings(settings, out)


def _is_one_set(settings: EvalSettings) -> bool:
    train, val = (path and Path(path).expanduser().resolve() for path in (settings.train, settings.val))
    return train == val


def _held_out(settings: EvalSettings, count: int) -> int:
    if count < 2:
        raise UserError(f"train={settings.train} has too few labelled images to hold some out")
    return held_out_count(settings.holdout, count)


def _labelled(run: Inference, settings: EvalSettings) -> tuple[LabelledImages, LabelledImages]:
    names: list[str] = []  # of the targets

    def of(path: str | None, key: str, most: int | None) -> LabelledImages:
        source = run.open(path, key)
        if settings.targets:
            targets, names[:] = targets_of(source, settings, names or None)
            if not len(images := LabelledImages.with_targets(source, targets)):
                raise UserError(f"no image of {key}={path} has a value for {' and '.join(settings.targets)}")
            return images[:most]
        if len(source.classes) < (1 if key == "val" and settings.train else 2):
            raise UserError(
                f"{key}={path} has {len(source.classes)} classes; put its images in class folders, list labels, "
                f"or give data.label= one of its columns ({', '.join(source.column_names())})"
            )
        return LabelledImages.some_of(source, most)

    if not settings.holdout and not (settings.train and settings.val and not _is_one_set(settings)):  # retrieval
        only = of(
            settings.val or settings.train, "val" if settings.val else "train", settings.max_val or settings.max_train
        ).in_stored_order()
        return only, only
    train = of(settings.train, "train", None if settings.holdout else settings.max_train)
    if settings.holdout:
        train, val = train.split(_held_out(settings, len(train)), settings.pool)
        train, val = train[: settings.max_train], val[: settings.max_val]
    else:
        _refuse_shared_groups(train, val := of(settings.val, "val", settings.max_val), settings)
    if not settings.holdout and not settings.targets:
        fate = "they are left out" if settings.task == "retrieval" else "they count as wrong"
        unknown = sorted(set(val.source.classes) - set(train.source.classes))
        if len(unknown) == len(val.source.classes):
            raise UserError(f"val={settings.val} has none of the classes of train, such as {train.source.classes[0]}")
        say(*[f"warning: train lacks {len(unknown)} classes of val, such as {name}; {fate}" for name in unknown[:1]])
        val = val.in_classes_of(train.source)
    return train.in_stored_order(), val.in_stored_order()


def _refuse_shared_groups(train: LabelledImages, val: LabelledImages, settings: EvalSettings) -> None:
    """Files in two folders may share a name by chance, and patients do not."""
    column = train.source.group_column
    refuse_shared_rows(train.source, val.source)
    if column in ("file", "group") or settings.task == "retrieval" or not (own := train.source.groups()):
        return
    if theirs := val.source.groups():
        sides = [
            {groups.values[code] for code in np.unique(groups.codes[one.indices]) if code >= 0}
            for groups, one in ((own, train), (theirs, val))
        ]
        if both := sides[0] & sides[1]:
            raise UserError(f"train and val share the {column} {min(both)!r}; use holdout=0.2, or data.group=image")


def _contents(sets: tuple[Any, Any]) -> str:
    """Changes with the labels, and with a sample of the files."""
    digest = hashlib.sha256()
    for one in sets:
        if isinstance(one, LabelledImages):
            digest.update(sampled_contents(one.source).encode())
            digest.update(one.indices.tobytes() + one.labels.tobytes() + one.group_codes().tobytes())
        else:
            files = (file.stat() for pair in one for file in (pair.image, pair.target))
            digest.update(repr([(found.st_size, found.st_mtime_ns) for found in files]).encode())
    return digest.hexdigest()


def _pairs(settings: EvalSettings) -> tuple[list[Pair], list[Pair]]:
    def shuffled(path: str | None, key: str) -> list[Pair]:
        pairs = find_pairs(path or "", settings.task, key)
        return [pairs[place] for place in stream_indices(0, len(pairs), 0, len(pairs))]

    train = shuffled(settings.train, "train")
    count = 0 if settings.val else _held_out(settings, len(train))
    val = shuffled(settings.val, "val") if settings.val else train[:count]
    if settings.val and (both := {pair.image.resolve() for pair in train} & {pair.image.resolve() for pair in val}):
        raise UserError(f"train and val share images, such as {min(both)}; name separate folders, or use holdout=0.1")
    return train[count:][: settings.max_train], val[: settings.max_val]
