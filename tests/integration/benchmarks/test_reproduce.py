"""The experiments on the papers' claims start, score, and go on where they stopped."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

import dinotrain
from benchmarks.quality.adapting import baseline
from benchmarks.quality.adapting.claim import WEIGHTS
from benchmarks.quality.adapting.running import Adaptations
from benchmarks.quality.adapting.sets import SETS
from benchmarks.quality.adapting.summary import summarise
from benchmarks.quality.reproduce.__main__ import main
from benchmarks.quality.reproduce.claims import SCALES
from benchmarks.quality.reproduce.running import Experiments
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.resolve.commands import load_settings
from dinotrain.resolve.training import load_config
from tests.support.paths import ROOT


@pytest.mark.parametrize("scale", SCALES)
def test_every_command_has_valid_settings(scale, capsys):
    main(["--dry", f"--scale={scale}", "--seeds=1", "--data=d", "--dense=e", "--pool=p"])
    lines = [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines()]
    assert sum(name != "eval" for name, *_ in lines) == len(SCALES[scale].runs)
    for name, *arguments in lines:
        if name != "train":
            load_settings(EvalSettings if name == "eval" else CurateSettings, arguments)
        elif "distill.loss=features" not in arguments:  # its heads' width comes from the teacher's files
            if "gram.crop_size=28" in arguments:  # these would come from the run that it starts from
                arguments += ["model.patch_size=7", "crops.global_size=28", "crops.local_size=14"]
            load_config(arguments)


@pytest.mark.slow
def test_a_pair_runs_for_a_few_steps_and_is_not_run_again(photos, tmp_path, capsys):
    shutil.copytree(photos, tmp_path / "train", ignore=shutil.ignore_patterns("[0-2].jpg"))
    shutil.copytree(photos, tmp_path / "val", ignore=shutil.ignore_patterns("[3-7].jpg"))
    places = f"--data={tmp_path}", f"--work={tmp_path / 'work'}", f"--results={tmp_path / 'results'}"
    arguments = ["curation", "--seeds=1", *places, "--pool=sample:test", "run.steps=3"]
    main(arguments)
    stored = json.loads((tmp_path / "results/on_curated-1.json").read_text())
    assert f"| on_curated | {stored['figures']['balanced_knn']:.4g} |" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "results/summary.html").read_text() and "run.steps=3" in stored["commands"][0]
    shutil.rmtree(tmp_path / "work")
    main(arguments)
    assert "dinotrain" not in capsys.readouterr().out


def test_figures_are_not_reused_for_another_teacher_or_other_images(tmp_path):
    scale = SCALES["cpu"]
    first = Experiments(scale, {}, tmp_path, tmp_path, [])
    (tmp_path / "matched-1.json").write_text(json.dumps(first.origin("matched", 1)))
    longer = scale.runs["teacher"]._replace(command=f"{scale.runs['teacher'].command} run.steps=8000")
    assert first.stored("matched", 1)
    assert not replace(first, scale=scale._replace(runs=scale.runs | {"teacher": longer})).stored("matched", 1)
    assert not replace(first, own_data=["images=mine"]).stored("matched", 1)
    (tmp_path / "teacher").mkdir()
    (tmp_path / "teacher/reproduced.txt").write_text(longer.command)
    with pytest.raises(SystemExit, match="other settings"):
        first.make("matched", 1)


def test_the_claim_on_adapting_needs_no_labels_and_has_valid_settings(tmp_path, capsys):
    (tmp_path / "cells").mkdir()
    main(["adapt", "--dry", "--seeds=1", f"--sets={tmp_path}"])
    lines = [shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines() if "/cells/unlabelled" in line]
    first, *trainings = lines
    assert first[0].endswith("baseline") and len(trainings) == 2
    for _, _, _, conf, *overrides in trainings:
        assert load_config([*overrides, "model.patch_size=14"], conf).crops.global_size == 112


def test_the_stored_results_on_adapting_give_the_stored_summary():
    results = ROOT / "benchmarks/results/reproduce/adapt-test"
    adaptations = Adaptations(WEIGHTS, results, "test", results, results)
    assert summarise(adaptations, list(SETS), [1, 2, 3]) == (results / "summary.md").read_text()


@pytest.mark.slow
def test_the_baseline_trains_only_the_last_blocks_and_the_norm(model, photos, tmp_path):
    images = tmp_path / "images"
    images.mkdir()
    for number, file in enumerate(sorted(photos.glob("*/*.jpg"))):
        shutil.copy(file, images / f"{number}.jpg")
    backbone = dinotrain.load_backbone(model)
    before = {name: weight.clone() for name, weight in backbone.named_parameters()}
    baseline.train(backbone, images, seed=0, steps=30)
    changed = [name for name, weight in backbone.named_parameters() if not weight.equal(before[name])]
    assert {name.rpartition(".")[0][:8] for name in changed} == {"blocks.2", "blocks.3", "norm"}
