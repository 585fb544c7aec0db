"""LayerNorm's gradients in bf16 on a CPU, with as many tokens as a real micro-batch has."""

import copy

import pytest
import torch
from torch import nn

from dinotrain.inference.encoder import Encoder
from dinotrain.kernels.norm_cpu import fix_norm_gradients
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.models.convolutional import ChannelNorm
from dinotrain.models.network import build_backbone
from tests.support.plain_step import BF16, BF16_LIMIT, COMPILED, two_steps, worst_error
from tests.support.tensors import randomise, relative_error
from tests.support.toy import TOY_CONVNEXT, toy_config

CPU = torch.device("cpu")
MANY_TOKENS = ["model.dim=64", "crops.global_size=56", "crops.local_size=24", "batch.size=24", "batch.micro=24"]


def output_and_gradients(norm, x, grad):
    x = x.clone().requires_grad_()
    output = norm(x)
    weights = [weight for weight in norm.parameters() if weight.requires_grad]
    return output, *torch.autograd.grad(output, [x, *weights], grad)


def with_frozen_weight():
    norm = nn.LayerNorm(96)
    norm.weight.requires_grad_(False)
    return norm


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        pytest.param(lambda: nn.LayerNorm(96), (12_000, 96), id="tokens"),
        pytest.param(lambda: nn.LayerNorm(96, bias=False), (60, 200, 96), id="no bias"),
        pytest.param(lambda: nn.LayerNorm((8, 12)), (12_000, 8, 12), id="two axes"),
        pytest.param(lambda: ChannelNorm(96), (4, 96, 56, 56), id="subclass"),
        pytest.param(with_frozen_weight, (12_000, 96), id="frozen weight"),
        pytest.param(lambda: nn.LayerNorm(96).requires_grad_(False), (10, 96), id="frozen"),
        pytest.param(lambda: nn.LayerNorm(96, elementwise_affine=False), (10, 96), id="no weights"),
    ],
)
def test_only_the_gradients_of_the_weights_change(build, shape, weight_dtype):
    torch.manual_seed(0)
    x = (torch.randn(shape) + 1).bfloat16()
    grad = (torch.randn(shape) + 0.5).bfloat16()
    plain = randomise(build()).to(weight_dtype)
    fixed = copy.deepcopy(plain)
    fix_norm_gradients(fixed, CPU, torch.bfloat16)

    output, x_grad, *weight_grads = output_and_gradients(fixed, x, grad)
    plain_output, plain_x_grad, *_ = output_and_gradients(plain, x, grad)
    assert torch.equal(output, plain_output)
    assert torch.equal(x_grad, plain_x_grad)

    _, _, *exact_grads = output_and_gradients(plain.double(), x.double(), grad.double())
    for found, exact in zip(weight_grads, exact_grads, strict=True):
        assert relative_error(found, exact) < 0.005


@pytest.mark.parametrize(
    ("device", "dtype", "is_swapped"),
    [("cpu", torch.bfloat16, True), ("cpu", torch.float32, False), ("cuda", torch.bfloat16, False)],
)
def test_only_bf16_on_a_cpu_swaps_the_class_and_triton_may_still_fuse_it(device, dtype, is_swapped):
    norm = nn.LayerNorm(8)
    fix_norm_gradients(norm, torch.device(device), dtype)
    assert (type(norm) is not nn.LayerNorm) == is_swapped
    assert is_plain(norm, nn.LayerNorm)


@pytest.mark.parametrize(
    "overrides", [(), pytest.param((COMPILED,), marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_a_step_of_12000_tokens_matches_float32(photos, overrides):
    _, found = two_steps("dinov3", photos, *MANY_TOKENS, BF16, *overrides)
    _, wanted = two_steps("dinov3", photos, *MANY_TOKENS)
    assert worst_error(found, wanted) < BF16_LIMIT


def test_fine_tuning_a_convnext_under_autocast_matches_float32():
    torch.manual_seed(0)
    original = randomise(build_backbone(toy_config("dino_vits16", *TOY_CONVNEXT).model))
    images = torch.randn(4, 3, 224, 224)
    gradients = {}
    for dtype in (torch.bfloat16, torch.float32):
        backbone = copy.deepcopy(original)
        features = Encoder(backbone, CPU, dtype, None, trains=True).apply(backbone, images)
        features.patches.float().square().mean().backward()
        gradients[dtype] = {name: weight.grad for name, weight in backbone.named_parameters()}
    assert worst_error(gradients[torch.bfloat16], gradients[torch.float32]) < BF16_LIMIT
