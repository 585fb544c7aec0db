"""Small sets for every task that keeps a head, and scores that are computed from the files of `predict`."""

import csv

import numpy as np
from PIL import Image
from sklearn import metrics

from dinotrain.data.sources.sample import SampleSource
from tests.support.shapes import draw_shapes

TASKS = {
    "knn": ["k=[5]"],
    "linear": ["steps=30", "augment=false"],
    "logistic": [],
    "fewshot": ["shots=[1,2]"],
    "finetune": ["steps=3", "step_batch=8"],
    "multilabel": ["targets=[tags]"],
    "regression": ["targets=[brightness,kind]"],
    "segmentation": ["steps=10", "step_batch=2", "lr=0.05"],
    "depth": ["steps=10", "step_batch=2", "lr=0.01"],
}
DENSE = {"segmentation": "masks", "depth": "depth"}


def write_sets(root):
    source = SampleSource("test")
    rows = [["file", "tags", "brightness", "kind"]]
    for index in range(130):
        label = source.label(index)
        split = "train" if index < 90 else "val"
        path = root / "clothes" / split / source.classes[label] / f"{split}_{source.key(index)}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.fetch(index))
        brightness = np.array(Image.open(path)).mean()
        tags = ["shoe" if label in (5, 7, 9) else "cloth", "bright" if brightness > 70 else "dark"]
        rows.append([path.name, "|".join(tags), brightness, label])
    with (root / "table.csv").open("w") as file:
        csv.writer(file).writerows(rows)

    for seed, (split, count) in enumerate({"train": 6, "val": 11}.items()):
        draw_shapes(root / "shapes" / split, count, 60, seed)
    # Oblong images need several windows, and the masks' values are no class numbers.
    for path in (root / "shapes").rglob("*.png"):
        pixels = np.array(Image.open(path))[: 25 + 3 * int(path.stem)]
        Image.fromarray(pixels * 40 if path.parent.name == "masks" else pixels).save(path)
    return root


def eval_command(task, model, sets, out):
    folder = sets / ("shapes" if task in DENSE else "clothes")
    command = ["eval", f"task={task}", f"model={model}", f"train={folder / 'train'}", f"val={folder / 'val'}"]
    if task in ("multilabel", "regression"):
        command.append(f"data.table={sets / 'table.csv'}")
    return [*command, f"out={out}", "image_size=32", "batch=16", "device=cpu", *TASKS[task]]


def predict_command(task, head, sets, out):
    images = sets / ("shapes/val/images" if task in DENSE else "clothes/val")
    return ["predict", f"model={head}", f"data.path={images}", f"out={out}", "images_per_shard=4", "device=cpu"]


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def reported_scores(task, results):
    """The scores in `results.json` that the kept head has."""
    if task == "linear":
        return {"accuracy": results["best"]["top1"]}
    if task == "finetune":
        return {"accuracy": results["top1"]}
    if task == "fewshot":
        return results["head"]
    names = ("accuracy", "AUROC", "mAP", "R2", "mIoU", "RMSE") if task != "knn" and task != "logistic" else ["accuracy"]
    return {name: results[name] for name in names if name in results}


def scores_of_table(task, path, sets):
    """Scores a `predictions.csv` with scikit-learn."""
    rows = read_table(path)
    if task in DENSE:
        return _dense_scores(task, rows, path.parent, sets / "shapes/val" / DENSE[task])
    if task in ("multilabel", "regression"):
        return _target_scores(task, rows, sets)
    truth = [row["key"].partition("/")[0] for row in rows]
    predicted = [row["label"] for row in rows]
    return {
        "accuracy": 100 * metrics.accuracy_score(truth, predicted),
        "balanced_accuracy": 100 * metrics.recall_score(truth, predicted, labels=sorted(set(truth)), average="macro"),
        "F1": 100 * metrics.f1_score(truth, predicted, average="macro"),
    }


def _target_scores(task, rows, sets):
    table = {row["file"]: row for row in read_table(sets / "table.csv")}
    true_rows = [table[row["key"].rpartition("/")[2]] for row in rows]
    names = ["brightness", "kind"] if task == "regression" else ["bright", "cloth", "dark", "shoe"]
    predicted = np.array([[float(row[name]) for name in names] for row in rows])
    if task == "regression":
        truth = np.array([[float(row[name]) for name in names] for row in true_rows])
        return {"R2": metrics.r2_score(truth, predicted), "RMSE": metrics.root_mean_squared_error(truth, predicted)}
    truth = np.array([[name in row["tags"].split("|") for name in names] for row in true_rows])
    return {
        "AUROC": 100 * metrics.roc_auc_score(truth, predicted),
        "mAP": 100 * metrics.average_precision_score(truth, predicted),
    }


def _dense_scores(task, rows, folder, targets):
    column = "mask" if task == "segmentation" else "depth"
    truth = [np.array(Image.open(targets / row["key"])) for row in rows]
    predicted = [np.array(Image.open(folder / row[column])) for row in rows]
    assert [(one.shape, one.dtype) for one in predicted] == [(one.shape, one.dtype) for one in truth]
    if task == "depth":
        errors = [
            np.sqrt(np.mean((one / 1000 - other / 1000) ** 2)) for one, other in zip(truth, predicted, strict=True)
        ]
        return {"RMSE": np.mean(errors)}
    truth, predicted = (np.concatenate([mask.ravel() for mask in masks]) for masks in (truth, predicted))
    return {"mIoU": 100 * metrics.jaccard_score(truth, predicted, average="macro")}
