"""The page of an evaluation shows its confusion matrix and its worst mistakes."""

import json
import shutil

import pytest
from sklearn.metrics import confusion_matrix

from dinotrain.cli.entry import main
from dinotrain.report.confusion import confusion_table
from tests.support.predictions import eval_command, read_table, write_sets


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("sets"))


def test_a_classifier_shows_its_confusion_and_its_surest_mistakes(model, sets, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    out = run / "scores"
    assert main(eval_command("logistic", model, sets, out)) == 0
    rows = read_table(out / "predictions.csv")
    summary = json.loads((out / "predictions/predictions.json").read_text())
    expected = confusion_matrix(*([row[name] for row in rows] for name in ("truth", "label")), labels=summary["names"])
    assert summary["confusion"] == [[i, j, expected[i, j]] for i, j in zip(*expected.nonzero(), strict=True)]

    wrong = {row["key"]: float(row["probability"]) for row in rows if row["label"] != row["truth"]}
    shown = [example["key"] for example in summary["mistakes"]]
    assert shown and [wrong[key] for key in shown] == sorted(wrong.values(), reverse=True)[:12]

    assert main(["report", str(out), f"out={tmp_path / 'alone.html'}"]) == main(["report", str(run)]) == 0
    for page in (out / "report.html", tmp_path / "alone.html", run / "report.html"):
        text = page.read_text()
        assert "Confusion matrix" in text and all(key in text for key in shown)


@pytest.mark.parametrize("task", ["segmentation", "depth"])
def test_a_dense_task_shows_predictions_beside_the_truth(task, model, sets, tmp_path):
    assert main(eval_command(task, model, sets, tmp_path)) == 0
    text = (tmp_path / "report.html").read_text()
    assert text.count("<figcaption>truth<") == text.count("<figcaption>predicted<") == 8
    metric, worst = ("mIoU", min) if task == "segmentation" else ("RMSE", max)
    key = worst(read_table(tmp_path / "predictions.csv"), key=lambda row: float(row[metric]))["key"]
    assert json.loads((tmp_path / "predictions/predictions.json").read_text())["mistakes"][0]["key"] == key


def test_a_page_of_the_user_stays(model, sets, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert main(eval_command("multilabel", model, sets, tmp_path)) == 0
    assert (tmp_path / "report.html").read_text() == "mine"
    assert main(["report", str(tmp_path), f"out={tmp_path / 'other.html'}"]) == 0
    assert "false negatives" in (tmp_path / "other.html").read_text()


def test_of_many_classes_the_most_confused_are_shown():
    names = [f"class{number}" for number in range(1000)]
    cells = [[number, number, 5] for number in range(1000)] + [[900, 950, 3]]
    note, table = confusion_table(names, cells, counts_pixels=False)
    assert "20 of 1,000" in note and "class900" in table and "class950" in table and table.count("<tr>") == 21
