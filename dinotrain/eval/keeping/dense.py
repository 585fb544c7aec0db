"""Describes the predictions of segmentation and depth: a table, and pictures of some beside the truth."""

from typing import Any

import numpy as np
import torch
from PIL import ImageColor
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.eval.datasets.masks import number_mask_classes
from dinotrain.eval.datasets.pairs import IGNORED_PIXEL, resize_target
from dinotrain.eval.keeping.description import PICTURE_SIDE, Description, Example
from dinotrain.eval.probes.depth import to_metres
from dinotrain.eval.probes.result import DensePredictions
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import DenseHead, DepthHead, SegmentationHead
from dinotrain.inference.whole_images import resize_shorter_side
from dinotrain.report.evaluation import PREDICTIONS
from dinotrain.report.page import series_colour
from dinotrain.report.pictures.drawing import heat_map, tile, visible
from dinotrain.utils.spreadsheets import key_cell

_EXAMPLES = 4  # of the worst images, and as many of the others


def describe_dense(
    run: Inference, settings: EvalSettings, head: DenseHead, predictions: DensePredictions, scores: dict[str, Any]
) -> Description:
    files = predictions.files
    assert files is not None
    keys = predictions.keys
    image_scores = predictions.image_scores
    metric = "mIoU" if isinstance(head, SegmentationHead) else "RMSE"

    rows = []
    for number in sorted(range(len(keys)), key=keys.__getitem__):
        score = "" if np.isnan(image_scores[number]) else round(image_scores[number], 4)
        rows.append([key_cell(keys[number]), f"{PREDICTIONS}/{files.name(number, keys[number])}", score])

    def example(number: int) -> Example:
        image, values = predictions.pairs[number].read(run.viewing.decoding())
        normalised = run.viewing.normalise(resize_shorter_side(image, PICTURE_SIDE)[None])[0]
        shape = tuple(normalised.shape[1:])
        truth, predicted = _coloured(head, settings, values, files.read(number, keys[number]), shape)
        rgb = {"image": visible(normalised, run.viewing.mean, run.viewing.std), "truth": truth, "predicted": predicted}
        pictures = {caption: tile(colours, (shape[1], shape[0])) for caption, colours in rgb.items()}
        return Example(keys[number], f"{metric} {image_scores[number]:.3g}", pictures)

    badness = -image_scores if metric == "mIoU" else image_scores
    worst_first = [int(number) for number in np.argsort(-badness, kind="stable") if not np.isnan(badness[number])]
    # Without a shared disk, the files of other machines cannot be shown.
    worst_first = [number for number in worst_first if files.path(number, keys[number]).exists()]
    others = np.array(worst_first[_EXAMPLES:], int)
    typical = [int(part[len(part) // 2]) for part in np.array_split(others, _EXAMPLES) if len(part)]
    description = Description(
        header=["key", files.kind, metric],
        rows=rows,
        scores={metric: scores[metric]},
        mistakes=[example(number) for number in worst_first[:_EXAMPLES]],
        typical=[example(number) for number in typical],
        files=[files.name(number, key) for number, key in enumerate(keys)],
    )
    if isinstance(head, SegmentationHead) and predictions.confusion is not None:
        confusion = predictions.confusion
        description.names = [f"{value:g}" for value in head.values]
        description.confusion = torch.column_stack([confusion.nonzero(), confusion[confusion > 0]]).tolist()
    return description


def _coloured(
    head: DenseHead, settings: EvalSettings, truth: np.ndarray, predicted: np.ndarray, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Turns the values of both files into RGB [3, *shape]. Pixels that do not count are white."""
    if isinstance(head, SegmentationHead):
        return _class_colours(truth, head.values, shape), _class_colours(predicted, head.values, shape)
    assert isinstance(head, DepthHead)
    true_metres = resize_target(to_metres(truth, settings), shape)
    predicted_metres = resize_target(torch.from_numpy(predicted * head.unit), shape)
    farthest = true_metres.max().clamp_min(head.unit)
    true_colours = heat_map(true_metres / farthest).where(true_metres != IGNORED_PIXEL, 1)
    return true_colours, heat_map(predicted_metres / farthest)


def _class_colours(mask: np.ndarray, class_values: list[float], shape: tuple[int, ...]) -> Tensor:
    colours = [ImageColor.getrgb(series_colour(number)) for number in range(len(class_values))]
    palette = torch.tensor([*colours, (255, 255, 255)]) / 255  # IGNORED_PIXEL selects the last row.
    classes = resize_target(number_mask_classes(mask, class_values), shape).long()
    return palette[classes].movedim(-1, 0)
