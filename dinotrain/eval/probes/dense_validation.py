"""Predicts the validation images of `segmentation` and `depth` as `predict` does, and keeps the predictions."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.eval.datasets.pairs import Pair
from dinotrain.eval.probes.dense import PrepareTarget
from dinotrain.eval.probes.result import DensePredictions
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import DenseHead
from dinotrain.inference.predictions.pixel_files import PixelFiles
from dinotrain.inference.saved_progress import PROGRESS_FOLDER
from dinotrain.inference.whole_images import patch_outputs, whole_view

# Takes an image's prediction and its prepared target, and returns the image's score.
ScoreImage = Callable[[Tensor, Tensor], float]
_IMAGES_AT_ONCE = 8  # Their targets are held at full size.


def predict_validation_images(
    run: Inference, settings: EvalSettings, head: DenseHead, val: list[Pair], prepare: PrepareTarget, score: ScoreImage
) -> DensePredictions:
    """Calls `score` for this rank's images, with predictions of their targets' size. Every rank must call this."""
    root = os.path.commonpath({pair.image.parent for pair in val})
    keys = [str(pair.image.relative_to(root)) for pair in val]
    files = _staged_files(settings, head, keys) if settings.keep_head else None
    batch_size = min(settings.batch, _IMAGES_AT_ONCE)
    starts = range(run.world.rank * batch_size, len(val), run.world.size * batch_size)

    def read_pair(pair: Pair) -> tuple[Tensor, Tensor]:
        image, values = pair.read(run.viewing.decoding())
        try:
            return whole_view(run, image), prepare(values)
        except UnreadableImage as error:
            raise UserError(f"cannot use {pair.image}: {error}") from error

    def read_batch(start: int) -> list[tuple[Tensor, Tensor]]:
        return [read_pair(pair) for pair in val[start : start + batch_size]]

    image_scores = torch.zeros(len(val), dtype=torch.float64)
    shorter_sides = torch.zeros(len(val), dtype=torch.long)
    for start, batch in zip(starts, run.load_each(read_batch, starts, "val"), strict=True):
        outputs = patch_outputs(run, head, [view for view, _ in batch])
        for row, (view, target) in enumerate(batch):
            number = start + row
            prediction = head.merge(outputs[row], view.shape[1:], target.shape).cpu()
            image_scores[number] = score(prediction, target)
            shorter_sides[number] = min(target.shape)
            if files:
                files.write(number, keys[number], prediction)
    if files:
        on_all_ranks(files.wait)
    image_side = int(all_reduce_sum(shorter_sides).max())
    return DensePredictions(val, keys, all_reduce_sum(image_scores).numpy(), image_side, files)


def _staged_files(settings: EvalSettings, head: DenseHead, keys: list[str]) -> PixelFiles:
    """The files lie among the saved progress until the evaluation has succeeded."""
    folder = Path(settings.out).expanduser() / PROGRESS_FOLDER / "predictions"
    on_main_rank(lambda: shutil.rmtree(folder, ignore_errors=True))
    return PixelFiles(head, folder, lambda: keys)
