"""Training in float8 with every kernel on: on one rank and on two, across a resume, and through an outlier."""

from dataclasses import replace
from multiprocessing import Pipe

import pytest
import torch

from dinotrain.distributed.ranks import World
from dinotrain.kernels.scaled import scale_rows
from dinotrain.optim.schedules import values_at
from dinotrain.train.infra.kernel_selection.child import run_check
from dinotrain.train.infra.kernel_selection.messages import CheckRequest
from dinotrain.train.infra.kernel_selection.workloads import WorkloadShapes
from dinotrain.train.infra.runtime import choose_runtime, find_gpu
from tests.support.plain_step import BF16, FLOAT8_LIMIT, worst_error
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, weights
from tests.support.steps import batches_for, lone_state, step_with_gradients
from tests.support.tensors import TRITON_DEVICES, assert_same
from tests.support.toy import AT_PEAK_LR, toy_config

FLOAT8 = "compute.float8=rowwise", "compute.kernels=[norm,rope,float8,adamw]"
SETTINGS = *AT_PEAK_LR, BF16, "model.layer_scale=0.5", "model.drop_path=0.3", "model.ffn_align=16"
SMALL = "batch.size=4", "batch.micro=2", "run.steps=3"
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        # The weights are gathered again for the backward pass, and the blocks are computed again from them.
        ["model.ffn=swiglu", "compute.keep_weights_mib=0", "compute.recompute=full"],
    ],
    ids=["kept", "gathered again"],
)
def test_one_rank_and_two_agree_and_a_resume_gives_the_same_bits(overrides_for, tmp_path, overrides):
    def train(ranks, name, *more):
        settings = overrides_for(name, *SETTINGS, *FLOAT8, *SMALL, *overrides, *more)
        torchrun(ranks, "-m", "tests.support.gpu_rounding", "train", *settings)
        return tmp_path / name

    one, two = train(1, "one"), train(2, "two")
    assert "kernels: norm, rope, float8, adamw" in (two / "train.log").read_text()
    assert losses(two)[0] == pytest.approx(losses(one)[0], abs=1e-5)  # The first step has the same float8 weights.
    torch.testing.assert_close(losses(two), losses(one), atol=0.02, rtol=0)
    first_norms = (records(run / "metrics.jsonl")[0]["grad_norm_backbone"] for run in (one, two))
    assert next(first_norms) == pytest.approx(next(first_norms), rel=1e-3)

    train(2, "resumed", "run.stop_at=2")
    resumed = train(2, "resumed")
    assert losses(resumed) == losses(two)
    assert_same(weights(resumed), weights(two))


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "scaling", [FLOAT8, ("compute.float8=tensorwise", "compute.float8_all_gather=true")], ids=["rowwise", "tensorwise"]
)
def test_a_shared_teacher_is_gathered_alike_although_its_students_are_sharded_differently(
    train, overrides_for, tmp_path, scaling
):
    teacher = train("teacher", "model.dim=48", "model.heads=3", "run.steps=1")
    settings = [BF16, *scaling, f"distill.teacher={teacher}", "run.steps=1", "batch.size=4", "students.vit_s_plus=null"]
    for name in ("vit_s", "vit_b", "vit_l"):  # They get one, one and two ranks.
        settings += [f"students.{name}.model.dim=32", f"students.{name}.batch.micro=2"]
    overrides = overrides_for("run", *settings, "batch.micro=2", recipe="dinov3_multidistill")
    torchrun(4, "-m", "tests.support.gpu_rounding", "train", *overrides)
    assert [len(losses(tmp_path / "run" / name)) for name in ("vit_s", "vit_b", "vit_l")] == [1, 1, 1]


@pytest.mark.parametrize("device", TRITON_DEVICES)
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_start_up_check_judges_weights_that_are_gathered_in_float8(device, gpu_rounding, monkeypatch, is_spoilt):
    from dinotrain.kernels import float8_triton

    if is_spoilt:
        monkeypatch.setattr(float8_triton, "cast_weight", lambda weight: scale_rows(2 * weight))
    config = toy_config(
        "dinov3_vits16", *SETTINGS, *SMALL, FLOAT8[0], f"compute.device={device}", "compute.compile=false"
    )
    reference = replace(choose_runtime(config, World(), find_gpu(config.compute, World())), shard_size=2)
    fast = replace(reference, kernels=("rope", "float8"))
    request = CheckRequest("float8", fast, reference, WorkloadShapes.of(config, None), config.compute, False)
    child_end, parent_end = Pipe()
    with child_end, parent_end:
        result = run_check(request, child_end)
    assert "differs from the reference" in result.fault if is_spoilt else not result.fault


def in_a_gradient(state):
    def enlarge(grad):
        grad = grad.clone()
        grad[0] *= 1000
        return grad

    def watch(block, inputs, output):
        output.register_hook(enlarge)

    state.student.backbone.blocks[0].register_forward_hook(watch)


@torch.no_grad()
def in_the_hidden_layer(state):
    state.student.backbone.blocks[0].ffn.up.bias[3] = 100  # The usual activation is about 0.1.


@torch.no_grad()
def in_a_weight(state):
    state.student.backbone.blocks[0].attn.proj.weight[2, 5] = 20  # The usual weight is about 0.02.


@pytest.mark.parametrize("device", TRITON_DEVICES)
@pytest.mark.parametrize("plant", [in_a_gradient, in_the_hidden_layer, in_a_weight])
def test_a_sudden_outlier_is_neither_infinite_nor_clipped(photos, device, gpu_rounding, plant):
    def gradients(*overrides):
        still = "schedule.lr.peak=1e-9", "schedule.lr.end=0", "model.drop_path=0", "batch.size=2", "batch.micro=2"
        # An outlier makes all features nearly equal, and then any rounding changes the neighbours that KoLeo finds.
        config = toy_config(
            "dinov3_vits16", *SETTINGS, *still, "loss.koleo_weight=0", f"compute.device={device}", *overrides
        )
        steps = []
        with lone_state(config) as state:
            for step in range(2):
                if step == 1:
                    plant(state)
                results, found = step_with_gradients(state, batches_for(state, photos, 0), values_at(config, 0, 24))
                assert not results["skipped"]
                steps.append({name: grad for name, grad in found.items() if ".blocks.0." in name and grad.ndim == 2})
        return steps

    (before, found), (_, wanted) = gradients(*FLOAT8), gradients()
    assert worst_error(found, wanted) < FLOAT8_LIMIT
    assert worst_error(wanted, before) > 3  # The outlier did change the gradients.
