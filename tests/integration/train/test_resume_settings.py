"""A resume starts from the run's own settings and data, and records each change."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from dinotrain.cli.entry import main
from dinotrain.config.students import student_config
from dinotrain.resolve.stored import StoredRun
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder
from tests.support.run_outputs import records, saved_steps, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR, TOY


def resume(run, *overrides, status=0):
    assert main(["train", f"run.dir={run}", *overrides]) == status
    return run


def changes(run):
    return [(one["step"], one["what"]) for one in json.loads((run / "run.json").read_text())["changes"]]


@pytest.mark.parametrize("typed", [[], ["recipe=dinov3_vits16"]], ids=["alone", "with its recipe"])
def test_the_run_folder_is_enough_and_kept_checkpoints_stay(train, typed, finished_run):
    keeping = "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.keep_every=2"
    run = resume(train("run", *keeping, "run.stop_at=3"), *typed)
    assert saved_steps(run) == [2, 4, 6] and not changes(run)
    assert_same(weights(run), weights(finished_run))


def test_a_folder_without_a_run_needs_a_recipe(tmp_path, capsys):
    resume(tmp_path / "typo", status=2)
    assert "holds no run to resume" in capsys.readouterr().err and not (tmp_path / "typo").exists()


def test_typed_settings_lie_on_top_are_recorded_and_then_stay(train):
    run = resume(train("run", "run.stop_at=2"), "compute.precision=bf16", "checkpoint.keep=1", "run.stop_at=4")
    assert saved_steps(resume(run)) == [6]
    assert sorted(changes(run)) == [
        (2, "checkpoint.keep was 3 and is now 1"),
        (2, "compute.precision was float32 and is now bf16"),
        (2, "the precision in use was float32 and is now bfloat16"),
    ]


def test_consent_holds_for_one_start(train, capsys):
    run = resume(train("run", "run.stop_at=2"), "seed=1", "run.accept_changes=true", "run.stop_at=4")
    resume(run, "seed=2", status=2)
    assert "seed was 1 and is now 2" in capsys.readouterr().err


def test_a_longer_run_shows_its_jump_and_can_go_on_without(train, tmp_path, capsys):
    run = train("run", *AT_PEAK_LR, recipe="dinov2_vitl16")
    resume(run, "run.steps=12", status=2)
    message = capsys.readouterr().err
    assert "the learning rate jumps from" in message and "run.extend=true" in message
    whole = resume(shutil.copytree(run, tmp_path / "whole"), "run.steps=12", "run.extend=true")
    resume(resume(run, "run.steps=12", "run.extend=true", "run.stop_at=9"))
    rates = [record["lr"] for record in records(run / "metrics.jsonl")]
    assert len(rates) == 12 and rates == sorted(rates, reverse=True)
    assert_same(weights(run), weights(whole))


def test_a_run_extended_before_its_end_still_ends_at_the_last_rate(train):
    run = train("run", *AT_PEAK_LR, "run.stop_at=3", recipe="dinov2_vitl16")
    rates = [record["lr"] for record in records(resume(run, "run.steps=30", "run.extend=true") / "metrics.jsonl")]
    assert rates == sorted(rates, reverse=True) and rates[3] == pytest.approx(1e-3, rel=0.01) and rates[-1] < 1e-5


def test_relative_paths_lead_where_they_did(photos, tmp_path, monkeypatch):
    shutil.copytree(photos, tmp_path / "project/photos")
    monkeypatch.chdir(tmp_path / "project")
    resume("run", "recipe=dinov3_vits16", *TOY, "data.path=photos", "run.stop_at=2")
    monkeypatch.chdir(tmp_path)
    assert not changes(resume(Path("project/run")))


def test_relative_paths_of_a_moved_project_start_at_the_working_directory(photos, tmp_path, monkeypatch, capsys):
    shutil.copytree(photos, tmp_path / "project/photos")
    monkeypatch.chdir(tmp_path / "project")
    resume("run", "recipe=dinov3_vits16", *TOY, "data.path=photos", "run.stop_at=2")
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    resume("moved/run", status=2)
    assert "data.path=photos does not exist" in capsys.readouterr().err
    monkeypatch.chdir("moved")
    assert not changes(resume(Path("run")))


def test_an_edit_of_the_users_recipe_is_noticed(photos, tmp_path, capsys):
    (recipe := tmp_path / "recipe/mine.yaml").parent.mkdir()
    recipe.write_text("defaults: [dinov3_vits16, _self_]\nseed: 1")
    overrides = ["--config-dir", str(tmp_path), "recipe=mine", *TOY, f"data.path={photos}"]
    run = resume(tmp_path / "run", *overrides, "run.stop_at=2")
    recipe.write_text(recipe.read_text().replace("1\n", "2\n").replace("seed: 1", "seed: 2"))
    resume(run, *overrides, status=2)
    assert "seed was 1 and is now 2" in capsys.readouterr().err
    recipe.unlink()
    assert saved_steps(resume(run))[-1] == 6


def test_launch_takes_the_last_launchs_cluster(train, overrides_for, capsys):
    run = train("run", "run.stop_at=2")
    LaunchFolder.create(RunFolder(run), load_config(overrides_for("run", "cluster.partition=big")))
    assert main(["launch", "--dry", f"run.dir={run}", "cluster.hours=2"]) == 0
    script = capsys.readouterr().out
    for option in ("partition=big", "time=120"):
        assert f"#SBATCH --{option}\n" in script


def test_replaced_images_are_a_change_and_a_copy_is_none(train, photos, tmp_path, capsys, finished_run):
    data = shutil.copytree(photos, tmp_path / "data")
    run = train("run", f"data.path={data}", "run.stop_at=2")
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.copyfile(data / "red/0.jpg", data / "blue/3.jpg")
    resume(run, status=2)
    assert "replaced under the same names" in capsys.readouterr().err
    assert_same(weights(resume(run, f"data.path={copy}")), weights(finished_run))


def test_another_folder_of_the_same_name_is_a_recorded_change(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "val/red").mkdir(parents=True)
    Image.new("RGB", (20, 20), "red").save(tmp_path / "val/red/0.png")
    other = shutil.copytree(tmp_path / "val", tmp_path / "other/val")
    run = resume(train("run", "eval.val=val", "run.stop_at=1"), f"eval.val={other}", "run.stop_at=2")
    assert changes(run) == [(1, f"eval.val was val and is now {other}")]


def test_students_are_dropped_again_and_take_a_typed_common_value(tmp_path):
    overrides = ["recipe=dinov3_multidistill", "distill.teacher=t", f"run.dir={tmp_path}", "students.vit_l=null"]
    stored = StoredRun(load_config([*overrides, "students.vit_b.model.drop_path=0.2"]))
    for typed, rate in (([], 0.2), (["model.drop_path=0.0"], 0)):
        config = load_config([*overrides, *typed], find_stored=lambda *unused: stored)
        assert "vit_l" not in config.students and student_config(config, "vit_b").model.drop_path == rate


def test_heads_that_were_trained_for_another_teacher_are_refused(train, refusal):
    first, second = (train(name, "run.steps=1", f"seed={seed}") / "backbone" for seed, name in enumerate("ab"))
    run = train("run", f"distill.teacher={first}", "run.steps=1", recipe="dinov3_distill")
    for name in ("checkpoints", "backbone"):
        shutil.rmtree(run / name)
    assert "another teacher" in refusal("run", f"distill.teacher={second}", "run.steps=1", recipe="dinov3_distill")
