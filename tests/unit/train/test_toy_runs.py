"""Whole runs at toy size: each recipe, a resume, and two ranks. The integration tests go into detail."""

import pytest
import yaml

from dinotrain.config.groups import group_options
from dinotrain.resolve.training import load_config
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR


@pytest.mark.parametrize("recipe", sorted(set(group_options("recipe")) - {"dinov3_multidistill"}))
def test_every_recipe_trains_at_toy_size(train, refusal, recipe):
    overrides = ["run.steps=2", "checkpoint.snapshot_every=1"]
    own = {
        "highres": ["gram.crop_size=32"],
        "distill_features": ["crops.local_count=0", "heads.patch.bottleneck=32", "heads.cls.bottleneck=32"],
    }.get(recipe, [])
    for key in load_config([f"recipe={recipe}"]).run.needs:
        if recipe == "dinov3_7b_highres":
            overrides.append("loss.koleo_group=8")
        assert f"needs {key}=" in refusal("run", *overrides, *own, recipe=recipe)
        earlier = train("earlier", *overrides, recipe="dinov3_7b" if "v3" in recipe else "dinov2_vitg14")
        overrides.append(f"{key}={earlier}")
    run = train("run", *overrides, *own, recipe=recipe)
    assert [step for step, _ in losses(run)] == [1, 2]
    assert yaml.safe_load((run / "config.yaml").read_text())["name"] == recipe


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("ibot_vits16", ["schedule.freeze.steps=4"]),
        ("dinov3_7b", ["schedule.gram_weight.peak=1", "gram.refresh_every=2", "gram.max_refreshes=1"]),
        ("dinov2_vitl16", ["compute.precision=bf16"]),
    ],
    ids=["across-the-freeze", "after-a-gram-refresh", "bf16"],
)
def test_a_resumed_run_is_bit_identical(train, recipe, overrides):
    unbroken = train("unbroken", *AT_PEAK_LR, *overrides, recipe=recipe)
    train("broken", *AT_PEAK_LR, *overrides, "run.stop_at=3", recipe=recipe)
    broken = train("broken", *AT_PEAK_LR, *overrides, "eval.holdout=0.25", "eval.every=1", recipe=recipe)
    assert losses(broken) == losses(unbroken)
    assert_same(weights(broken), weights(unbroken))


def test_two_ranks_train_as_one_does(overrides_for, finished_run, tmp_path):
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("run"))
    found = dict(losses(tmp_path / "run"))
    assert found == pytest.approx(dict(losses(finished_run)), abs=1e-4)
