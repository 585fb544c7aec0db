"""Turns the settings `train`, `val` and `holdout` of `dinotrain eval` into a training set and a validation set."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.folders.splits import refuse_splits_as_classes
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.path_lists import path_list
from dinotrain.data.sources.with_metadata import refuse_shared_rows
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval.datasets.labelled import LabelledImages, held_out_count
from dinotrain.eval.datasets.leakage import find_overlap
from dinotrain.eval.datasets.pairs import Pair, find_pairs, grouped_images
from dinotrain.eval.datasets.targets import targets_of
from dinotrain.eval.datasets.unreadable import require_readable_labels
from dinotrain.inference.features import Inference, say


def is_one_set_of_images(settings: EvalSettings) -> bool:
    """Whether `train` and `val` name the same path."""
    if not settings.train or not settings.val:
        return settings.train == settings.val
    return Path(settings.train).expanduser().resolve() == Path(settings.val).expanduser().resolve()


def labelled_sets(run: Inference, settings: EvalSettings) -> tuple[LabelledImages, LabelledImages]:
    """Returns train and val for a task with labels. Only the main rank searches for copies and shared groups."""
    opener = _SetOpener(run, settings)
    if settings.holdout:
        images = opener.open(settings.train, "train", None)
        train, val = on_main_rank_patiently(lambda: _hold_out(images, settings))
        return train.in_stored_order(), val.in_stored_order()

    if not settings.train or not settings.val or is_one_set_of_images(settings):
        # Retrieval searches a single set for its own images, and recognises that case by `train is val`.
        key = "val" if settings.val else "train"
        images = opener.open(settings.val or settings.train, key, settings.max_val or settings.max_train)
        grouped = on_main_rank_patiently(lambda: images.in_stored_order().with_detected_groups(settings.data))
        return grouped, grouped

    images = opener.open(settings.train, "train", settings.max_train)
    with _classes_like_train(settings.val, settings.train, images.source):
        val = opener.open(settings.val, "val", settings.max_val)
    refuse_shared_rows(images.source, val.source)
    train = on_main_rank_patiently(lambda: _without_overlap(images, val, settings))
    if not settings.targets:
        _check_shared_classes(train, val, settings)
        val = val.in_classes_of(train.source)
    return train.in_stored_order(), val.in_stored_order()


def paired_sets(settings: EvalSettings) -> tuple[list[Pair], list[Pair]]:
    """Returns train and val for segmentation or depth."""
    train_pairs = find_pairs(settings.train or "", settings.task, "train", settings.mask_suffix)
    images = grouped_images(train_pairs, settings.data, "train", for_holdout=not settings.val)
    if settings.val:
        val_pairs = find_pairs(settings.val, settings.task, "val", settings.mask_suffix)
        val = grouped_images(val_pairs, settings.data, "val", for_holdout=False)[: settings.max_val]
        train = _without_overlap(images[: settings.max_train], val, settings)
    else:
        val_pairs = train_pairs
        train, val = _hold_out(images, settings)
    return [train_pairs[index] for index in train.indices], [val_pairs[index] for index in val.indices]


class _SetOpener:
    """Opens labelled sets. A later set gets the same targets, in the same order, as the first."""

    def __init__(self, run: Inference, settings: EvalSettings) -> None:
        self._run = run
        self._settings = settings
        self._target_names: list[str] = []

    def open(self, path: str | None, key: str, limit: int | None) -> LabelledImages:
        settings = self._settings
        source = self._run.open(path, key)
        if settings.targets:
            targets, self._target_names = targets_of(source, settings, self._target_names or None)
            images = LabelledImages.with_targets(source, targets)
            if not len(images):
                raise UserError(f"no image of {key}={path} has a value for {' and '.join(settings.targets)}")
            return images[:limit]

        refuse_splits_as_classes(source, f"{key}={path}")
        min_classes = 1 if key == "val" and settings.train else 2
        if len(source.classes) < min_classes:
            raise UserError(
                f"{key}={path} has {len(source.classes)} classes; put its images in class folders, list labels, "
                f"or give data.label= one of its columns ({', '.join(source.column_names())})"
            )
        images = LabelledImages.some_of(source, limit)
        require_readable_labels(images, key)
        return images


def _classes_like_train(val: str, train: str, train_source: Source) -> AbstractContextManager[object]:
    """A list of paths does not say where its class folders begin, as when all its images are of one class."""
    val_paths = path_list(val)
    if not val_paths:
        return nullcontext()
    return val_paths.with_classes(train_source.classes, path_list(train)).holding()


def _check_shared_classes(train: LabelledImages, val: LabelledImages, settings: EvalSettings) -> None:
    unknown = sorted(set(val.source.classes) - set(train.source.classes))
    if len(unknown) == len(val.source.classes):
        raise UserError(f"val={settings.val} has none of the classes of train, such as {train.source.classes[0]}")
    if unknown:
        consequence = "they are left out" if settings.task == "retrieval" else "they count as wrong"
        say(f"warning: train lacks {len(unknown)} classes of val, such as {unknown[0]}; {consequence}")


def _hold_out(images: LabelledImages, settings: EvalSettings) -> tuple[LabelledImages, LabelledImages]:
    if len(images) < 2:
        raise UserError(f"train={settings.train} has too few labelled images to hold some out")
    count = held_out_count(settings.holdout, len(images))
    return images.hold_out(count, settings.data, settings.max_train, settings.max_val, settings.pool)


def _without_overlap(train: LabelledImages, val: LabelledImages, settings: EvalSettings) -> LabelledImages:
    overlap = find_overlap(train, val, settings.data, settings.pool)
    if not overlap:
        return train
    if settings.overlap == "refuse" or overlap.is_shared.all():
        raise overlap.refusal(prefix="")
    say(f"{overlap.describe('train', 'val')}; those are left out")
    return train[~overlap.is_shared]
