"""The verdicts of `dinotrain eval`: scores each image for a loaded model, and for the weights that it started from."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinotrain.config.paths import is_same_path
from dinotrain.config.schema.inference import VERDICT_TASKS, EvalSettings
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.distributed.collectives import all_gather_rows
from dinotrain.errors import UserError, warning
from dinotrain.eval.datasets.labelled import LabelledImages, fixed_shuffle
from dinotrain.eval.verdict.paired import compare_scores
from dinotrain.eval.verdict.scores import MAX_IMAGES, Embedded, ImageScores, score_images
from dinotrain.inference.features import Inference, say
from dinotrain.interop.hub import follow_main_rank
from dinotrain.report.verdict import STARTING_WEIGHTS
from dinotrain.runs.folder import RunFolder, enclosing_run
from dinotrain.runs.remote import located, with_urls
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.weights.starting import open_run_start, starting_weights_path

FORMAT = 1
IMAGE_SCORES = "image_scores.json"


def gives_verdict(settings: EvalSettings) -> bool:
    return settings.verdict and settings.task in VERDICT_TASKS


def save_image_scores(
    run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages, out: Path
) -> None:
    """Stores what a comparison of several models needs of this one. Every rank must call this."""
    scores = _score_model(run, train, _with_groups(val, settings), "verdict")
    on_main_rank(lambda: write_manifest(out / IMAGE_SCORES, FORMAT, asdict(scores), indent=None))


def compare_folders(reference: Path, other: Path) -> dict[str, Any] | None:
    """The verdict on two folders of `save_image_scores`, or None if their models read different images."""
    before = ImageScores.from_json(read_manifest(reference / IMAGE_SCORES, FORMAT))
    after = ImageScores.from_json(read_manifest(other / IMAGE_SCORES, FORMAT))
    verdict = compare_scores(before, after)
    return verdict.as_json() if verdict else None


def compare_with_start(
    run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages
) -> dict[str, Any] | None:
    """The verdict against the model's starting weights, or None if it has none. Every rank must call this."""
    try:
        start = _load_start(run)
    except (UserError, OSError) as error:
        say_no_start(error)
        return None
    if start is None:
        return None
    val = _with_groups(val, settings)
    after = _score_model(run, train, val, "verdict")
    before = _score_model(start, train, val, "starting weights")
    verdict = on_main_rank(lambda: compare_scores(before, after))
    if verdict is None:
        say_no_start("some images could be read for only one of the two models")
    return verdict.as_json() if verdict else None


def warn_of_choosing_images(run: Inference, settings: EvalSettings) -> None:
    """Warns if the model is the best step of a run, and some of the images that chose it may be scored now."""
    path = located(settings.model).absolute()
    folder = enclosing_run(path)
    if folder is None or run.stored.step == 0:
        return
    if path != folder.best and path.parent != folder.best_so_far:
        return
    try:
        config = folder.stored_config()
    except UserError:  # The weights can be scored without it.
        return
    bank = config.eval.train or config.data.path
    if not is_same_path(bank, settings.val or settings.train, config.record.cwd):
        return
    remedy = "score other images"
    if not config.eval.val:
        if settings.holdout == config.eval.holdout:
            return
        remedy += f", or give the run's own holdout={config.eval.holdout:g}"
    say(warning(f"the run chose its best step on images of {bank}, so scores on them may be too high; {remedy}"))


def say_no_start(cause: object) -> None:
    say(with_urls(f"no comparison with {STARTING_WEIGHTS}: {cause}"))


def _load_start(run: Inference) -> Inference | None:
    """An error is raised on every rank."""

    def find_run() -> RunFolder | None:
        return enclosing_run(located(run.settings.model))

    def fetch_start() -> bool:
        folder = find_run()
        if folder is None or not starting_weights_path(folder):
            return False
        open_run_start(folder)  # This downloads a hub model.
        return True

    if not on_main_rank_patiently(fetch_start):
        return None
    follow_main_rank()
    loaded: list[Inference] = []

    def load() -> None:
        folder = find_run()
        if folder is None:
            raise UserError(f"not every machine can read the run of {run.settings.model}")
        loaded.append(run.with_weights(open_run_start(folder)))

    on_all_ranks(load)
    return loaded[0]


def _with_groups(val: LabelledImages, settings: EvalSettings) -> LabelledImages:
    """Joins copies, the images of a patient, and those of a `pool`, so that the bootstrap draws them together."""

    def find_groups() -> np.ndarray:
        searched = val if val.detected_groups is not None else val.with_detected_groups(settings.data)
        return searched.group_codes(settings.pool)

    return replace(val, detected_groups=on_main_rank_patiently(find_groups))


def _score_model(run: Inference, train: LabelledImages, val: LabelledImages, purpose: str) -> ImageScores:
    bank = _embed_sample(run, train, "train", purpose)
    scored = _embed_sample(run, val, "val", purpose)
    return on_main_rank_patiently(lambda: score_images(bank, scored, run.viewing.size, run.device))


def _embed_sample(run: Inference, images: LabelledImages, set_name: str, purpose: str) -> Embedded:
    """Takes up to `MAX_IMAGES` of a set. Their features are computed only if the task has not done so."""
    sample = np.sort(fixed_shuffle(len(images), MAX_IMAGES))
    if set_name in run.cls_features:
        positions, features = run.cls_features[set_name]
        is_sampled = torch.isin(positions, torch.from_numpy(sample))
        positions = positions[is_sampled]
        features = features[is_sampled]
    else:
        rows, features = run.features(images.source, images.indices[sample], f"{set_name} ({purpose})")
        positions = torch.from_numpy(sample)[rows]
    return Embedded(images[all_gather_rows(positions).numpy()], all_gather_rows(features))
