"""Distillation into one student or several, and backbones that are not ViTs."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.config.students import share_out_ranks, student_config
from dinotrain.interop.layouts.specs import convnext_spec, resnet_spec
from dinotrain.models.backbone import named_weights
from dinotrain.models.network import build_backbone
from dinotrain.optim.schedules import values_at
from dinotrain.resolve.training import load_config
from tests.support.foreign_models import saved
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, saved_steps, weights
from tests.support.steps import batches_for, lone_state, step_with_gradients
from tests.support.tensors import assert_same, part, randomise
from tests.support.toy import AT_PEAK_LR, TOY_CONVNEXT, toy_config

PEAK = [*AT_PEAK_LR, "schedule.lr.end=null", "model.layer_scale=0.1", "batch.size=10", "batch.micro=5"]
STUDENTS = {"vit_s": ["model.dim=16", "batch.micro=2"], "vit_b": [*TOY_CONVNEXT, "distill.ranks=96", "batch.micro=5"]}


@pytest.mark.slow
def test_students_trained_together_match_each_alone_and_resume_at_a_common_step(train, overrides_for, tmp_path):
    common = *PEAK, f"distill.teacher={train('teacher', *AT_PEAK_LR, 'model.dim=64')}", "checkpoint.every=2"
    own = [f"students.{name}.{word}" for name, overrides in STUDENTS.items() for word in overrides]
    own += ["students.vit_s_plus=null", "students.vit_l=null"]
    command = "-m", "dinotrain", "train", *overrides_for("both", *common, *own, recipe="dinov3_multidistill")
    torchrun(3, *command, "run.stop_at=4")
    shutil.rmtree(tmp_path / "both/vit_b/checkpoints/step_00000004")  # as if killed between the two saves
    shown = torchrun(3, *command)
    assert "vit_s: resuming from step 2" in shown and "vit_b: 2 × cpu" in shown
    for name, overrides in STUDENTS.items():
        alone, together = train(name, *common, *overrides, recipe="dinov3_distill"), tmp_path / "both" / name
        assert np.allclose(losses(together), losses(alone), atol=1e-4, rtol=0) and saved_steps(together)[-1] == 6
        for network in ("student.", "ema."):
            found, wanted = (part(stored_state(run), network) for run in (together, alone))
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
        assert main(["export", f"model={together}", f"out={tmp_path / 'out' / name}"]) == 0
    with pytest.raises(UserError, match="several runs"):
        dinotrain.load_backbone(tmp_path / "both")


def test_ranks_are_shared_out_as_published_or_refused_with_counts_that_work():
    config = load_config(["recipe=dinov3_multidistill", "batch.micro=4"])  # the teacher's
    students = [student_config(config, name) for name in config.students]
    assert [(one.model.dim, one.model.ffn) for one in students] == [
        (384, "mlp"),
        (384, "swiglu"),
        (768, "mlp"),
        (1024, "mlp"),
    ]
    assert share_out_ranks(students, 296) == [48, 48, 80, 120] and share_out_ranks(students, 37) == [6, 6, 10, 15]
    with pytest.raises(UserError, match=r"such as \[4, 5"):
        share_out_ranks(students, 2)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("students.vit_s.crops.local_count=2", "share one teacher pass"),
        ("students.vit_s.batch.micro=7", "multiple of batch.micro=7"),
        ("students.vit_x=null", "there are vit_s"),
        ("students.a/b.model=vit_s", "cannot be called"),
        ("students.vits.seed=0", "there is no student 'vits'"),
    ],
)
def test_a_wrong_student_is_named(word, message):
    with pytest.raises(UserError, match=message):
        load_config(["recipe=dinov3_multidistill", word])


def test_a_released_teacher_first_gets_heads_and_is_then_frozen(overrides_for, tmp_path):
    released = weights(saved("v2 registers", tmp_path / "released"))
    own = [
        word
        for word in overrides_for("run", f"distill.teacher={tmp_path / 'released'}", recipe="dinov2_distill")
        if "patch_size" not in word
    ]
    torchrun(2, "-m", "dinotrain", "train", *own, "distill.head_training.steps=3")
    heads, final = stored_state(tmp_path / "run/teacher_heads", 3), stored_state(tmp_path / "run")
    assert_same(part(final, "frozen_teacher."), part(heads, "ema."))
    assert_same(part(final, "frozen_teacher.backbone."), released)
    assert (
        heads["optimizer.steps.patch_head.prototypes"] == 3
        and dinotrain.load_backbone(tmp_path / "run").spec.patch_size == 8
    )


@torch.no_grad()
def test_a_convnexts_patches_lie_on_its_teachers_grid():
    spec = convnext_spec(3, [1, 1], [4, 8])
    spec.patch_size = 4
    backbone, images = randomise(build_backbone(spec)), torch.randn(2, 3, 32, 16)
    cells = F.interpolate(backbone.feature_map(images, None), (8, 4), mode="bilinear", antialias=True)
    picked = backbone(images, patch_indices=torch.tensor([32 + 4 * 5 + 3])).patches
    torch.testing.assert_close(picked[0], backbone.norm(cells[1, :, 5, 3]))


def test_the_resnet_is_torchvisions_in_training_and_after():
    theirs = torchvision.models.resnet.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1])
    theirs.fc, ours, images = (
        torch.nn.Identity(),
        build_backbone(resnet_spec(3, [1, 1, 1, 1])),
        torch.randn(6, 3, 64, 64),
    )
    ours.load_state_dict({name: theirs.state_dict()[name] for name in named_weights(ours)})
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(images).cls, theirs.train(training)(images), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_batch_norm_spans_the_ranks_and_scoring_leaves_it_alone(train, overrides_for, tmp_path):
    settings = "run.steps=1", "crops.local_count=0", *AT_PEAK_LR, "schedule.freeze.steps=0", "optim.clip=null"
    same_views = "crops.global_area=[1,1]", "crops.flip=0", "colour.jitter=0", "colour.grey=0", "colour.blur=[0,0,0]"
    (data := tmp_path / "squares").mkdir()
    for number in range(8):
        np.save(data / f"{number}.npy", np.random.default_rng(number).integers(0, 256, (8, 8, 3), dtype=np.uint8))
    settings += (*same_views, "colour.solarise=0", f"data.path={data}")
    scored = "eval.train=sample:test", "eval.holdout=0.5", "eval.max_train=8", "eval.max_val=8"
    one = stored_state(train("one", *settings, *scored, "batch.micro=8", recipe="dino_resnet50"))
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *settings, recipe="dino_resnet50"))
    for name, tensor in stored_state(tmp_path / "two").items():
        assert (tensor - one[name]).norm() <= 0.02 * one[name].norm() + 1e-6, name


def test_sgd_is_pytorchs(photos):
    config = toy_config("dino_vits16", *AT_PEAK_LR, "optim.name=sgd", "optim.clip=null", "schedule.freeze.steps=0")
    with lone_state(config) as state:
        weight = state.student.backbone.blocks[0].ffn.up.weight
        twin = torch.nn.Parameter(weight.detach().clone())
        optimizer = torch.optim.SGD([twin], momentum=0.9)
        for step in range(3):
            now = values_at(config, step, 24)
            optimizer.param_groups[0] |= {"lr": now.lr, "weight_decay": now.weight_decay}
            _, gradients = step_with_gradients(state, batches_for(state, photos, step), now)
            twin.grad = gradients["backbone.blocks.0.ffn.up.weight"]
            optimizer.step()
            torch.testing.assert_close(weight, twin, atol=1e-8, rtol=0)
