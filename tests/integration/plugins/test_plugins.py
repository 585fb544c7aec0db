"""Training keeps its promises with users' plug-ins on."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from dinotrain.data.batches import draw_batch
from dinotrain.data.sources.opening import open_data
from dinotrain.optim.schedules import values_at
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder
from tests.support.plugged import EXAMPLES, write_plugin, write_users_file
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, weights
from tests.support.steps import batches_for, lone_state, step_with_gradients
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR, toy_config

KDE = """
@dinotrain.register("kde")
@dataclass
class KernelDensity(dinotrain.Loss):
    concentration: float = 5.0

    def __call__(self, cls, meta):
        unit = torch.nn.functional.normalize(cls, dim=-1)
        return (self.concentration * unit @ unit.mT).logsumexp(-1).mean()
"""
RULES = """
@dinotrain.register("own_adamw")
class AdamW(dinotrain.UpdateRule):
    state_names, elementwise = ("mean", "square"), True

    def __call__(self, weight, grad, state, lr, weight_decay, step):
        mean, square = state["mean"].lerp_(grad, 0.1), state["square"].lerp_(grad * grad, 0.001)
        mean, square = mean / (1 - 0.9**step), square / (1 - 0.999**step)
        return weight * (1 - lr * weight_decay) - lr * mean / (square.sqrt() + 1e-8)

@dinotrain.register("lars")
class Lars(dinotrain.UpdateRule):
    state_names = ("momentum",)

    def __call__(self, weight, grad, state, lr):
        state["momentum"] = 0.9 * state["momentum"] + grad * (weight.norm() + 1e-3) / (grad.norm() + 1e-3)
        weight -= lr * state["momentum"]
"""


@pytest.fixture
def mine(tmp_path, photos):
    return write_users_file(tmp_path, photos)


def terms(run):
    names = ("loss", "ext/", "grad_norm")
    return [value for one in records(run / "metrics.jsonl") for name, value in one.items() if name.startswith(names)]


def test_with_all_on_a_resume_is_exact_and_two_ranks_agree(mine, train, overrides_for, tmp_path):
    every = [*mine, "ext.grouped.weight=0.1", "ext.grouped.group_size=8", "eval.holdout=0.3", "eval.k=3"]
    whole = train("whole", *every)
    train("parts", *every, "run.stop_at=3", "data.workers=2")
    assert main(["train", f"run.dir={tmp_path / 'parts'}", mine[0]]) == 0
    assert losses(tmp_path / "parts") == losses(whole)
    assert_same(stored_state(tmp_path / "parts"), stored_state(whole))
    assert {"student.ext_site.0.weight", "optimizer.ext_momentum.ext_site.0.weight"} <= stored_state(whole).keys()

    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *every))
    assert terms(tmp_path / "two") == pytest.approx(terms(whole), abs=1e-4, rel=1e-4)
    for run in (whole, tmp_path / "two"):
        logged = list(csv.reader((run / "metrics.csv").read_text().splitlines()))
        assert [(int(step), float(value)) for step, name, value in logged if name == "loss"] == losses(run)
    assert main(["export", f"model={whole}", f"out={tmp_path / 'exported'}"]) == 0
    assert_same(weights(tmp_path / "exported"), weights(whole))


def test_a_loss_adds_its_weighted_value_and_moves_the_backbone(train, tmp_path):
    kde = write_plugin(tmp_path, KDE)
    schedule = "ext.kde.weight=0.5", "ext.kde.weight.warmup.share=0.5", "ext.kde.weight.start=0.1"
    common = *AT_PEAK_LR, "model.layer_scale=0.5"
    plain, run = train("plain", *common), train("kde", *common, kde, *schedule)
    first, logged = records(plain / "metrics.jsonl")[0], records(run / "metrics.jsonl")
    assert logged[0]["loss"] == pytest.approx(first["loss"] + 0.1 * logged[0]["ext/kde"])
    assert [one["ext_weight/kde"] for one in logged] == pytest.approx([0.1, 0.3, 0.5, 0.5, 0.5, 0.5])
    assert logged[0]["dino"] == first["dino"] and logged[-1]["dino"] != records(plain / "metrics.jsonl")[-1]["dino"]
    assert main(["report", str(run)]) == 0 and "ext/kde" in (run / "report.html").read_text()


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_head_learns_its_metadata(mine, train, tmp_path, precision):
    table, sites = tmp_path / "slides/table.csv", {"diagnosis": "site", "red": 0, "green": 1, "blue": 2}
    rows = csv.reader(table.read_text().splitlines())
    table.write_text("".join(f"{name},{tint},{sites[tint]}\n" for name, tint, _ in rows))
    colours = "colour.jitter=0", "colour.grey=0", "colour.solarise=0"
    run = train("run", *mine, *colours, "schedule.lr.peak=3e-3", "run.steps=20", f"compute.precision={precision}")
    first, *_, last = records(run / "metrics.jsonl")
    assert first["ext/site"] > 0.9 and last["ext/site"] < 0.3


def test_a_missing_or_changed_plug_in_is_named(train, refusal, tmp_path, capsys):
    kde = write_plugin(tmp_path, KDE + f"\nPath({str(tmp_path / 'ran')!r}).touch()")
    run = train("run", kde, "ext.kde.weight=0.1", "run.stop_at=2")
    (tmp_path / "ran").unlink()
    assert (
        f"'kde' (a Loss), which is missing. A run folder never loads code itself, so add plugins=[{tmp_path}"
        in refusal("run")
    )
    dinotrain.load_backbone(run / "checkpoints/step_00000002")
    assert not (tmp_path / "ran").exists()
    assert "ext.kde.concentration was 5.0 and is now 2.0" in refusal("run", kde, "ext.kde.concentration=2")
    (tmp_path / "plugin.py").write_bytes((tmp_path / "plugin.py").read_bytes().replace(b"\n", b"\r\n"))
    train("run", kde, "run.stop_at=3")
    write_plugin(tmp_path, KDE.replace(".mean()", ".sum()"))
    assert "the code of the plug-in 'kde' has changed" in refusal("run", kde)
    train("run", kde, "run.accept_changes=true", "run.stop_at=4")
    assert "'kde' is turned off" in refusal("run", "ext.kde=null")
    train("run", "ext.kde=null", "run.accept_changes=true")
    assert ["ext/kde" in one for one in records(run / "metrics.jsonl")] == [True] * 4 + [False] * 2
    assert "has changed" in json.dumps(json.loads((run / "run.json").read_text())["changes"])


def test_a_head_may_join_and_leave_a_run_and_go_on_to_the_next_stage(mine, train, tmp_path):
    data, accept = mine[:3], "run.accept_changes=true"
    run = train("run", *data, "run.stop_at=2")
    train("run", *data, "ext.site.weight=1", accept, "run.stop_at=4")
    head = stored_state(run)["ema.ext_site.0.weight"]
    stage = train(
        "next",
        *data,
        "ext.site.weight=1",
        f"init.weights={run}",
        "init.carry=teacher",
        "schedule.lr.peak=0",
        "schedule.lr.end=0",
    )
    assert_same(stored_state(stage)["student.ext_site.0.weight"], head)
    train("run", *data, "ext.site=null", accept)
    assert not any("ext_" in name for name in stored_state(run))


def test_a_transform_is_seeded_by_place_and_keeps_the_gram_crops_aligned(photos):
    turn = f"plugins={EXAMPLES / 'transform.py'}", "ext.turn.probability=1"
    common = f"data.path={photos}", "schedule.gram_weight.peak=1"
    config, plain = toy_config("dinov3_vits16", *common, *turn), toy_config("dinov3_vits16", *common)
    turned, upright = (draw_batch(one, open_data(one), 3, 1) for one in (config, plain))
    turns = []
    for kind in ("global_crops", "gram_crops", "local_crops"):
        pairs = zip(getattr(turned, kind).pixels, getattr(upright, kind).pixels / 255, strict=True)
        errors = torch.tensor([[(new - old.rot90(k, (1, 2))).abs().max() for k in range(4)] for new, old in pairs])
        assert errors.amin(1).max() < 0.02
        turns.append(errors.argmin(1).tolist())
    assert turns[0] == turns[1] and set(turns[0] + turns[2]) == {1, 2, 3}
    assert_same(draw_batch(config, open_data(config), 3, 1).local_crops.pixels, turned.local_crops.pixels)


@pytest.mark.parametrize("scope", ["module", "tensor"])
def test_adamw_as_a_users_rule_is_adamw(train, tmp_path, scope):
    common = *AT_PEAK_LR, "optim.clip=0.5", f"optim.clip_scope={scope}", "model.qkv_bias=none", "model.layer_scale=0.5"
    own = train("own", *common, write_plugin(tmp_path, RULES), "optim.name=own_adamw")
    assert terms(own) == pytest.approx(terms(train("ours", *common)), rel=1e-3)


def test_a_rule_on_whole_tensors_and_an_adapter_agree_on_two_ranks(train, overrides_for, tmp_path):
    plugins = write_plugin(tmp_path, RULES), f"plugins={EXAMPLES / 'model.py'}"
    every = *AT_PEAK_LR, *plugins, "optim.name=lars", "ext.lora.rank=3", "schedule.gram_weight.peak=1"
    one = train("one", *every)
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *every))
    torch.testing.assert_close(stored_state(tmp_path / "two"), stored_state(one), atol=1e-4, rtol=0)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(one), atol=1e-5, rtol=0)


def test_a_rule_changes_nothing_in_a_step_that_is_skipped(photos):
    config = toy_config("dinov3_vits16", *AT_PEAK_LR, f"plugins={EXAMPLES / 'update_rule.py'}", "optim.name=lion")
    with lone_state(config) as state:
        before, batches = {name: one.clone() for name, one in state.tensors().items()}, batches_for(state, photos, 0)
        batches[0].local_crops.fill_(torch.nan)
        assert step_with_gradients(state, batches, values_at(config, 0, 24))[0]["skipped"]
        assert_same(state.tensors(), before)


def test_an_adapter_learns_on_a_frozen_backbone_and_is_merged_on_export(train, refusal, tmp_path):
    base = train("base", *AT_PEAK_LR, "model.qkv_bias=masked_key")
    lora = f"plugins={EXAMPLES / 'model.py'}", "ext.lora.rank=2", f"init.weights={base}", "schedule.momentum.peak=0.5"
    run = train("lora", *AT_PEAK_LR, *lora)
    train("parts", *AT_PEAK_LR, *lora, "run.stop_at=2")
    assert_same(stored_state(train("parts", lora[0])), state := stored_state(run))
    before, after = weights(base), weights(run)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        f"blocks.{number}.attn.qkv.weight" for number in range(2)
    }
    up, down = (state[f"ema.backbone.blocks.0.attn.qkv.{name}.weight"] for name in ("up", "down"))
    assert_same(after["blocks.0.attn.qkv.weight"], before["blocks.0.attn.qkv.weight"] + up @ down)
    with pytest.raises(dinotrain.UserError, match="'lora' has changed the backbone"):
        dinotrain.load_backbone(run / "checkpoints/step_00000006")
    assert "Its networks cannot change" in refusal("lora", "ext.lora=null", "run.accept_changes=true")
    without_export = (EXAMPLES / "model.py").read_text().partition("    def export")[0]
    assert "Define export" in refusal("other", write_plugin(tmp_path, without_export), "ext.lora.rank=2")
    assert not (tmp_path / "other").exists()


def test_the_plan_counts_a_head_and_a_rules_state(mine, overrides_for, capsys):
    def checkpoint_gib(*more):
        assert main(["plan", *overrides_for("run", *mine, "model.dim=1024", "cluster=local", *more)]) == 0
        (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("checkpoint"))
        return float(line.split()[1])

    assert checkpoint_gib("ext.site.sites=100000") - checkpoint_gib() == pytest.approx(3 * 4 * 1025e5 / 2**30, abs=0.02)


def test_a_launch_runs_its_copy_of_the_file(mine, overrides_for, tmp_path):
    config = dinotrain.load_config(*overrides_for("run", *mine))
    command = ["dinotrain.cli", "embed", mine[0]]
    launch = LaunchFolder.create(RunFolder(tmp_path / "run"), config, command)
    (copy,) = launch.config().plugins
    assert copy.startswith(str(launch.code)) and launch.command() == [*command[:2], f"plugins={copy}"]
    assert Path(copy).read_text() == (tmp_path / "mine.py").read_text()


def test_a_logger_that_fails_stops_no_run(train, tmp_path, capsys):
    body = '@dinotrain.register("odd")\nclass Odd(dinotrain.Logger):\n    def log(self, step):\n        1 / (step - 2)'
    run = train("run", write_plugin(tmp_path, body), "ext.odd.enabled=true")
    assert len(losses(run)) == 6
    assert "the logger 'odd' is off for the rest of this job" in (shown := capsys.readouterr().out)
    assert "plugin.py:10: ZeroDivisionError" in shown
    train("run", "ext.odd=null", "run.steps=6")  # it alters no result, so no consent is needed


def test_tensorboard_gets_metrics_and_pictures_across_a_resume(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("run", "log.tensorboard=true", "run.stop_at=3")
    events = EventAccumulator(str((run := train("run")) / "tensorboard")).Reload()
    assert [(one.step, one.value) for one in events.Scalars("loss")] == losses(run)
    assert "pca" in events.Tags()["images"]


def test_a_run_with_an_adapter_says_when_it_opens_older_weights(train, capsys):
    run = train("run", f"plugins={EXAMPLES / 'model.py'}", "ext.lora.rank=2", "checkpoint.snapshot_every=4")
    shutil.rmtree(run / "backbone")
    assert_same(weights(run), weights(run / "snapshots/step_00000004"))
    assert "using step 4, since its newer checkpoint at step 6" in capsys.readouterr().err


def test_the_next_stage_keeps_the_transforms_and_names_a_loss_that_it_leaves(mine, train, refusal, capsys):
    stage = f"init.weights={train('run', *mine)}", "init.carry=everything", "model.layer_scale=0.5"
    assert "which is missing" in refusal("next", *stage)
    train("next", *stage, mine[0])
    shown = capsys.readouterr().out
    assert "plug-ins: lion (UpdateRule), turn (Transform)" in shown and "loss 'site' is not on in this one" in shown


def test_an_edit_of_an_earlier_file_that_may_be_imported_is_noticed(train, refusal, tmp_path):
    files = write_plugin(tmp_path, RULES, "earlier.py"), write_plugin(tmp_path, KDE)
    train("run", *files, "ext.kde.weight=1", "run.stop_at=1")
    write_plugin(tmp_path, RULES + "FACTOR = 2", "earlier.py")
    assert "the code of the plug-in 'kde' has changed" in refusal("run", *files)
