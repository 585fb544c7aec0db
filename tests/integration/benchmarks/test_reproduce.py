"""The experiments on the papers' claims start, score, and go on where they stopped."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

from benchmarks.quality.reproduce.__main__ import main
from benchmarks.quality.reproduce.claims import SCALES
from benchmarks.quality.reproduce.running import Experiments
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.resolve.commands import load_settings
from dinotrain.resolve.training import load_config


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
