"""What follows pretraining: Gram anchoring, high resolution, and going on from released weights."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.network import NetworkSpec
from dinotrain.data.batches import draw_batch
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.ranks import World
from dinotrain.interop.export.runners import with_transformers
from dinotrain.objectives.losses import gram_loss
from dinotrain.optim.schedules import values_at
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.train.infra.memory import MemoryEstimate
from dinotrain.train.infra.parameters import Parameters
from dinotrain.train.step import train_step
from tests.support.foreign_models import saved
from tests.support.official import resumed
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, weights
from tests.support.steps import batches_for
from tests.support.tensors import assert_same, part, relative_error, tokens
from tests.support.toy import AT_PEAK_LR, toy_config

GRAM = ["schedule.gram_weight.peak=1", "gram.start_step=4", "gram.anchor_step=2", "gram.max_refreshes=0"]


@pytest.mark.slow
def test_pretrain_gram_high_resolution_distil_and_export_on_two_ranks(overrides_for, photos, tmp_path, capsys):
    def stage(name, recipe, *more):
        own = (
            f"recipe={recipe}",
            f"data.path={photos}",
            f"run.dir={tmp_path / name}",
            "log.every=1",
            "compute.float8=none",
        )
        torchrun(2, "-m", "dinotrain", "train", *own, "compute.device=cpu", *more)
        return tmp_path / name

    first = overrides_for(
        "first", *AT_PEAK_LR, "run.steps=10", "checkpoint.snapshot_every=2", "checkpoint.keep=1", recipe="dinov3_7b"
    )
    torchrun(2, "-m", "dinotrain", "train", *first)
    first = tmp_path / "first"
    assert RunFolder(first).snapshot_steps() == [2, 4, 6, 8, 10]

    gram = f"init.weights={first}", "run.steps=5", "gram.refresh_every=2", "schedule.lr.peak=0.01"
    assert main(["plan", "recipe=dinov3_7b_gram", "cluster.gpus_per_node=2", *gram]) == 0
    shown = capsys.readouterr().out
    assert "student, optimizer and data position of" in shown and f"{first} at step 2;" in shown
    unbroken = stage("gram", "dinov3_7b_gram", *gram)
    stage("broken", "dinov3_7b_gram", *gram, "run.stop_at=3")
    broken = stage("broken", "dinov3_7b_gram", *gram)
    assert losses(broken) == losses(unbroken) and all("gram" in record for record in records(broken / "metrics.jsonl"))
    assert_same(stored_state(broken), stored_state(unbroken))

    sizes = "crops.sizes=[[16,8,24,1],[24,12,32,1]]", "crops.global_size=16", "crops.local_count=2"
    batch = "batch.size=8", "batch.micro=4", "run.steps=4"
    high = stage("high", "dinov3_7b_highres", f"init.weights={unbroken}", *sizes, *batch, "loss.koleo_group=8")
    assert_same(part(stored_state(high), "gram_teacher.backbone."), weights(unbroken))

    small = "model.dim=16", "model.depth=1", "model.heads=2", "crops.global_size=16", "crops.local_size=8"
    heads = "heads.cls.hidden=8", "heads.patch.hidden=8"
    student = stage("student", "dinov3_distill", f"distill.teacher={high}", *small, *heads, *batch)
    assert main(["export", f"model={student}", f"out={tmp_path / 'out'}"]) == 0
    images = torch.randn(2, 3, 24, 16)
    with torch.no_grad():
        assert (
            relative_error(
                with_transformers(tmp_path / "out")(images), tokens(dinotrain.load_backbone(student), images)
            )
            < 1e-4
        )
    card = (tmp_path / "out/README.md").read_text()
    assert all(f"dinov3_{name}, step" in card for name in ("7b", "7b_gram", "7b_highres", "distill"))


def test_a_stage_that_carries_everything_goes_on_as_if_unbroken(train):
    constant = *AT_PEAK_LR, "schedule.temperature.warmup.steps=0", "schedule.freeze.steps=0"
    whole, first = (
        train(name, *constant, f"run.steps={steps}", "seed=3", recipe="dinov3_7b")
        for name, steps in (("whole", 6), ("first", 4))
    )
    second = train(
        "second", *constant, "run.steps=2", f"init.weights={first}", "init.carry=everything", recipe="dinov3_7b"
    )
    assert_same(stored_state(second), stored_state(whole))


def test_gram_within_a_run_costs_nothing_before_its_start_and_may_be_added_until_then(train, refusal, photos):
    plain = train("plain", *AT_PEAK_LR, "checkpoint.snapshot_every=2", "run.stop_at=4")
    run = train("run", *AT_PEAK_LR, *GRAM, "checkpoint.every=1", "checkpoint.keep=null")
    assert_same(stored_state(run, 4), stored_state(plain))
    assert_same(part(stored_state(run), "gram_teacher.backbone."), weights(run / "checkpoints/step_00000002"))
    assert ["gram" in record for record in records(run / "metrics.jsonl")] == [False] * 4 + [True] * 2
    config, source = toy_config("dinov3_vits16", *GRAM), open_source(str(photos), "data.path")
    assert draw_batch(config, source, 3, 0).gram_crops is None
    assert draw_batch(config, source, 4, 0).gram_crops.pixels.shape[-1] == 32

    assert "gram.start_step=4 or later" in refusal("plain", *AT_PEAK_LR, GRAM[0])
    assert "has kept (2, 4)" in refusal("plain", *AT_PEAK_LR, *GRAM, "gram.anchor_step=3")
    assert_same(stored_state(train("plain", *AT_PEAK_LR, *GRAM)), stored_state(run))


def test_the_summed_gram_loss_is_the_squared_frobenius_norm():
    patches, anchor = torch.nn.functional.normalize(torch.randn(2, 3, 9, 5), dim=-1)
    wanted = torch.linalg.matrix_norm(patches @ patches.mT - anchor @ anchor.mT).square().mean()
    torch.testing.assert_close(gram_loss(patches, anchor, "sum"), wanted)


def test_the_mix_of_sizes_has_the_published_shares():
    config = load_config(["recipe=dinov3_7b_highres"])
    drawn = Counter(
        (one.crops.global_size, one.crops.local_size, one.gram_size)
        for one in (config_at(config, step) for step in range(3000))
    )
    wanted = {
        (512, 112, 768): 0.3,
        (768, 112, 1152): 0.3,
        (768, 168, 1152): 0.3,
        (768, 224, 1152): 0.05,
        (768, 336, 1152): 0.05,
    }
    assert {sizes: count / 3000 for sizes, count in drawn.items()} == pytest.approx(wanted, abs=0.025)


def test_a_high_resolution_stage_resizes_the_table_and_keeps_the_heads(train):
    first = train("first", *AT_PEAK_LR, recipe="dinov2_vitg14")
    still = "crops.global_size=28", "schedule.lr.peak=0", "schedule.lr.end=0", "run.steps=1"
    second = train("second", f"init.weights={first}", *still, recipe="dinov2_vitg14_highres")
    before, after, images = dinotrain.load_backbone(first), dinotrain.load_backbone(second), torch.randn(2, 3, 28, 28)
    assert len(after.position_table) == 1 + 7 * 7
    torch.testing.assert_close(tokens(after, images), tokens(before, images))
    assert_same(part(stored_state(second), "student.cls_head."), part(stored_state(first), "ema.cls_head."))


@pytest.fixture
def adapt(photos, tmp_path):
    def run(name, *more):
        own = (
            f"init.weights={tmp_path / 'released'}",
            f"data.path={photos}",
            f"run.dir={tmp_path / name}",
            "log.every=1",
            "schedule.backbone_freeze.share=0.5",
            "schedule.lr={peak:2e-5,end:null}",
        )
        heads = "heads.cls={hidden:8,prototypes:20}", "heads.patch={hidden:8,prototypes:20}", "compute.device=cpu"
        assert (
            main(
                ["train", "recipe=continue", *own, *heads, "batch.size=8", "run.steps=4", "crops.global_size=32", *more]
            )
            == 0
        )
        return tmp_path / name

    return run


@pytest.mark.parametrize("kind", ["v1", "v2 registers", "v3 gated", "convnext", "resnet"])
def test_continue_takes_the_sources_architecture_and_can_warm_the_heads_first(adapt, tmp_path, kind):
    released = weights(saved(kind, tmp_path / "released"))
    frozen = stored_state(adapt("run", "run.stop_at=2", "crops.local_count=1"))
    assert_same({name: frozen[f"student.backbone.{name}"] for name in released}, released)
    norm = "bn1.weight" if kind == "resnet" else "norm.weight"
    assert frozen[f"optimizer.steps.backbone.{norm}"] == 0 and frozen["optimizer.steps.cls_head.prototypes"] == 2
    shutil.rmtree(tmp_path / "released")
    run = adapt("run", "crops.local_count=1")
    assert [record["lr"] for record in records(run / "metrics.jsonl")] == [5e-4, 5e-4, 2e-5, 2e-5]
    assert not torch.equal(weights(run)[norm], released[norm])
    assert newest_listed(RunFolder(run)).lineage == [("released", 0, "start", None)]


@pytest.mark.parametrize("channels", [1, 2, 7])
def test_another_number_of_channels_keeps_the_response_to_grey(adapt, tmp_path, channels):
    released = dinotrain.load_backbone(saved("v3", tmp_path / "released"))
    (data := tmp_path / "bands").mkdir()
    np.save(data / "a.npy", torch.rand(20, 20, channels).numpy())
    stats = (
        f"model.channels={channels}",
        f"data.mean={[0] * channels}",
        f"data.std={[1] * channels}",
        f"data.path={data}",
    )
    adapted, grey = dinotrain.load_backbone(adapt("run", *stats, "run.stop_at=1")), torch.randn(2, 1, 16, 16)
    torch.testing.assert_close(adapted(grey.expand(-1, channels, -1, -1)), released(grey.expand(-1, 3, -1, -1)))


def test_a_fall_of_the_score_is_warned_of_and_the_start_can_be_the_gram_teacher(adapt, tmp_path):
    released = weights(saved("v3", tmp_path / "released"))
    wrecking = (
        "schedule.lr.peak=30",
        "schedule.momentum.peak=0",
        "eval.holdout=0.5",
        "data.path=sample:test",
        "eval.max_train=300",
        "eval.max_val=200",
    )
    run = adapt("run", *wrecking, "schedule.gram_weight.peak=1", "crops.local_size=16", "run.steps=8")
    assert "warning: verdict against the starting weights at 32 px: worse" in (run / "train.log").read_text()
    assert_same(part(stored_state(run), "gram_teacher.backbone."), released)


def test_other_starting_weights_are_not_taken_for_a_resume_and_the_range_is_inherited(train, refusal):
    first, second = (train(name, "run.steps=1", "data.unit_range=false") for name in ("first", "second"))
    run = train("run", f"init.weights={first / 'backbone'}", "run.stop_at=1")
    assert newest_listed(RunFolder(run)).config.data.unit_range is False
    assert "init.weights was" in refusal("run", f"init.weights={second}")


def test_features_are_matched_without_heads_on_any_number_of_ranks(train, refusal, overrides_for, photos, tmp_path):
    teacher = train("teacher", "run.steps=1", "model.layer_scale=0.5", "model.dim=48")
    own = f"distill.teacher={teacher / 'backbone'}", "crops.local_count=0", *AT_PEAK_LR
    own += "heads.cls.bottleneck=48", "heads.patch.bottleneck=48"  # in place of the toy's
    whole = train("whole", *own, recipe="distill_features")
    train("parts", *own, "run.stop_at=3", recipe="distill_features")
    assert_same(stored_state(train("parts", *own, recipe="distill_features")), stored_state(whole))
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *own, recipe="distill_features"))
    assert np.allclose(losses(tmp_path / "two"), losses(whole), atol=1e-5) and not (whole / "teacher_heads").exists()

    state, _ = resumed(whole)
    (batch, _), frozen = (batches := batches_for(state, photos, 0)), dinotrain.load_backbone(teacher)
    crops = torch.cat([one.global_crops for one in batches])
    (cls, patches), wanted = state.student.features(crops), frozen(crops)
    heads = state.student.cls_head(cls)[0] - wanted.cls, state.student.patch_head(patches)[0] - wanted.patches
    errors = [float(error.detach().square().mean()) for error in heads]
    terms = train_step(state, batches, values_at(state.config, 0, 24))
    assert [float(terms[name]) for name in ("match_cls", "match_patches")] == pytest.approx(errors, rel=1e-5)
    assert batch.local_crops is None
    train("next", f"init.weights={whole}", "run.steps=1", recipe="continue")
    assert "init.carry=backbone" in refusal("high", f"init.weights={whole}", recipe="highres")


def test_the_stages_for_any_size_follow_their_model_and_fit_24_gib(train, photos, tmp_path):
    start = train("start", "run.steps=2", "checkpoint.snapshot_every=1")
    for recipe, more in {"gram": [], "highres": ["crops.global_size=32", "gram.crop_size=48", "batch.size=8"]}.items():
        overrides = (
            f"recipe={recipe}",
            f"init.weights={start}",
            f"data.path={photos}",
            "run.steps=1",
            "crops.local_size=8",
        )
        assert main(["train", *overrides, *more, f"run.dir={tmp_path / recipe}"]) == 0
    assert dinotrain.load_backbone(tmp_path / "highres").image_size == 32
    tiny = Parameters.of_student(load_config(["recipe=distill", "model=vit_ti"]))
    assert tiny.heads < tiny.backbone
    teacher = load_config(["recipe=dinov3_vitl16"])
    for recipe in ("gram", "highres", "distill", "distill_features"):
        config = resolve_lengths(
            load_config([f"recipe={recipe}", "model=vit_b", *["batch.micro=32"] * (recipe == "gram")]), 10**6
        )
        frozen = NetworkSpec(teacher.model, teacher.heads) if "distill" in recipe else None
        need = MemoryEstimate(config, World(), GpuInfo("RTX 4090", (8, 9)), frozen)
        assert sum(need.memory().values()) < 20 << 30, recipe
