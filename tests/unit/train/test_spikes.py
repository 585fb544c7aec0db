"""Finite spikes, and the way back from them."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

from dinotrain.cli.entry import main
from dinotrain.config.schema.operation import CheckpointConfig
from dinotrain.config.schema.schedule import Duration
from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.order import stream_indices
from dinotrain.runs.folder import RunFolder
from dinotrain.train.monitor.spikes import Spikes
from dinotrain.train.trainer import Trainer
from tests.support.run_outputs import losses, saved_steps

STEPS, BAD_STEP = 40, 27


def flagged(values, name="loss", config=None):
    spikes = Spikes(config or Config())
    return [step for step, value in enumerate(values, 1) if spikes.judge(step, {name: value})]


@pytest.mark.parametrize("seed", range(5))
def test_noise_drift_and_steps_of_two_kinds_are_no_spikes(seed):
    rng = np.random.default_rng(seed)
    kinds = np.arange(3000) % 10 == seed
    assert not flagged(np.linspace(8, 12, 3000) + 0.1 * rng.normal(size=3000) + 1.5 * kinds)
    assert not flagged(
        np.geomspace(0.01, 10, 3000) * rng.lognormal(0, 0.25, 3000) * (1 + 4 * kinds), "grad_norm_backbone"
    )


def test_a_spike_is_flagged_once_and_hides_no_later_one():
    values = 10 + 0.05 * np.random.default_rng(0).normal(size=400)
    values[[100, 101, 102, 110]] += [3, 5, 2, 2]
    values[200:] += 4  # a new level
    values[300] += 2
    assert flagged(values) == [101, 111, 201, 301]


def test_a_planned_new_phase_is_no_spike():
    config, values = Config(), [1.0] * 50 + [10.0] * 50
    assert flagged(values, "grad_norm_cls_head", config) == [51]
    config.schedule.freeze = Duration(50)
    assert not flagged(values, "grad_norm_cls_head", config)


def test_only_the_newest_marked_checkpoints_stay(tmp_path):
    folder = RunFolder(tmp_path)
    for step in range(1, 7):
        folder.checkpoint_path(step).mkdir(parents=True)
    for step in (1, 2, 4):
        folder.mark_before_spike(step)
    folder.prune(CheckpointConfig(keep=1, keep_spikes=2))
    assert folder.checkpoint_steps() == [2, 4, 6]


@pytest.fixture
def one_bad_image(tmp_path, monkeypatch):
    """A folder in which the run meets a white image at BAD_STEP, and a student whose gradient that image blows up."""
    (folder := tmp_path / "images").mkdir()
    rng, count = np.random.default_rng(0), 4 * (STEPS + 1)
    for number in range(count):
        Image.fromarray(rng.integers(0, 200, (4, 4, 3), np.uint8)).resize((20, 20)).save(folder / f"{number:03}.png")
    Image.new("RGB", (20, 20), "white").save(folder / f"{stream_indices(0, count, 4 * BAD_STEP - 1, 1)[0]:03}.png")
    take_step = Trainer._take_step

    def sensitive_step(trainer, step, raws, *arguments, **keywords):
        factor = 1000 if raws[0].global_crops.pixels.flatten(1).eq(255).all(1).any() else 1
        with trainer.state.student.backbone.cls_token.register_hook(lambda gradient: factor * gradient):
            return take_step(trainer, step, raws, *arguments, **keywords)

    monkeypatch.setattr(Trainer, "_take_step", sensitive_step)
    return folder


def test_a_spike_keeps_the_checkpoint_before_it_and_the_fork_it_names_avoids_it(train, one_bad_image, tmp_path, capsys):
    settings = f"data.path={one_bad_image}", "batch.size=4", f"run.steps={STEPS}", "checkpoint.every=5"
    parent = train("parent", *settings, "checkpoint.keep=1")
    ((step, remedy),) = re.findall(
        r"warning: spike at step (\d+): grad_norm_backbone .* with (.*) avoids", capsys.readouterr().out
    )
    assert int(step) == BAD_STEP and saved_steps(parent) == [25, STEPS]

    assert main(["train", shlex.split(remedy)[0], f"run.dir={tmp_path / 'replay'}", "run.stop_at=28"]) == 0
    assert f"spike at step {BAD_STEP}" in capsys.readouterr().out
    command = ["train", *shlex.split(remedy), f"run.dir={tmp_path / 'fork'}"]
    assert main([*command, "run.stop_at=26"]) == main([*command, "run.stop_at=30"]) == main(command) == 0
    assert "warning: spike" not in capsys.readouterr().out
    assert losses(tmp_path / "fork")[: BAD_STEP - 1] == losses(parent)[: BAD_STEP - 1]
