"""Replays the recorded steps of the official trainers, and compares the results."""

import os
from pathlib import Path

import pytest
import torch

from dinotrain.optim.schedules import values_at
from tests.support.paths import ROOT
from tests.support.steps import lone_state, step_with_gradients
from tests.support.tensors import relative_error

VECTORS = Path(os.environ.get("DINOTRAIN_VECTORS") or ROOT / "tests/vectors")
CASES = sorted(VECTORS.glob("*.json"))
LOSS, FEATURES, GRADIENTS, STUDENT, TEACHER, CENTRES = 5e-5, 5e-5, 2e-4, 1e-4, 2e-5, 1e-6
SCHEDULED = {
    "lr": "lr",
    "weight_decay": "weight_decay",
    "teacher_momentum": "momentum",
    "teacher_temp": "temperature",
    "teacher_patch_temp": "patch_temperature",
    "last_layer_frozen": "prototypes_frozen",
    "local_weight": "local_weight",
    "gram_weight": "gram_weight",
}


def replay(case, device):
    compute = case.config.compute
    compute.device, compute.precision, compute.compile = device, "float32", False
    compute.loss_chunk_mib = 0.004  # several chunks, as in a real run
    with lone_state(case.config, case.frozen_teacher) as state:
        kept = "ema" if state.distils else "teacher"
        networks = {"student": state.student, "teacher": state.teacher, kept: state.ema}
        for role, network in {**networks, "gram_teacher": state.gram_teacher}.items():
            if network:
                missing, unused = network.load_state_dict(case.weights(f"init.{role}."), strict=False)
                assert not unused and set(missing) <= ({"backbone.mask_token"} if role != "student" else set())
        for head, centre in state.centres.items():
            centre.copy_(case.centres("init")[head])

        check_features(case, state, case.batch(1, device))
        for number, recorded in enumerate(case.settings["steps"], start=1):
            check_step(case, state, number, recorded)
        check_weights(case, state.student, "final.student.", STUDENT)
        check_weights(case, state.ema, f"final.{kept}.", TEACHER)


@torch.no_grad()
def check_features(case, state, batch):
    hidden = batch.masks.mask if batch.masks and not state.distils else None
    student = state.student.backbone(batch.global_crops, batch.local_crops, hidden)
    assert_within(student.cls, case.tensors["step1.student_cls"], FEATURES, "student_cls")
    assert_within(
        state.teacher.features(batch.global_crops).cls, case.tensors["step1.teacher_cls"], FEATURES, "teacher_cls"
    )


def check_step(case, state, number, recorded):
    now = values_at(case.config, number - 1, case.images)
    for theirs, ours in SCHEDULED.items():
        if theirs in recorded:
            assert getattr(now, ours) == pytest.approx(recorded[theirs], rel=1e-9), theirs

    results, own = step_with_gradients(state, [case.batch(number, state.runtime.device)], now)
    for name, value in recorded["loss"].items():
        assert float(results["loss" if name == "total" else name]) == pytest.approx(value, abs=LOSS), (number, name)
    if number == 1:
        gradients = case.weights("step1.grad.")
        for name, weight in state.student.named_parameters():
            found = own.get(name, torch.zeros(weight.shape))
            assert relative_error(found, gradients.pop(name)) <= GRADIENTS, name
        assert not gradients

    for theirs, ours in {"backbone": "backbone", "dino_head": "cls_head", "ibot_head": "patch_head"}.items():
        if theirs in recorded["grad_norm"]:
            assert float(results[f"grad_norm_{ours}"]) == pytest.approx(recorded["grad_norm"][theirs], rel=GRADIENTS)
    for head, centre in case.centres("step1" if number == 1 else "final").items():
        assert_within(state.centres[head], centre, CENTRES, f"{head} centre")


def check_weights(case, network, prefix, limit):
    spec, found = case.config.model, network.state_dict()
    for name, wanted in case.weights(prefix).items():
        compared = torch.ones(len(wanted), dtype=torch.bool)
        if name.endswith("qkv.bias") and spec.qkv_bias == "full" and spec.position == "table":
            # Softmax ignores the key bias, so its gradient is rounding noise, which Adam turns into full steps.
            compared[spec.dim : 2 * spec.dim] = False
        assert_within(found.pop(name).cpu()[compared], wanted[compared], limit, prefix + name)
    assert set(found) <= {"backbone.mask_token"}


def assert_within(found, wanted, limit, what):
    torch.testing.assert_close(found.cpu(), wanted, atol=limit, rtol=0, msg=lambda text: f"{what}: {text}")
