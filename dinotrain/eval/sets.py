"""The images that `eval` learns from, and those that it scores."""

from pathlib import Path

import numpy as np

from dinotrain.config.inference import EvalSettings
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.described import refuse_shared_rows
from dinotrain.errors import UserError
from dinotrain.eval.cases import targets_of
from dinotrain.eval.inference import Inference, say
from dinotrain.eval.labelled import LabelledImages, held_out_count
from dinotrain.eval.probes.pairs import Pair, find_pairs


def is_one_set_of_images(settings: EvalSettings) -> bool:
    train, val = (path and Path(path).expanduser().resolve() for path in (settings.train, settings.val))
    return train == val


def _held_out(settings: EvalSettings, count: int) -> int:
    if count < 2:
        raise UserError(f"train={settings.train} has too few labelled images to hold some out")
    return held_out_count(settings.holdout, count)


def labelled_sets(run: Inference, settings: EvalSettings) -> tuple[LabelledImages, LabelledImages]:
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

    has_two_sets = settings.train and settings.val and not is_one_set_of_images(settings)
    if not settings.holdout and not has_two_sets:  # retrieval
        key = "val" if settings.val else "train"
        only = of(settings.val or settings.train, key, settings.max_val or settings.max_train).in_stored_order()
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


def paired_sets(settings: EvalSettings) -> tuple[list[Pair], list[Pair]]:
    def shuffled(path: str | None, key: str) -> list[Pair]:
        pairs = find_pairs(path or "", settings.task, key)
        return [pairs[place] for place in stream_indices(0, len(pairs), 0, len(pairs))]

    train = shuffled(settings.train, "train")
    count = 0 if settings.val else _held_out(settings, len(train))
    val = shuffled(settings.val, "val") if settings.val else train[:count]
    if settings.val and (both := {pair.image.resolve() for pair in train} & {pair.image.resolve() for pair in val}):
        raise UserError(f"train and val share images, such as {min(both)}; name separate folders, or use holdout=0.1")
    return train[count:][: settings.max_train], val[: settings.max_val]
