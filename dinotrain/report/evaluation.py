"""Shows the folder of an evaluation: its scores, its confusion matrix, and pictures of its predictions."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.data.folders.dinotrain_outputs import RESULTS
from dinotrain.inference.predictions.manifest import PREDICTIONS_FORMAT, PREDICTIONS_MANIFEST
from dinotrain.report.confusion import confusion_table, label_table
from dinotrain.report.page import Html, is_dinotrain_page, picture, swatch, table, tag, write_page
from dinotrain.report.verdict import Verdict
from dinotrain.utils.files import read_manifest
from dinotrain.utils.url_secrets import without_secrets

FORMAT = 2
PREDICTIONS = "predictions"  # the folder of an evaluation's predicted masks or depths, and of its examples
TITLE = "Evaluation"
_PAGE = "report.html"
_REQUIRED_ENTRIES = {"format", "task", "model", "step", "data", "settings"}
_SCORE_TITLES = {  # of the main scores
    "top1": "top-1 accuracy, %",
    "accuracy": "accuracy, %",
    "balanced_accuracy": "balanced accuracy, %",
    "F1": "F1 score, %",
    "AUROC": "area under the ROC curve, %",
    "mAP": "mean average precision, %",
    "recall": "recall, %",
    "mIoU": "mean intersection over union, %",
    "R2": "R²",
    "MAE": "mean absolute error",
    "RMSE": "root mean square error",
}


def is_results_file(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.keys() >= _REQUIRED_ENTRIES


def format_main_scores(results: dict[str, Any]) -> dict[str, str]:
    """Returns the main scores as text, each with its interval if it has one."""
    texts = {}
    for name in _SCORE_TITLES:
        if name not in results:
            continue
        score = results[name]
        if isinstance(score, dict):
            unit = "shots" if results["task"] == "fewshot" else "k"
            texts[name] = ", ".join(f"{value:.2f} ({unit}={count})" for count, value in score.items())
            continue
        texts[name] = _format_score(score)
        if name in results.get("intervals", {}):
            low, high = results["intervals"][name]
            texts[name] += f" ({_format_score(low)} to {_format_score(high)})"
    return texts


def _format_score(score: float) -> str:
    return np.format_float_positional(score, precision=4, fractional=False, trim="-")


def describe_head(results: dict[str, Any]) -> str:
    """Two tasks score several classifiers, so this says which is kept."""
    scores = results["head"]
    if results["task"] == "linear":
        return f"the best classifier (top1 {_format_score(scores['accuracy'])})"
    if results["task"] == "fewshot":
        return f"the class means of all of train (balanced_accuracy {_format_score(scores['balanced_accuracy'])})"
    return "the head"


def write_evaluation_page(folder: Path) -> Path | None:
    """Writes the page into the evaluation's folder, unless another file has its name."""
    page = folder / _PAGE
    if page.exists() or page.is_symlink():
        start = page.read_bytes()[: 1 << 16] if page.is_file() else b""
        if not is_dinotrain_page(start) or tag("h1", TITLE).encode() not in start:
            return None
    write_page(page, TITLE, *as_html(folder))
    return page


def as_html(folder: Path) -> list[Html]:
    results = read_manifest(folder / RESULTS, FORMAT)
    data = results["data"]
    rows = [["model", without_secrets(results["model"])]]
    rows += [[_SCORE_TITLES[name], score] for name, score in format_main_scores(results).items()]
    if "verdict" in results:
        rows.append(["verdict", Verdict.from_json(results["verdict"]).describe()])
    heading = f"{results['task']} on {without_secrets(data['val'] or data['train'])}"
    parts = [tag("h2", heading), table([], rows)]
    manifest = folder / PREDICTIONS / PREDICTIONS_MANIFEST
    if "head" in results and manifest.exists():
        if results["task"] in ("linear", "fewshot"):
            parts.append(tag("p", f"What follows is about the head that is kept: {describe_head(results)}."))
        parts += _prediction_parts(manifest, results)
    return parts


def _prediction_parts(manifest: Path, results: dict[str, Any]) -> list[Html]:
    summary = read_manifest(manifest, PREDICTIONS_FORMAT)
    names = summary["names"]
    is_segmentation = results["task"] == "segmentation"
    parts = []
    if is_segmentation:
        rows = []
        for number, name in enumerate(names):
            iou = results["IoU"].get(name)
            rows.append([swatch(number, name), "" if iou is None else f"{iou:.1f}"])
        parts += [tag("h3", "Classes"), table(["value in the masks", "IoU %"], rows)]
    if summary["confusion"]:
        parts += [tag("h3", "Confusion matrix"), *confusion_table(names, summary["confusion"], is_segmentation)]
    if summary["label_counts"]:
        parts += [tag("h3", "Confusion matrix of each label"), label_table(names, summary["label_counts"])]

    parts.append(tag("h3", "Worst mistakes"))
    parts += [_example(manifest.parent, example) for example in summary["mistakes"]] or [tag("p", "None.")]
    if summary["typical"]:
        parts.append(tag("h3", "Other predictions, from worse to better"))
        parts += [_example(manifest.parent, example) for example in summary["typical"]]
    return parts


def _example(folder: Path, example: dict[str, Any]) -> Html:
    figures = []
    for caption, name in example["pictures"].items():
        if (folder / name).exists():
            with Image.open(folder / name) as image:
                figures.append(picture(caption if len(example["pictures"]) > 1 else "", image))
    return tag("aside", *figures, tag("p", tag("b", example["note"]), Html("<br>"), tag("small", example["key"])))
