"""Each score against scikit-learn's; holdouts by group, comparisons, resuming, and the manual's pages by field."""

import json
import re
import shlex

import numpy as np
import pytest
import torch
from sklearn import linear_model, metrics, multioutput, neighbors, preprocessing

import dinotrain
from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.eval import metrics as ours
from dinotrain.eval.probes import logistic
from dinotrain.inference import saved_progress
from dinotrain.inference.views import Viewing
from tests.support import field_files as files
from tests.support.field_files import noise
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.shapes import draw_shapes
from tests.support.toy import HEAD, toy_overrides


@pytest.fixture(scope="module")
def model(tmp_path_factory, photos):
    run = tmp_path_factory.mktemp("model")
    overrides = f"data.path={photos}", f"run.dir={run}", "model.layer_scale=0.5", "model.depth=4", "run.steps=2"
    assert main(["train", *toy_overrides("dinov3_vits16", *overrides, "checkpoint.every=1")]) == 0
    return run


@pytest.fixture(scope="module")
def sets(tmp_path_factory, model):
    """Two files whose columns depend on the images' colours, but not wholly; each with its features."""
    folder, found = tmp_path_factory.mktemp("sets"), {}
    for seed, name in enumerate(["train", "val"]):
        rng = np.random.default_rng(seed)
        tints = rng.integers(0, 50, (90, 3))
        seen = tints + rng.normal(0, 15, tints.shape)
        columns = {"label": seen.argmax(1), "a": seen[:, 0] > 25, "b": seen[:, 1] > 35, "size": seen[:, 2]}
        columns["patient"] = np.arange(90) // 5 + 100 * seed
        images = (noise((90, 16, 16, 3), seed=seed) + tints[:, None, None]).astype(np.uint8)
        path = files.write_hdf5(folder / f"{name}.h5", x=images, **columns)
        features = np.load(dinotrain.embed(model=model, data=path, out=folder / name) / "cls-000000.npy")
        found[name] = columns | {"path": path, "x": features.astype(float)}
    return found["train"], found["val"]


@pytest.fixture
def score(model, sets, tmp_path_factory):
    def run(*overrides):
        paths = {"train": sets[0]["path"], "val": sets[1]["path"], "out": tmp_path_factory.mktemp("out")}
        return dinotrain.evaluate(*overrides, model=model, **paths)

    return run


def scaled(sets):
    scaler = preprocessing.StandardScaler().fit(sets[0]["x"])
    return [scaler.transform(one["x"]) for one in sets]


def class_scores(truth, predicted, chances, weights=None):
    ranked = chances[:, 1] if chances.shape[1] == 2 else chances
    return {
        "accuracy": 100 * metrics.accuracy_score(truth, predicted, sample_weight=weights),
        "balanced_accuracy": 100 * metrics.balanced_accuracy_score(truth, predicted, sample_weight=weights),
        "F1": 100 * metrics.f1_score(truth, predicted, average="macro", sample_weight=weights),
        "AUROC": 100 * metrics.roc_auc_score(truth, ranked, multi_class="ovr", sample_weight=weights),
    }


def assert_scores(found, wanted, within=1e-3):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=within)


@pytest.mark.parametrize("label", ["label", "a"])
def test_logistic_regression(score, sets, label):
    (x, others), found = scaled(sets), score("task=logistic", f"data.label={label}", "l2=2")
    fitted = linear_model.LogisticRegression(C=0.5, tol=1e-10, max_iter=5000).fit(x, sets[0][label])
    assert_scores(found, class_scores(sets[1][label], fitted.predict(others), fitted.predict_proba(others)))
    assert all(low < found[name] < high for name, (low, high) in found["intervals"].items())


def logits(model, features):
    return torch.from_numpy(features) @ model.weight.T + model.bias


@pytest.mark.parametrize("label", ["label", "a"])
def test_the_solver_for_gpus_agrees_with_scikit_learn(sets, label):
    (x, others), labels, cpu = scaled(sets), sets[0][label].astype(int), torch.device("cpu")
    wanted = logits(logistic.fit_classes(x, labels, 2, cpu), others).softmax(1).numpy()
    assert logistic.lbfgs_class_probabilities(x, labels, others, 2, cpu) == pytest.approx(wanted, abs=1e-3)


def test_the_two_solvers_agree_under_a_weak_penalty():
    rng, cpu = np.random.default_rng(0), torch.device("cpu")
    x = rng.normal(size=(300, 20))
    labels = (x[:200, :3] + 0.1 * rng.normal(size=(200, 3))).argmax(1)
    wanted = logistic.lbfgs_class_probabilities(x[:200], labels, x[200:], 1e-3, cpu)
    found = logits(logistic.fit_classes(x[:200], labels, 1e-3, cpu), x[200:]).softmax(1)
    assert found.numpy() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_the_limit_on_iterations_is_reached_without_a_warning(sets, monkeypatch):
    x, _ = scaled(sets)
    monkeypatch.setattr(logistic, "_EXACT", logistic.Stopping(iterations=1, gradient=1e-8))
    model = logistic.fit_classes(x, sets[0]["label"].astype(int), 1, torch.device("cpu"))
    assert model.weight.isfinite().all()


def test_a_label_that_never_varies_is_predicted_as_it_is(sets):
    x, others = scaled(sets)
    labels = np.stack([np.zeros(len(x)), np.ones(len(x)), sets[0]["a"]], 1)
    found = logits(logistic.fit_labels(x, labels, 1, torch.device("cpu")), others).float().sigmoid().numpy()
    assert (found[:, :2] == [0, 1]).all() and found[:, 2].std() > 0.1


def test_knn_has_the_same_scores(score, sets):
    weights = lambda distances: np.exp((1 - distances) / 0.07)  # noqa: E731
    fitted = neighbors.KNeighborsClassifier(20, metric="cosine", weights=weights).fit(sets[0]["x"], sets[0]["label"])
    wanted = class_scores(sets[1]["label"], fitted.predict(sets[1]["x"]), fitted.predict_proba(sets[1]["x"]))
    assert_scores(score("task=knn"), wanted, 0.1)


def test_multilabel_and_regression(score, sets):
    (x, others), (known, truth) = scaled(sets), (np.stack([one["a"], one["b"]], 1) for one in sets)
    fitted = multioutput.MultiOutputClassifier(linear_model.LogisticRegression(tol=1e-10, max_iter=5000)).fit(x, known)
    chances = np.stack([one[:, 1] for one in fitted.predict_proba(others)], 1)
    wanted = {"AUROC": metrics.roc_auc_score(truth, chances), "mAP": metrics.average_precision_score(truth, chances)}
    wanted["F1"] = metrics.f1_score(truth, chances > 0.5, average="macro")
    assert_scores(score("task=multilabel", "targets=[a,b]"), {name: 100 * one for name, one in wanted.items()})
    pair = sets[1]["size"], linear_model.Ridge(3).fit(x, sets[0]["size"]).predict(others)
    wanted = {"R2": metrics.r2_score(*pair), "MAE": metrics.mean_absolute_error(*pair)}
    wanted["RMSE"] = metrics.root_mean_squared_error(*pair)
    assert_scores(score("task=regression", "targets=[size]", "l2=3"), wanted)
    with pytest.raises(UserError, match="'size' must hold 0 or 1"):
        score("task=multilabel", "targets=[a,size]")


def test_few_shots_take_the_nearest_class_mean(score, sets):
    x, others = (preprocessing.normalize(one["x"] - sets[0]["x"].mean(0)) for one in sets)
    rng, labels, wanted = np.random.default_rng([0, 5]), sets[0]["label"], []
    for _ in range(20):
        chosen = np.concatenate([rng.choice(np.flatnonzero(labels == one), 5, replace=False) for one in range(3)])
        predicted = neighbors.NearestCentroid().fit(x[chosen], labels[chosen]).predict(others)
        wanted.append(100 * metrics.balanced_accuracy_score(sets[1]["label"], predicted))
    assert score("task=fewshot", "shots=[5]")["balanced_accuracy"]["5"] == pytest.approx(np.mean(wanted))


def test_intervals_resample_whole_groups_with_tied_scores():
    rng = np.random.default_rng(0)
    truth, groups, chances = rng.integers(3, size=200), np.arange(200) // 10, rng.multinomial(8, [1 / 3] * 3, 200) / 8
    found = ours.with_intervals(ours.classification_scorer(truth, chances.argmax(1), chances), groups, 30, 7)
    rng, draws = np.random.default_rng(7), []
    for _ in range(30):
        rows = (rng.integers(20, size=20)[:, None] * 10 + np.arange(10)).ravel()
        draws.append(class_scores(truth[rows], chances[rows].argmax(1), chances[rows]))
    for name, interval in found["intervals"].items():
        assert interval == pytest.approx(np.quantile([draw[name] for draw in draws], [0.025, 0.975]))
    assert len(found["intervals"]) == 4


def test_a_group_is_never_on_both_sides_and_pools_are_means(model, sets, tmp_path):
    train = sets[0]
    common = {"task": "regression", "targets": ["patient"], "model": model, "train": train["path"], "bootstrap": 0}
    found = dinotrain.evaluate("data.group=patient", **common, holdout=0.3, out=tmp_path / "a")
    assert (found["scored"], found["groups_scored"], found["data"]["train_images"]) == (25, 5, 65)
    pooled = dinotrain.evaluate(**common, val=sets[1]["path"], pool="patient", out=tmp_path / "b")
    x, others = scaled([{"x": one["x"].reshape(18, 5, -1).mean(1)} for one in sets])
    predicted = linear_model.Ridge().fit(x, train["patient"][::5]).predict(others)
    assert pooled["MAE"] == pytest.approx(metrics.mean_absolute_error(sets[1]["patient"][::5], predicted))
    out = dinotrain.embed(model=model, data=train["path"], pool="patient", out=tmp_path / "c")
    wanted = train["x"].reshape(18, 5, -1).mean(1)[np.load(out / "pooled_keys.npy").astype(int)]
    assert np.allclose(np.load(out / "pooled.npy"), wanted, atol=1e-6)
    with pytest.raises(UserError, match="share the a"):
        dinotrain.evaluate("data.group=a", **common, val=sets[1]["path"], out=tmp_path / "d")
    with pytest.raises(UserError, match="joins images with different labels"):
        dinotrain.evaluate("data.group=image", **common, val=sets[1]["path"], pool="a", out=tmp_path / "e")
    with pytest.raises(UserError, match="share the a"):
        dinotrain.evaluate(**common, val=sets[1]["path"], pool="a", out=tmp_path / "f")


def test_a_comparison_on_two_ranks_is_one_table_and_is_not_made_twice(model, sets, score, tmp_path, monkeypatch):
    overrides = ["task=logistic", f"model={model}", "history=true", f"compare={model / 'backbone'}", f"out={tmp_path}"]
    overrides += [f"train={sets[0]['path']}", f"val={sets[1]['path']}", "batch=16"]
    assert "balanced_accuracy" in torchrun(2, "-m", "dinotrain", "eval", *overrides)
    alone = score("task=logistic")
    monkeypatch.setattr(Viewing, "read", None)
    rows = dinotrain.evaluate(*overrides)["models"]
    assert [row["name"] for row in rows] == ["step 1", "step 2", str(model / "backbone")]
    assert json.loads((tmp_path / rows[1]["results"]).read_text())["AUROC"] == pytest.approx(alone["AUROC"], abs=0.1)
    assert main(["report", str(model), str(tmp_path), f"out={tmp_path / 'a.html'}"]) == 0
    assert rows[1]["scores"]["F1"] in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("task", ["knn", "linear", "finetune", "segmentation", "depth"])
def test_an_interrupted_evaluation_goes_on_to_the_same_result(model, photos, tmp_path, monkeypatch, task):
    images = draw_shapes(tmp_path / "shapes", 8, 32) if task in ("segmentation", "depth") else photos
    overrides = [f"task={task}", f"model={model}", f"train={images}", "holdout=0.3", "image_size=16", "batch=2"]
    overrides += ["steps=6", "step_batch=4"] * (task != "knn")
    monkeypatch.setattr(saved_progress, "SAVE_EVERY_S", 0)
    write, written = saved_progress.SavedProgress.write, []

    def counted(*arguments):
        write(*arguments)
        written.append(None)
        if len(written) == breaks_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(saved_progress.SavedProgress, "write", counted)
    breaks_at = 0
    whole = dinotrain.evaluate(*overrides, out=tmp_path / "whole")
    needed, breaks_at = len(written), len(written) + 5
    assert main(["eval", *overrides, f"out={tmp_path / 'parts'}"]) == 130
    parts = dinotrain.evaluate(*overrides, out=tmp_path / "parts")
    assert parts | {"settings": None} == whole | {"settings": None} and len(written) == 2 * needed
    assert not (tmp_path / "parts" / saved_progress.PROGRESS_FOLDER).exists()


def write_field(page, folder):
    rows = range(8)
    if page == "pathology":
        for n in rows:
            files.write_slide(folder / f"slides/s{n}.svs", noise((256, 512, 3), seed=n), microns=0.5)
        return "slides.csv", "slide,patient,diagnosis", [f"s{n},p{n // 2},{'ab'[n // 4]}" for n in rows]
    if page == "satellite":
        for n in rows:
            files.write_scene(folder / f"scenes/s{n}.tif", noise((4, 256, 512), np.uint16, n, 9000))
        return (
            "scenes.csv",
            "scene,cover,biomass",
            [f"s{n},{['forest|water', 'town', 'water'][n % 3]},{n}.5" for n in rows],
        )
    if page == "radiology":
        for n in rows:
            files.write_dicom(folder / f"scans/s{n}/1.dcm", noise((3, 24, 24), np.int16, n), PatientID=f"p{n // 2}")
        return "findings.csv", "study,effusion,nodule", [f"s{n},{n % 2},{n // 4}" for n in rows]
    columns = {"plate": np.arange(48) // 12, "treatment": np.arange(48) % 2}
    files.write_hdf5(folder / "cells.h5", images=noise((48, 5, 24, 24), np.uint16, top=9000), **columns)
    return "unused.csv", "", []


@pytest.mark.parametrize("page", ["pathology", "satellite", "microscopy", "radiology"])
def test_a_fields_page_leads_from_raw_files_to_an_export(model, tmp_path, monkeypatch, capsys, page):
    text, (table, header, rows) = (ROOT / f"docs/tutorials/{page}.md").read_text(), write_field(page, tmp_path)
    (tmp_path / table).write_text("\n".join([header, *rows]))
    (tmp_path / "facebook").mkdir()
    (tmp_path / "facebook/dinov2-small").symlink_to(model / "backbone")  # a toy under that name
    monkeypatch.chdir(tmp_path)
    toy = "run.steps=4", "batch.size=4", "batch.micro=4", "crops.global_size=16", "crops.local_size=8"

    def run(line):
        capsys.readouterr()
        arguments = shlex.split(line)
        arguments += [*toy, f"heads.cls={HEAD}", f"heads.patch={HEAD}"] * ("recipe=" in line)
        assert main(arguments) == 0, capsys.readouterr().err
        return capsys.readouterr().out.strip()

    for line in re.findall(r"^dinotrain (.*)", text.replace("\\\n", ""), re.MULTILINE):
        run(re.sub(r"\$\(dinotrain (.*?)\)", lambda inner: run(inner[1]), line))
    (comparison,) = tmp_path.glob("runs/*/*/comparison.json")
    assert header in text and len(json.loads(comparison.read_text())["models"]) > 1
    assert dinotrain.load_backbone("exported").spec.channels == {"satellite": 4, "microscopy": 5}.get(page, 3)


def test_blank_findings_count_and_a_row_serves_one_side_only(model, photos, tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "file,spot,kind\n" + "".join(f"{n}.jpg,{'1' * (n % 2)},{n // 4}\n" for n in range(7))
    )
    overrides = f"model={model}", f"data.table={table}", f"train={photos / 'red'}", "task=multilabel", "targets=[spot]"
    found = dinotrain.evaluate(*overrides, holdout=0.4, out=tmp_path / "a")
    assert found["data"]["train_images"] + found["scored"] == 7
    with pytest.raises(UserError, match="name each file there with its folder"):
        dinotrain.evaluate(*overrides, val=photos / "blue", out=tmp_path / "b")
    for label in ("file", "kind"):
        out = dinotrain.embed(*overrides[:2], f"data.label={label}", data=photos / "red", out=tmp_path / "features")
    assert np.load(out / "labels-000000.npy").tolist() == [0, 0, 0, 0, 1, 1, 1, -1]
