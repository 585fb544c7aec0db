"""Each Triton kernel against its reference: in the interpreter without a GPU, and on the GPU with one."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dinotrain.kernels.attention import BackendPacking
from dinotrain.kernels.gelu import linear_gelu
from dinotrain.kernels.norm import add_and_norm, select_and_norm
from dinotrain.kernels.rope import fused_split_and_rotate, plain_split_and_rotate
from dinotrain.kernels.rows import add_update
from dinotrain.models.drop_path import DropPath, KeptRows
from dinotrain.models.network import Network
from dinotrain.optim.mixed_precision import Bf16Weights
from dinotrain.optim.optimizer import Optimizer
from dinotrain.optim.schedules import values_at
from tests.support.tensors import TRITON_DEVICES, randomise, relative_error
from tests.support.toy import AT_PEAK_LR, toy_config

pytestmark = pytest.mark.parametrize("device", TRITON_DEVICES)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bf16"])


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """So that each loops over several tiles, as it does at real sizes."""
    monkeypatch.setattr("dinotrain.kernels.sums_triton._PROGRAMS", 4)


def assert_agree(fast, plain, inputs):
    """Outputs and gradients. The reference works in float32, on the same values."""
    results = []
    for function, dtype in ((fast, inputs[0].dtype), (plain, torch.float32)):
        own = [one.detach().to(dtype).requires_grad_() for one in inputs]
        outputs = function(*own)
        torch.manual_seed(1)
        grads = [torch.randn(one.shape).to(inputs[0]).to(dtype) for one in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, own, grads)])
    for found, wanted in zip(*results, strict=True):
        assert found.dtype == inputs[0].dtype
        assert relative_error(found, wanted) < {torch.float32: 1e-5, torch.bfloat16: 3e-2}[found.dtype]


def holding(layer, weight, bias):
    del layer.weight, layer.bias
    layer.weight, layer.bias = weight, bias
    return layer


def random_subset(tokens, device):
    inside = torch.rand(tokens) < 0.6
    inside[tokens // 2] = True
    places = (inside.cumsum(0, dtype=torch.int32) - 1).clamp_min(0)
    return KeptRows(inside.nonzero()[:, 0].to(device), places.to(device), inside[:, None].to(device))


@each_dtype
@pytest.mark.parametrize(("drops", "saves_stream"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (70, 48), (9, 1536), (5, 4096)])
def test_norm(device, dtype, drops, saves_stream, tokens, width):
    subset = random_subset(tokens, device) if drops else None
    inputs = [(torch.randn(shape) + 1).to(device, dtype) for shape in ((tokens, width), (width,), (width,))]

    def fast(x, weight, bias):
        return select_and_norm(x, holding(nn.LayerNorm(width, 1e-3), weight, bias), subset, saves_stream)

    def plain(x, weight, bias):
        return x, F.layer_norm(x[subset.rows] if drops else x, (width,), weight, bias, 1e-3)

    assert_agree(fast, plain, inputs)


@each_dtype
def test_the_residual_add(device, dtype):
    subset = random_subset(50, device)
    scale = subset.is_kept * 1.7
    inputs = [torch.randn(rows, 12).to(device, dtype) for rows in (50, len(subset.rows))]
    assert_agree(
        lambda x, update: [add_update(x, update, DropPath(subset, scale))],
        lambda x, update: [x.index_add(0, subset.rows, update, alpha=1.7)],
        inputs,
    )


def random_drop_path(tokens, device, selects):
    subset = random_subset(tokens, device)
    scale = subset.is_kept * (1 + torch.rand(tokens, 1).to(device))
    return DropPath(subset if selects else None, scale)


@each_dtype
@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (300, 72)])
def test_the_ends_of_both_branches(device, dtype, selects, tokens, width):
    first, second = (random_drop_path(tokens, device, selects) for _ in range(2))
    x = torch.randn(tokens, width, device=device)
    shapes = x.shape, first.select(x).shape, *[(width,)] * 4
    inputs = [(torch.randn(shape) + 1).to(device, dtype) for shape in shapes]

    def fast(x, update, first_bias, second_bias, weight, bias):
        norm = holding(nn.LayerNorm(width), weight, bias)
        x, normed = add_and_norm(x, update, norm, (first_bias, second_bias), (first, second))
        return [add_update(x, normed + second_bias.detach(), second)]

    def plain(x, update, first_bias, second_bias, weight, bias):
        x = first.add(x, update + first_bias)
        return [second.add(x, F.layer_norm(second.select(x), (width,), weight, bias) + second_bias)]

    assert_agree(fast, plain, inputs)


@each_dtype
@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (37, 300), (200, 4)])
def test_gelu(device, dtype, tokens, width):
    inputs = [torch.randn(shape).to(device, dtype) for shape in ((tokens, 4), (width, 4), (width,))]
    assert_agree(
        lambda x, weight, bias: [linear_gelu(holding(nn.Linear(4, width), weight, bias), x)],
        lambda x, weight, bias: [F.gelu(F.linear(x, weight, bias))],
        inputs,
    )


@each_dtype
@pytest.mark.parametrize("backend", ["sdpa", "varlen"])  # a call for each crop size, or one for all
@pytest.mark.parametrize(
    ("groups", "heads", "width"), [(((2, 17), (5, 5)), 3, 12), (((3, 7),), 5, 64), (((7, 41), (99, 1)), 1, 4)]
)
def test_rope(device, dtype, backend, groups, heads, width):
    layout = BackendPacking(groups, backend)
    angles = [torch.randn(length, width // 2, device=device) for _, length in groups]
    tables = [torch.stack([one.cos(), one.sin()], dim=1) for one in angles]
    tokens = sum(crops * length for crops, length in groups)
    inputs = [torch.randn(shape).to(device, dtype) for shape in ((tokens, 3, heads, width), (3 * heads * width,))]

    def fast(qkv, bias):
        calls = fused_split_and_rotate(qkv + bias.detach().view(3, heads, width), bias, layout, tables)
        return [one for call in calls for one in call]

    def plain(qkv, bias):
        parts = plain_split_and_rotate(qkv + bias.view(3, heads, width), *layout.repeat_for_crops(tables).unbind(1))
        return [one for call in layout.split_into_calls(*parts) for one in call]

    assert_agree(fast, plain, inputs)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optim.clip=0.1"],
        ["optim.clip=0.1", "optim.clip_scope=tensor", "optim.freeze_mode=drop_grad"],
        ["optim.clip=null", "optim.betas=[0.0,0.99]", "schedule.momentum.peak=0.2"],
    ],
    ids=["clipped by module", "clipped by tensor", "unclipped"],
)
def test_adamw(device, overrides):
    config = toy_config("dinov3_vits16", *AT_PEAK_LR, "model.dim=48", "model.depth=1", *overrides)
    networks = [randomise(Network(config.model, config.heads)).to(device) for _ in range(2)]
    changes = [{"prototypes_frozen": True}, {"backbone_frozen": True}, {"prototypes_frozen": False}, {}]
    histories = []
    for own_kernel in (True, False):
        student, ema = deepcopy(networks)
        copies = [Bf16Weights(network, torch.bfloat16) for network in (student, ema)]
        optimizer, history = Optimizer(student, config.optim, own_kernel), []
        torch.manual_seed(1)
        for step, change in enumerate(changes):
            for weight in student.parameters():
                weight.grad = torch.randn(weight.shape).to(device)
            student.backbone.cls_token.grad[0, 0] = torch.nan if step == 3 else 0
            now = replace(values_at(config, step, 24), **change)
            _, updated = optimizer.step(now, torch.ones((), dtype=torch.bool, device=device), ema)
            assert bool(updated) == (step != 3)
            history.append(deepcopy([optimizer.state(), student.state_dict(), ema.state_dict()]))
            for copy in copies:
                copy.use()
                copy.put_away()
                torch.testing.assert_close(copy.copies, copy.weights, check_dtype=False, atol=0, rtol=2**-7)
        torch.testing.assert_close(history[3], history[2], atol=0, rtol=0)
        histories.append(history)
    torch.testing.assert_close(*histories, atol=2e-7, rtol=1e-5)
