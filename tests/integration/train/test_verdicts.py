"""A run that starts from weights says whether it has helped, and keeps its best backbone."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.data.sources.opening import open_source
from dinotrain.eval.online_sets import build_evaluation
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.weights.backbone import open_backbone
from tests.support.adapted import IMPROVING, WRECKING, adapting, draw_tints, edited_copy, half_blind_copy
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.run_outputs import records, weights
from tests.support.tensors import assert_same
from tests.support.toy import toy_overrides


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    return draw_tints(tmp_path_factory.mktemp("private") / "tints", 80)


@pytest.fixture(scope="module")
def half_blind(model, tmp_path_factory):
    return half_blind_copy(model, tmp_path_factory.mktemp("start") / "half_blind")


def run_training(*arguments):
    assert main(["train", *adapting(*arguments)]) == 0
    return arguments[2]


@pytest.fixture(scope="module")
def improved(half_blind, tints, tmp_path_factory):
    return run_training(half_blind, tints, tmp_path_factory.mktemp("improved") / "run", *IMPROVING)


@pytest.fixture(scope="module")
def wrecked(model, tints, tmp_path_factory):
    more = "eval.source_size_images=15", "schedule.backbone_freeze.steps=2", "eval.every=3", "log.report=true"
    return run_training(model, tints, tmp_path_factory.mktemp("wrecked") / "run", *WRECKING, *more)


def log(run):
    return (run / "train.log").read_text()


def best_step(run):
    return json.loads((run / "best/backbone.json").read_text())["step"]


def test_a_run_that_gets_worse_says_so_and_keeps_its_starting_weights(wrecked, model):
    assert_same(weights(wrecked / "best"), weights(model))
    assert_same(weights(wrecked), weights(wrecked / "backbone"))
    for line in (
        "the backbone is frozen through step 2",
        "the backbone starts to learn at step 3",
        "warning: verdict against the starting weights at 16 px: worse.",
        "verdict against the starting weights at 224 px",
        "best: the starting weights",
        f"model={wrecked / 'best'}",
        "give image_size=224",
    ):
        assert line in log(wrecked)
    assert "at 16 px: worse." in (wrecked / "report.html").read_text()


def test_the_export_keeps_the_whole_table_and_its_card_names_size_and_data(wrecked, model, tints, tmp_path):
    assert main(["export", f"model={wrecked / 'best'}", f"out={tmp_path / 'best'}"]) == 0
    images = torch.randn(1, 3, 224, 224)
    expected = transformers.AutoModel.from_pretrained(model)(images).pooler_output
    for folder in (wrecked / "best", tmp_path / "best"):
        torch.testing.assert_close(transformers.AutoModel.from_pretrained(folder)(images).pooler_output, expected)
    tables = [
        load_file(one / "model.safetensors")["embeddings.position_embeddings"] for one in (model, wrecked / "backbone")
    ]
    assert tables[0].shape == tables[1].shape

    assert main(["export", f"model={wrecked}", f"out={tmp_path / 'last'}"]) == 0
    card = (tmp_path / "last/README.md").read_text()
    assert "at 16 px: worse." in card and 'a held-out 40% of "tints"' in card
    assert "preprocesses images to 16 px" in card and "image_size=224" in card
    assert tints.parent.name not in card
    card_of_start = (tmp_path / "best/README.md").read_text()
    assert "These are the starting weights" in card_of_start and "was trained" not in card_of_start


def test_a_run_and_an_export_say_when_a_library_gets_a_shrunken_table(wrecked, tints, tmp_path, capsys):
    assert "position table" not in log(wrecked)
    for size in (16, 224):
        out = tmp_path / str(size)
        assert main(["export", f"model={wrecked}", "format=timm", f"image_size={size}", f"out={out}"]) == 0
        for text in (capsys.readouterr().out, (out / "README.md").read_text()):
            assert ("that library gets only 2 of the table" in text) == (size == 16)
    (tmp_path / "224/backbone.json").unlink()  # which leaves a plain timm folder
    from_timm = run_training(tmp_path / "224", tints, tmp_path / "run", "run.steps=1")
    assert "transformers finds a position table that is shrunk to fit 16 px" in log(from_timm)


def test_card_and_report_say_when_the_start_was_random(tints, tmp_path):
    run = tmp_path / "run"
    overrides = toy_overrides("dinov3_vits16", f"data.path={tints}", f"run.dir={run}")
    assert main(["train", *overrides, "eval.holdout=0.4", "log.report=true"]) == 0
    assert main(["export", f"model={run}", f"out={tmp_path / 'out'}"]) == 0
    for file in (run / "report.html", tmp_path / "out/README.md"):
        assert "against the random starting weights" in file.read_text()


def test_a_resume_that_drops_the_starting_weights_does_not_call_them_random(model, tints, tmp_path):
    run = run_training(model, tints, tmp_path / "run", "run.steps=2", "run.stop_at=1")
    overrides = [word for word in adapting(model, tints, run, "run.steps=2") if "source_size" not in word]
    assert main(["train", *overrides, "init.weights=null"]) == 0
    assert "finished at step 2" in log(run) and "random starting weights" not in log(run)


def test_a_run_that_improves_keeps_the_step_that_the_bank_chose(improved, half_blind, tints):
    choices = {record["step"]: record["choice"] for record in records(improved / "verdicts.jsonl")}
    assert best_step(improved) > 4 and choices[best_step(improved)] >= max(choices.values()) - 0.1
    assert "verdict against the starting weights at 16 px: better." in log(improved)
    assert f"best: step {best_step(improved)}," in log(improved)

    config = load_config(adapting(half_blind, tints, improved))
    evaluation = build_evaluation(config, open_source(str(tints), "data.path"))
    indices = [images.indices for images in (*evaluation.folds, evaluation.knn.queries)]
    assert sorted(np.concatenate(indices)) == list(range(240))


@pytest.mark.parametrize(("part", "task"), [("", "knn"), ("backbone", "linear"), ("best", "fewshot")])
def test_eval_gives_the_runs_own_verdict(improved, tints, tmp_path, part, task):
    quick = {"steps": 2, "augment": False} if task == "linear" else {}
    results = dinotrain.evaluate(model=improved / part, task=task, train=tints, holdout=0.4, out=tmp_path, **quick)
    (in_run,) = [one["verdicts"][0] for one in records(improved / "verdicts.jsonl") if one["step"] == results["step"]]
    assert results["verdict"]["answer"] == "better"
    for name, difference in in_run["differences"].items():
        found = results["verdict"]["differences"][name]
        assert [found["before"], found["after"]] == pytest.approx([difference["before"], difference["after"]], abs=0.1)


@pytest.mark.parametrize(("part", "holdout", "warns"), [("best", 0.6, True), ("best", 0.4, False), ("", 0.6, False)])
def test_eval_warns_if_it_scores_the_images_that_chose_the_best(
    improved, tints, tmp_path, capsys, part, holdout, warns
):
    dinotrain.evaluate(model=improved / part, train=tints, holdout=holdout, out=tmp_path)
    assert ("the run chose its best step on images of" in capsys.readouterr().out) == warns


def test_a_resume_forgets_an_abandoned_best_and_needs_no_starting_weights(
    improved, half_blind, tints, tmp_path, capsys
):
    start = shutil.copytree(half_blind, tmp_path / "start")
    run = run_training(start, tints, tmp_path / "run", *IMPROVING, "run.stop_at=4")
    early_step, early_weights = best_step(run), weights(run / "best")
    shutil.rmtree(start)
    run_training(start, tints, run, *IMPROVING)
    assert best_step(run) > early_step

    for step in (8, 12):
        shutil.rmtree(RunFolder(run).checkpoint_path(step))
    run_training(start, tints, run, *IMPROVING, "run.stop_at=4")
    assert best_step(run) == early_step
    assert_same(weights(run / "best"), early_weights)

    (run / "best/backbone.json").unlink()  # as if killed while linking
    run_training(start, tints, run, *IMPROVING)
    assert records(run / "verdicts.jsonl") == records(improved / "verdicts.jsonl")
    assert best_step(run) == best_step(improved) and len(RunFolder(run).best_steps()) <= 3
    assert_same(weights(run / "best"), weights(improved / "best"))

    for name, history in (("alone", False), ("history", True)):
        capsys.readouterr()
        dinotrain.evaluate(model=run, history=history, train=tints, holdout=0.4, out=tmp_path / name)
        assert f"no comparison with the starting weights: {start} is gone" in capsys.readouterr().out


def test_eval_notices_other_weights_at_the_path_of_the_start(half_blind, tints, tmp_path, capsys):
    start = shutil.copytree(half_blind, tmp_path / "start")
    run = run_training(start, tints, tmp_path / "run", "run.steps=1")
    assert "verdict" in dinotrain.evaluate(model=run, train=tints, holdout=0.4, out=tmp_path / "same")

    def shift(tensors):
        for tensor in tensors.values():
            tensor += 0.1

    shutil.rmtree(start)
    edited_copy(half_blind, start, shift)
    assert "verdict" not in dinotrain.evaluate(model=run, train=tints, holdout=0.4, out=tmp_path / "replaced")
    assert f"{start} now holds other weights" in capsys.readouterr().out


def test_eval_notices_a_start_that_differs_only_by_lora(half_blind, tints, tmp_path, capsys):
    lora = "run.steps=2", "adapt.lora_rank=2", "adapt.last_blocks=1"
    start = run_training(half_blind, tints, tmp_path / "start", *lora)
    run = run_training(start, tints, tmp_path / "run", "run.steps=1")
    assert "verdict" in dinotrain.evaluate(model=run, train=tints, holdout=0.4, out=tmp_path / "same")

    shutil.rmtree(start)
    run_training(half_blind, tints, start, *lora, "schedule.lr.peak=3e-3")
    assert "verdict" not in dinotrain.evaluate(model=run, train=tints, holdout=0.4, out=tmp_path / "replaced")
    assert f"{start} now holds other weights" in capsys.readouterr().out


@pytest.mark.parametrize("projection", ["query", "value"])
def test_an_adapter_merged_into_one_projection_changes_the_digest(model, tmp_path, projection):
    def merge(tensors):
        tensors[f"encoder.layer.3.attention.attention.{projection}.weight"] += 0.01

    merged = edited_copy(model, tmp_path / "merged", merge)
    assert open_backbone(merged).digest() != open_backbone(model).digest()


def test_a_run_that_stops_at_a_scored_step_gives_its_verdict_once(half_blind, tints, tmp_path, capsys):
    run_training(half_blind, tints, tmp_path / "run", "eval.every=2", "run.stop_at=2")
    assert capsys.readouterr().out.count("verdict against") == 1


def test_a_fork_takes_the_best_of_its_step(improved, half_blind, tints, tmp_path):
    parent = RunFolder(improved).checkpoint_path(4)
    fork = run_training(half_blind, tints, tmp_path / "fork", *IMPROVING, f"run.from={parent}", "run.stop_at=5")
    assert best_step(fork) == max(step for step in RunFolder(improved).best_steps() if step <= 4)
    run_training(half_blind, tints, fork, *IMPROVING)
    assert records(fork / "verdicts.jsonl") == records(improved / "verdicts.jsonl")


def test_a_fork_on_storage_without_hard_links_keeps_its_best_when_the_parent_goes(
    improved, half_blind, tints, tmp_path, monkeypatch
):
    def refuse(link, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    parent = shutil.copytree(improved, tmp_path / "parent")
    checkpoint = RunFolder(parent).checkpoint_path(4)
    fork = run_training(half_blind, tints, tmp_path / "fork", *IMPROVING, f"run.from={checkpoint}", "run.stop_at=5")
    shutil.rmtree(parent)
    assert not any(path.is_symlink() for path in fork.rglob("*"))
    assert_same(weights(fork / "best"), weights(RunFolder(improved).best_path(best_step(fork))))


def test_eval_finds_the_start_of_a_student_whose_teacher_had_another(improved, wrecked, tints, tmp_path):
    distilling = f"distill.teacher={improved}", "distill.loss=features", "run.steps=1"
    overrides = adapting(wrecked / "backbone", tints, tmp_path / "run", *distilling)
    assert main(["train", *[word for word in overrides if not word.startswith("heads.")]]) == 0
    assert "verdict" in dinotrain.evaluate(model=tmp_path / "run", train=tints, holdout=0.4, out=tmp_path / "out")


def test_two_ranks_give_the_same_verdicts_and_the_same_best(improved, half_blind, tints, tmp_path):
    run = tmp_path / "run"
    evaluating = ["eval", f"model={run}", f"train={tints}", "holdout=0.4", f"out={tmp_path / 'out'}"]
    commands = [["train", *adapting(half_blind, tints, run, *IMPROVING, "eval.source_size_images=12")], evaluating]
    shown = torchrun(2, "-m", "tests.support.eval_script", json.dumps(commands))
    assert shown.count("\nverdict against the starting weights at 16 px: better.") == 2 and "at 224 px" in shown
    for one, two in zip(records(improved / "verdicts.jsonl"), records(run / "verdicts.jsonl"), strict=True):
        assert two["is_best"] == one["is_best"] and two["choice"] == pytest.approx(one["choice"], abs=0.1)
    torch.testing.assert_close(weights(run / "best"), weights(improved / "best"), atol=2e-3, rtol=0)


def test_each_student_with_starting_weights_keeps_its_own_best(model, tints, tmp_path):
    students = [f"students.vit_s.init.weights={model}", "students.vit_s_plus=null", "students.vit_l=null"]
    for name in ("vit_s", "vit_b"):
        own = "model.dim=32", "model.depth=4", "model.heads=2", "model.patch_size=8", "distill.ranks=1", "batch.micro=8"
        students += [f"students.{name}.{word}" for word in own]
    overrides = adapting(model, tints, tmp_path, "run.steps=1", f"distill.teacher={model}", "distill.loss=features")
    overrides = [word for word in overrides if not word.startswith(("recipe=", "init.", "heads."))]
    shown = torchrun(2, "-m", "dinotrain", "train", "recipe=dinov3_multidistill", *overrides, *students)
    assert "vit_s: best: " in shown and "against the random starting weights" in shown
    assert_same(weights(tmp_path / "vit_s/best"), weights(model))
    assert not (tmp_path / "vit_b/best").exists()


@pytest.mark.parametrize(
    "adapter", [["adapt.lora_rank=2"], [f"plugins={ROOT / 'examples/model.py'}", "ext.lora.rank=2"]]
)
def test_the_best_of_a_run_with_adapters_is_a_plain_backbone(model, tints, tmp_path, adapter):
    run = run_training(model, tints, tmp_path / "run", *WRECKING, "run.steps=1", *adapter)
    assert_same(weights(run / "best"), weights(model))


def test_a_run_says_why_it_cannot_tell(model, tints, tmp_path):
    unlabelled = run_training(model, tints / "red", tmp_path / "unlabelled", "run.steps=1")
    assert "cannot tell whether training helped, because no labelled images were scored" in log(unlabelled)
    assert not (unlabelled / "best").exists()

    for name, change in (("other images", "eval.holdout=0.2"), ("older release", "log.every=5")):
        run = run_training(model, tints, tmp_path / name, "run.steps=2", "run.stop_at=1", "eval.keep_best=false")
        if name == "older release":
            (run / "verdicts.jsonl").unlink()
        run_training(model, tints, run, "run.steps=2", change)
        assert "because the starting weights were not scored on these images" in log(run)
        assert not (run / "best").exists()
