"""Describes the predictions of classes, labels or numbers: a table, the confusion matrix and the worst mistakes."""

from collections.abc import Callable

import numpy as np

from dinotrain.eval import metrics
from dinotrain.eval.keeping.description import PICTURE_SIDE, Description, Example
from dinotrain.eval.probes.result import ImagePredictions
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.image_level import ImageHead, Output
from dinotrain.inference.predictions.table import answer_cells, answer_header
from dinotrain.report.pictures.drawing import tile, visible
from dinotrain.utils.spreadsheets import key_cell, name_cell

_MISTAKES = 12


def describe_image_level(run: Inference, head: ImageHead, predictions: ImagePredictions) -> Description:
    if head.output == Output.CLASSES:
        return _describe_classes(run, head, predictions)
    return _describe_targets(run, head, predictions)


def _describe_classes(run: Inference, head: ImageHead, predictions: ImagePredictions) -> Description:
    images = predictions.images
    true_names = [images.source.classes[label] for label in images.source.labels(images.indices)]
    names = list(dict.fromkeys([*head.names, *true_names]))  # `val` may have classes that the head lacks.
    numbers = {name: number for number, name in enumerate(names)}
    truth = np.array([numbers[name] for name in true_names])
    predicted = predictions.answers[:, 0].astype(int)
    probabilities = predictions.answers[:, 1]

    def note(row: int) -> str:
        return f"{true_names[row]}, taken for {names[predicted[row]]} ({probabilities[row]:.0%})"

    rows = (
        [_key_cell(predictions, row), *answer_cells(head, answers), name_cell(true_names[row])]
        for row, answers in enumerate(predictions.answers.tolist())
    )
    pairs, counts = np.unique(np.stack([truth, predicted], 1), axis=0, return_counts=True)
    return Description(
        header=[*answer_header(head), "truth"],
        rows=rows,
        scores=_defined_scores(metrics.classification_scorer(truth, predicted), len(truth)),
        mistakes=_worst_mistakes(run, predictions, probabilities * (truth != predicted), note),
        names=names,
        confusion=np.column_stack([pairs, counts]).tolist(),
    )


def _describe_targets(run: Inference, head: ImageHead, predictions: ImagePredictions) -> Description:
    truth = predictions.images.labels
    answers = predictions.answers
    errors = np.abs(answers - truth)
    label_counts = []
    if head.output == Output.LABELS:
        scorer = metrics.multilabel_scorer(truth > 0, answers)
        is_present = truth > 0
        is_found = answers > 0.5
        cases = [is_present & is_found, is_present & ~is_found, ~is_present & is_found, ~is_present & ~is_found]
        label_counts = np.stack(cases).sum(1).T.tolist()
        errors = errors * (is_present != is_found)
    else:
        scorer = metrics.regression_scorer(truth, answers)
        deviations = truth.std(0)
        errors = errors / np.where(deviations > 0, deviations, 1)

    def note(row: int) -> str:
        target = errors[row].argmax()
        return f"{head.names[target]} is {truth[row, target]:.4g}, predicted {answers[row, target]:.4g}"

    rows = ([_key_cell(predictions, row), *answers[row].tolist(), *truth[row].tolist()] for row in range(len(truth)))
    return Description(
        header=[*answer_header(head), *(f"true_{name}" for name in head.names)],
        rows=rows,
        scores=_defined_scores(scorer, len(truth)),
        mistakes=_worst_mistakes(run, predictions, errors.max(1), note),
        names=head.names,
        label_counts=label_counts,
    )


def _defined_scores(scorer: metrics.Scorer, samples: int) -> dict[str, float]:
    return {name: float(score) for name, score in scorer(np.ones(samples)).items() if np.isfinite(score)}


def _key(predictions: ImagePredictions, row: int) -> str:
    if predictions.pools:
        return predictions.pools[row]
    return predictions.images.source.key(int(predictions.images.indices[row]))


def _key_cell(predictions: ImagePredictions, row: int) -> str:
    key = _key(predictions, row)
    return name_cell(key) if predictions.pools else key_cell(key)


def _worst_mistakes(
    run: Inference, predictions: ImagePredictions, errors: np.ndarray, note: Callable[[int], str]
) -> list[Example]:
    """`errors` is 0 for a prediction that is right. The pictures show the views that the model got."""
    rows = [int(row) for row in np.argsort(-errors, kind="stable")[:_MISTAKES] if errors[row] > 0]
    if not rows:
        return []
    viewing = run.viewing
    views = viewing.read(predictions.images.source, predictions.images.indices[rows].tolist())
    pictures = visible(viewing.normalise(views.pixels), viewing.mean, viewing.std)
    examples = []
    for row, rgb in zip(rows, pictures, strict=True):
        picture = tile(rgb, (PICTURE_SIDE, PICTURE_SIDE), smooth=True)
        examples.append(Example(_key(predictions, row), note(row), {"image": picture}))
    return examples
