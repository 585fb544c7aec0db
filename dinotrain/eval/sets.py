"""The images that `eval` learns from, and those that it scores."""

from pathlib import Path

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.sources.described import refuse_shared_rows
from dinotrain.data.sources.splits import refuse_splits_as_classes
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval.cases import targets_of
from dinotrain.eval.labelled import LabelledImages, held_out_count
from dinotrain.eval.overlap import find_overlap
from dinotrain.eval.probes.pair_groups import as_images
from dinotrain.eval.probes.pairs import Pair, find_pairs
from dinotrain.eval.unreadable import require_readable_labels
from dinotrain.inference.features import Inference, say


def is_one_set_of_images(settings: EvalSettings) -> bool:
    train, val = (path and Path(path).expanduser().resolve() for path in (settings.train, settings.val))
    return train == val


def labelled_sets(run: Inference, settings: EvalSettings) -> tuple[LabelledImages, LabelledImages]:
    """The main rank alone looks for copies and shared groups."""
    names: list[str] = []  # of the targets

    def of(path: str | None, key: str, most: int | None) -> LabelledImages:
        source = run.open(path, key)
        if settings.targets:
            targets, names[:] = targets_of(source, settings, names or None)
            if not len(images := LabelledImages.with_targets(source, targets)):
                raise UserError(f"no image of {key}={path} has a value for {' and '.join(settings.targets)}")
            return images[:most]
        refuse_splits_as_classes(source, f"{key}={path}")
        if len(source.classes) < (1 if key == "val" and settings.train else 2):
            raise UserError(
                f"{key}={path} has {len(source.classes)} classes; put its images in class folders, list labels, "
                f"or give data.label= one of its columns ({', '.join(source.column_names())})"
            )
        images = LabelledImages.some_of(source, most)
        require_readable_labels(images, key)
        return images

    has_two_sets = settings.train and settings.val and not is_one_set_of_images(settings)
    if not settings.holdout and not has_two_sets:  # retrieval
        key = "val" if settings.val else "train"
        only = of(settings.val or settings.train, key, settings.max_val or settings.max_train).in_stored_order()
        tied = on_main_rank_patiently(lambda: only.tied(settings.data))
        return tied, tied
    if settings.holdout:
        images = of(settings.train, "train", None)
        train, val = on_main_rank_patiently(lambda: _hold_out(images, settings))
    else:
        given = of(settings.train, "train", settings.max_train)
        val = of(settings.val, "val", settings.max_val)
        refuse_shared_rows(given.source, val.source)
        train = on_main_rank_patiently(lambda: _without_overlap(given, val, settings))
    if not settings.holdout and not settings.targets:
        fate = "they are left out" if settings.task == "retrieval" else "they count as wrong"
        unknown = sorted(set(val.source.classes) - set(train.source.classes))
        if len(unknown) == len(val.source.classes):
            raise UserError(f"val={settings.val} has none of the classes of train, such as {train.source.classes[0]}")
        say(*[f"warning: train lacks {len(unknown)} classes of val, such as {name}; {fate}" for name in unknown[:1]])
        val = val.in_classes_of(train.source)
    return train.in_stored_order(), val.in_stored_order()


def paired_sets(settings: EvalSettings) -> tuple[list[Pair], list[Pair]]:
    train_pairs = val_pairs = find_pairs(settings.train or "", settings.task, "train")
    images = as_images(train_pairs, settings.data, "train", for_holdout=not settings.val)
    if settings.val:
        val_pairs = find_pairs(settings.val, settings.task, "val")
        val = as_images(val_pairs, settings.data, "val", for_holdout=False)[: settings.max_val]
        train = _without_overlap(images[: settings.max_train], val, settings)
    else:
        train, val = _hold_out(images, settings)
    return [train_pairs[index] for index in train.indices], [val_pairs[index] for index in val.indices]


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
        raise overlap.refusal("")
    say(f"{overlap.describe('train', 'val')}; those are left out")
    return train[~overlap.is_shared]
