"""Finds the images on which a training run is scored."""

from dataclasses import replace

from dinotrain.config.schema.training import Config
from dinotrain.data.folders.splits import refuse_splits_as_classes, splits_as_classes
from dinotrain.data.metadata.cells import DoubtfulCell
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.data.sources.with_metadata import UnusableTable, refuse_shared_rows
from dinotrain.errors import UserError, warning
from dinotrain.eval.datasets.labelled import CannotHoldOut, LabelledImages, held_out_count
from dinotrain.eval.datasets.leakage import find_overlap
from dinotrain.eval.datasets.masks import AmbiguousMaskValue
from dinotrain.eval.datasets.pairing import AmbiguousPairs
from dinotrain.eval.datasets.unreadable import TooManyUnreadable, require_readable_labels
from dinotrain.eval.online import OnlineEvaluation, OnlineKnn
from dinotrain.eval.probes.online_segmentation import OnlineSegmentation
from dinotrain.eval.verdict.scores import MAX_IMAGES


def build_evaluation(config: Config, data: Source, resumes: bool = False) -> OnlineEvaluation:
    """Finds the images for the scores that the `eval.*` settings ask for.

    A run that `resumes` may have begun before these checks existed. It continues without a score that would mislead,
    where a new run would be refused.
    """
    notices: list[str] = []
    dense = None
    if config.eval.dense:
        try:
            dense = OnlineSegmentation.of(config.eval.dense, config)
        except (AmbiguousMaskValue, AmbiguousPairs, CannotHoldOut) as error:
            if not resumes:
                raise
            notices.append(warning(f"no dense score: {error}"))
    knn = None
    try:
        knn = build_knn(config, data)
    except (TooManyUnreadable, CannotHoldOut) as error:
        notices.append(warning(f"no k-NN: {error}"))
    except (DoubtfulCell, UnusableTable) as error:
        if (config.eval.train or config.eval.val) and not resumes:
            raise
        notices.append(warning(f"no k-NN: {error}"))
    if knn and config.eval.val:
        knn, overlap_notices = _without_overlap(knn, config, resumes)
        notices += overlap_notices
    evaluation = OnlineEvaluation(config, data, knn, dense, notices)
    # Each of several students may have starting weights of its own.
    if not (knn and config.eval.keep_best and (config.init.weights or config.students)):
        return evaluation
    try:
        return replace(evaluation, folds=_halve(knn.bank[:MAX_IMAGES], config))
    except CannotHoldOut as error:
        return replace(evaluation, why_no_choice=str(error))


def _halve(bank: LabelledImages, config: Config) -> tuple[LabelledImages, LabelledImages]:
    """Returns two halves that share no group."""
    if len(bank) < 2:
        raise CannotHoldOut("there are too few labelled images to hold some out")
    return bank.hold_out(len(bank) // 2, config.data)


def _without_overlap(knn: OnlineKnn, config: Config, resumes: bool) -> tuple[OnlineKnn | None, list[str]]:
    """Takes the queries' images and groups out of the bank. Returns what is left, and notices for the user."""
    overlap = find_overlap(knn.bank, knn.queries, config.data)
    if not overlap:
        return knn, []
    bank_key = "eval.train" if config.eval.train else "data.path"
    leaves_nothing = overlap.is_shared.all()
    if not resumes and (config.eval.overlap == "refuse" or leaves_nothing):
        raise overlap.refusal("eval.", bank_key)

    consequence = "there is no k-NN" if leaves_nothing else "those do not vote"
    notice = f"{overlap.describe(bank_key, 'eval.val')}; {consequence}"
    if config.eval.overlap != "drop":
        notice = warning(f"{notice}, and earlier scores were too high")
    remaining = None if leaves_nothing else replace(knn, bank=knn.bank[~overlap.is_shared])
    return remaining, [notice]


def build_knn(config: Config, data: Source) -> OnlineKnn | None:
    """Returns None if the settings ask for no score, or only for a hold-out of training images without classes."""
    settings = config.eval
    bank_path = settings.train or config.data.path
    val = settings.val
    if not val and bank_path == SAMPLE_TRAIN:
        val = SAMPLE_TEST
    if not val and not settings.holdout:
        if settings.train:
            raise UserError("eval.train needs eval.val=FOLDER or eval.holdout=SHARE to say what is scored")
        return None

    source = _open_like_training_data(settings.train, "eval.train", config, data) if settings.train else data
    _require_certain_labels(source)
    if not val and not settings.train and (len(source.classes) < 2 or splits_as_classes(source)):
        return None
    bank = _choose_bank(config, source, str(bank_path))
    if val:
        val_source = _open_like_training_data(val, "eval.val", config, data)
        queries = _choose_queries(config, val_source, val, source)
    else:
        bank, queries = _hold_out_queries(config, bank)
    if not len(bank) or not len(queries):
        raise UserError("too few of the images for k-NN have labels; give labelled ones as eval.train and eval.val")
    return OnlineKnn(config, bank[: settings.max_train], queries)


def _open_like_training_data(path: str, key: str, config: Config, data: Source) -> Source:
    # A selection or a pack stores its window and scale, which `config.data` then lacks.
    reader_settings = reading_of(data).applied_to(config.data)
    return open_source(path, key, reader_settings, plugins=config)


def _choose_bank(config: Config, source: Source, path: str) -> LabelledImages:
    """Takes enough images for the queries too, because those may be held out from them."""
    refuse_splits_as_classes(source, path, "eval.train", "eval.val")
    if len(source.classes) < 2:
        raise UserError(f"k-NN needs voters in two or more class folders, which {path} lacks; give eval.train=FOLDER")
    bank = LabelledImages.some_of(source, config.eval.max_train + config.eval.max_val)
    require_readable_labels(bank, "the voters")
    return bank


def _choose_queries(config: Config, source: Source, path: str, bank_source: Source) -> LabelledImages:
    _require_certain_labels(source)
    if not set(source.classes) & set(bank_source.classes):
        raise UserError(f"eval.val={path} has none of the voters' class folders, such as {bank_source.classes[0]}")
    if path != (config.eval.train or config.data.path):
        refuse_shared_rows(bank_source, source)
    queries = LabelledImages.some_of(source, config.eval.max_val)
    require_readable_labels(queries, "eval.val")
    return queries.in_classes_of(bank_source).with_detected_groups(config.data)


def _hold_out_queries(config: Config, images: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
    if len(images) < 2:
        return images, images[:0]
    settings = config.eval
    count = min(held_out_count(settings.holdout, len(images)), settings.max_val)
    return images.hold_out(count, config.data, settings.max_train, settings.max_val)


def _require_certain_labels(source: Source) -> None:
    for part in parts_of(source):
        if part.source.label_doubt:
            raise DoubtfulCell(part.source.label_doubt)
