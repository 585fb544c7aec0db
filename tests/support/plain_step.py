"""Compares any way of computing the step with the plain one."""

import pytest
import torch

from dinotrain.optim.schedules import values_at
from tests.support.steps import batches_for, lone_state, step_with_gradients
from tests.support.toy import AT_PEAK_LR, toy_config

RECIPES = {
    "dinov3": ["dinov3_7b", "model.layer_scale=0.5", "model.qkv_bias=masked_key", "schedule.gram_weight.peak=1"],
    "ibot": ["ibot_vits16"],
}
PLAIN = ["model.dim=128", "compute.precision=float32", "compute.compile=false", "compute.keep_logits_mib=0"]
REFERENCES = ["compute.packed=false", "compute.chunked_loss=false"]
REAL_LENGTHS = ["crops.global_size=56", "crops.local_size=24"]  # PyTorch chooses attention kernels by length
BF16, COMPILED = "compute.precision=bf16", "compute.compile=true"
# Of the worst tensor's gradient. Rounding alone gives up to 3.6% in bf16, and 15% in float8 against bf16.
BF16_LIMIT, FLOAT8_LIMIT = 0.05, 0.2


def two_steps(recipe, photos, *overrides, mistake=None):
    """The losses, and the first step's gradients."""
    config = toy_config(*RECIPES[recipe], *AT_PEAK_LR, "schedule.lr.peak=1e-4", *PLAIN, *overrides)
    losses, gradients = [], []
    with lone_state(config) as state:
        if mistake:
            mistake(state)
        for step in range(2):
            now = values_at(config, step, 24)
            results, own = step_with_gradients(state, batches_for(state, photos, step), now)
            losses.append(float(results["loss"]))
            gradients.append(own)
        assert {tensor.dtype for tensor in (*state.tensors().values(), *gradients[0].values())} == {torch.float32}
    return losses, gradients[0]


def worst_error(found, wanted):
    """Tensor by tensor, so that no large gradient hides a wrong small one."""
    return max(float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in wanted)


def assert_matches_plain(recipe, photos, device, *overrides, shape=()):
    loss_limit, gradient_limit = (5e-2, BF16_LIMIT) if BF16 in overrides else (1e-4, 1e-3)
    losses, gradient = two_steps(recipe, photos, f"compute.device={device}", *overrides, *shape)
    plain_losses, plain_gradient = two_steps(recipe, photos, *REFERENCES, *shape)
    assert losses == pytest.approx(plain_losses, abs=loss_limit)
    assert worst_error(gradient, plain_gradient) < gradient_limit
