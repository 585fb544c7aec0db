"""Values that are not finite, collapse, memory that runs out, and Weights & Biases."""

import json
import math

import pytest
import torch

from benchmarks.quality.soak import stored_state
from dinotrain.kernels.prototypes import Chunking
from dinotrain.objectives.diagnostics import feature_rank, target_diagnostics
from dinotrain.objectives.targets import teacher_rows
from dinotrain.train.trainer import Trainer
from tests.support.faulty_rank import with_faults
from tests.support.processes import torchrun
from tests.support.run_outputs import alerts, losses, records, saved_steps, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR


def test_a_value_that_is_not_finite_on_one_rank_changes_nothing_anywhere(overrides_for, tmp_path):
    settings = [*AT_PEAK_LR, "run.steps=7", "checkpoint.every=1", "checkpoint.keep=null", "loss.targets=centering"]
    settings += ["schedule.gram_weight.peak=1", "gram.refresh_every=2"]
    shown = torchrun(
        2, "-m", "tests.support.faulty_rank", "crops,teacher,gradient", "2,4,6", *overrides_for("run", *settings)
    )
    run = tmp_path / "run"
    for step, named in {2: "dino", 4: "ibot", 6: "grad_norm_backbone"}.items():
        assert f"warning: {named} not finite at step {step}; the update was skipped" in shown
        before, after, later = (stored_state(run, number) for number in (step - 1, step, step + 1))
        assert_same(after, before)
        for name in ("student.backbone.cls_token", "ema.backbone.cls_token", "centre.patch"):
            assert not torch.equal(later[name], after[name]) and later[name].isfinite().all()
    lines = (run / "metrics.jsonl").read_text()
    assert "NaN" not in lines and "Infinity" not in lines
    assert [record["skipped"] for record in records(run / "metrics.jsonl")] == [0, 1, 0, 1, 0, 1, 0]


def test_several_in_a_row_stop_the_run_however_seldom_it_logs(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(Trainer, "_take_step", with_faults(dict.fromkeys([2, 3, 5, 6, 7], "crops")))
    message = refusal("run", "run.steps=500", "log.every=400", "checkpoint.every=4", "health.max_skips=3")
    assert "diverged: dino not finite at step 7" in message
    assert saved_steps(tmp_path / "run") == [4]


@pytest.mark.parametrize(
    ("bottleneck", "entropy", "information", "use"),
    [
        (torch.zeros(8, 4), math.log(4), 0, 0.25),
        (torch.eye(4)[[0] * 8], 0, 0, 0.25),
        (torch.eye(4).repeat(2, 1), 0, math.log(4), 1),
    ],
    ids=["uniform", "one-prototype", "healthy"],
)
def test_diagnostics_of_the_targets(bottleneck, entropy, information, use):
    padded, real = torch.cat([bottleneck, torch.randn(3, 4)]), torch.arange(11) < 8
    rows = teacher_rows(padded[None], torch.eye(4), real)
    diagnostics = target_diagnostics([rows], torch.tensor(0.01), torch.zeros(4), Chunking(chunk_bytes=48))
    assert list(map(float, diagnostics.values())) == pytest.approx([entropy, information, use], abs=1e-5)


def test_feature_rank_counts_directions():
    directions = torch.linalg.qr(torch.randn(16, 16))[0][:5]
    assert float(feature_rank(torch.cat([directions, -directions]) + 7)) == pytest.approx(5, abs=1e-3)
    assert float(feature_rank(torch.ones(6, 16))) == 0


def test_collapse_is_named_by_head_but_not_during_the_warm_up(train, capsys):
    flat = "schedule.patch_temperature.peak=100", "health.collapse_steps=2", "model.layer_scale=1", "run.steps=8"
    train("early", *flat, "schedule.lr.warmup.steps=7")
    assert "collapsed" not in capsys.readouterr().out
    run = train("late", *flat, "schedule.lr.warmup.steps=2", "schedule.temperature.peak=0.01")
    shown = capsys.readouterr().out
    assert shown.count("collapsed") == 1 and "the patch head has collapsed: since step 3" in shown
    last = records(run / "metrics.jsonl")[-1]
    assert last["teacher_entropy_patch"] == pytest.approx(math.log(50), abs=1e-3)
    assert last["feature_rank"] > 1 and 0 < last["prototype_use_cls"] <= 1


def test_how_often_diagnostics_are_taken_does_not_alter_the_run(train):
    assert_same(weights(train("often", *AT_PEAK_LR)), weights(train("seldom", *AT_PEAK_LR, "log.every=5")))


def test_out_of_memory_lists_what_keeps_the_result_first(refusal):
    message = refusal("run", f"heads.cls.prototypes={2**24}", f"heads.cls.bottleneck={2**16}")
    assert "ran out of memory" in message
    assert message.index("compute.recompute=full") < message.index("These alter it: batch.micro=2")


def test_wandb_has_one_run_across_restarts(train, offline_wandb):
    train("run", "wandb.project=tests", "run.stop_at=3", "cluster.environment.KEY=hunter2")
    run = train("run", "wandb.project=tests", "wandb.mode=offline", "cluster.environment.KEY=hunter2")
    logs = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{(run / 'wandb_id.txt').read_text()}.wandb"}
    sent = b"".join(path.read_bytes() for path in logs)
    assert sum(json.dumps(loss).encode() in sent for _, loss in losses(run)) >= 5  # a block's end may split one
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_collapse_and_failure_raise_alerts(refusal, offline_wandb, monkeypatch, tmp_path):
    monkeypatch.setattr(Trainer, "_take_step", with_faults({5: "crops"}))
    flat = "schedule.patch_temperature.peak=100", "health.collapse_steps=1", "schedule.lr.warmup.steps=1"
    refusal("run", *flat, "health.max_skips=1", "wandb.project=tests")
    sent = alerts(tmp_path / "run")
    assert "head has collapsed" in sent["Collapse"] and "the run diverged" in sent["Run failed"]


def test_a_failure_of_wandb_does_not_stop_training(train, offline_wandb, capsys):
    assert len(losses(train("run", "wandb.project=no/slashes"))) == 6
    assert "Weights & Biases is off" in capsys.readouterr().out


def test_wandb_is_opt_in(train):
    assert not list(train("run", "run.steps=1").glob("wandb*"))
