"""`dinotrain train`, as users run it."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.runs.checkpoint import Checkpoint
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR


@pytest.mark.parametrize(
    "overrides",
    [
        ["crops.local_count=0", "model.local_norm=true"],
        ["model.channels=1", "data.mean=[0.5]", "data.std=[0.25]"],
        ["batch.size=64"],
        ["masks.share=0"],
        ["optim.clip=null", "data.workers=2"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_unusual_settings_train(train, overrides):
    assert len(losses(train("run", "run.steps=2", *overrides))) == 2


def test_a_killed_run_logs_no_step_twice(train):
    run = train("run", "checkpoint.every=2", "eval.holdout=0.25", "eval.every=3")
    wanted = losses(run), records(run / "eval.jsonl"), weights(run)
    (run / "checkpoints/step_00000006").rename(run / "checkpoints/.step_00000006.partial")
    shutil.rmtree(run / "backbone")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train("run", "checkpoint.every=2", "eval.holdout=0.25", "eval.every=3")
    assert (losses(run), records(run / "eval.jsonl")) == wanted[:2]
    assert [record["step"] for record in wanted[1]] == [0, 3, 6]
    assert_same(weights(run), wanted[2])


def test_the_run_folder(train, capsys):
    run = train("run", "checkpoint.every=1", "checkpoint.keep=2", "log.every=4")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step_00000005", "step_00000006"]
    assert [step for step, _ in losses(run)] == [4, 6]
    assert yaml.safe_load((run / "config.yaml").read_text())["schedule"]["temperature"]["warmup"]["steps"] == 2
    shown = capsys.readouterr()
    assert "step 4/6  loss" in shown.out and "\r" not in shown.out + shown.err
    assert "step 4/6  loss" in (run / "train.log").read_text()
    before = losses(run)
    assert losses(train("run", "log.every=4")) == before


def test_load_backbone_opens_run_checkpoint_and_backbone(train):
    run = train("run", *AT_PEAK_LR, "checkpoint.every=3", recipe="dinov2_vitl16")
    model = dinotrain.load_backbone(run)
    features = model(torch.randn(2, 3, 24, 14))
    assert (features.cls.shape, features.patches.shape) == ((2, 32), (2, 18, 32))
    assert not model.training and (model.mean, model.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    for wrong in (
        torch.randn(1, 16, 16, 3),
        torch.randn(3, 16, 16),
        torch.randn(1, 3, 3, 16),
        torch.ones(1, 3, 8, 8).byte(),
    ):
        with pytest.raises(ValueError, match="images must be"):
            model(wrong)
    assert len({path.stat().st_mode for path in (run / "backbone").iterdir()}) == 1
    for path in (run / "backbone", str(run / "checkpoints/step_00000006")):
        assert_same(weights(path), model.state_dict())
    assert not torch.equal(weights(run / "checkpoints/step_00000003")["cls_token"], model.cls_token)
    stored = {"ema.backbone.cls_token": torch.empty(1, 32), "student.backbone.cls_token": torch.empty(1, 32)}
    Checkpoint.open(run / "checkpoints/step_00000006").load_into(stored)
    assert [torch.equal(token, model.cls_token) for token in stored.values()] == [True, False]


def test_a_damaged_backbone_is_named(train, tmp_path):
    run = train("run", "run.stop_at=1")
    (run / "backbone/model.safetensors").write_bytes(b"cut")
    for path, message in (
        (run / "backbone", "damaged"),
        (run / "checkpoints", "is not a backbone"),
        (tmp_path / "no", "does not exist"),
    ):
        with pytest.raises(dinotrain.UserError, match=message):
            dinotrain.load_backbone(path)


def test_a_resume_with_other_settings_or_data_is_refused_unless_asked_for(train, refusal, photos):
    run = train("run", "run.stop_at=2")
    assert "seed was 0 and is now 1" in refusal("run", "seed=1")
    assert "24 then, 8 now" in refusal("run", f"data.path={photos / 'red'}")
    assert "cannot change" in refusal("run", "model.depth=1", "run.accept_changes=true")
    train("run", "seed=1", "run.accept_changes=true")
    assert len(losses(run)) == 6


def test_a_run_without_its_checkpoints_is_not_overwritten(train, refusal):
    run = train("run", "run.steps=1")
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint to resume from" in refusal("run")
    assert len(losses(run)) == 1


def test_the_scores_before_and_after_are_shown_however_often_the_run_was_started(train, capsys):
    train("run", "eval.holdout=0.25", "run.stop_at=2", "schedule.freeze.steps=50")
    assert "schedule.freeze lasts 50 steps" in capsys.readouterr().out
    for _ in range(2):
        train("run", "eval.holdout=0.25", "schedule.freeze.steps=50")
        assert "verdict against" in capsys.readouterr().out


def test_speed_is_logged_and_chosen_steps_are_traced(train):
    run = train("run", "run.steps=3", "log.profile_steps=[2]")
    assert min(records(run / "metrics.jsonl")[0][key] for key in ("images_per_s", "data_wait_s", "peak_memory_mib")) > 0
    (trace,) = (run / "traces").iterdir()
    assert trace.name == "step_00000002.json"
    assert "aten::_fused_adamw_" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}


def test_a_foreign_folder_is_not_overwritten(refusal, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "holds config.yaml" in refusal(".")
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    "word", ["batch.sise=4", "recipe=dinov4", "data.path=nowhere", "init.weights=nowhere", "compute.attention=varlen"]
)
def test_a_refused_run_leaves_nothing_behind(refusal, tmp_path, word):
    assert refusal("run", word).startswith("dinotrain: ")
    assert not (tmp_path / "run").exists()


def test_a_run_starts_from_stored_weights(train, refusal):
    first = train("first", *AT_PEAK_LR)
    still = "run.steps=1", "schedule.lr.peak=0", "seed=5", "schedule.gram_weight.peak=1"
    assert_same(weights(train("second", f"init.weights={first}", *still)), weights(first))
    third = train("third", f"gram.weights={first / 'backbone'}", *still)
    stored = {"gram_teacher.backbone.cls_token": torch.empty(1, 32)}
    Checkpoint.open(third / "checkpoints/step_00000001").load_into(stored)
    assert_same(stored["gram_teacher.backbone.cls_token"], weights(first)["cls_token"])
    assert "it needs model.dim=32" in refusal("fourth", f"init.weights={first}", "model.dim=64")


def test_distillation_keeps_its_frozen_teacher(train, refusal):
    teacher = train("teacher", "model.dim=64")
    word, wanted = f"distill.teacher={teacher}", weights(teacher)["cls_token"]
    assert "heads.cls.prototypes=50" in refusal("wrong", word, "heads.cls.prototypes=60")
    unbroken = train("unbroken", word)
    train("broken", word, "run.stop_at=3")
    shutil.rmtree(teacher)
    broken = train("broken", word)
    assert losses(broken) == losses(unbroken)
    stored = {"frozen_teacher.backbone.cls_token": torch.empty(1, 64)}
    Checkpoint.open(broken / "checkpoints/step_00000006").load_into(stored)
    assert_same(stored["frozen_teacher.backbone.cls_token"], wanted)
    assert weights(broken)["cls_token"].shape == (1, 32)


@pytest.mark.slow
def test_vits16_stops_and_resumes_under_torchrun(photos, tmp_path):
    command = ["-m", "dinotrain", "train", "recipe=dinov3_vits16", f"data.path={photos}", f"run.dir={tmp_path}"]
    command += [
        "batch.size=4",
        "batch.micro=2",
        "run.steps=3",
        "log.every=1",
        "compute.device=cpu",
        "checkpoint.keep=1",
    ]
    assert "stopped at step 2" in torchrun(2, *command, "run.stop_at=2")
    assert "resuming from step 2" in torchrun(2, *command)
    assert [step for step, _ in losses(tmp_path)] == [1, 2, 3]
    assert_same(weights(tmp_path / "backbone"), weights(tmp_path / "checkpoints/step_00000003"))
    shutil.rmtree(tmp_path / "checkpoints")  # 1 GB


def test_help_and_mistakes_need_no_torch():
    script = (
        "import sys, dinotrain.cli as cli; cli.main(['train', 'recipe=demo', 'x=1']); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"
    shown = subprocess.run(
        [sys.executable, "-m", "dinotrain", "train", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert "dinov3_7b" in shown.stdout and "examples:" in shown.stdout


def test_settings_are_listed_with_the_recipes_values(capsys):
    assert main(["train", "recipe=dinov3_7b", "--settings", "--all", "seed=1"]) == 0
    assert "optim.betas=[0.9,0.99] " in capsys.readouterr().out
