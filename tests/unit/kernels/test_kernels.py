"""Each Triton kernel against its reference: in the interpreter without a GPU, and on the GPU with one."""

from copy import deepcopy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dinotrain.kernels import float8
from dinotrain.kernels.attention import BackendPacking
from dinotrain.kernels.gelu import linear_gelu
from dinotrain.kernels.norm import select_and_norm
from dinotrain.kernels.rope import fused_split_and_rotate, plain_split_and_rotate
from dinotrain.kernels.rows import add_update
from dinotrain.models.drop_path import DropPath, KeptRows
from dinotrain.models.network import Network
from dinotrain.optim.mixed_precision import Bf16Weights
from dinotrain.optim.optimizer import Optimizer
from dinotrain.optim.schedules import values_at
from dinotrain.train.infra.float8 import convert_to_float8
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
@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (70, 48), (9, 1536), (5, 4096)])
def test_norm(device, dtype, drops, tokens, width):
    subset = random_subset(tokens, device) if drops else None
    inputs = [(torch.randn(shape) + 1).to(device, dtype) for shape in ((tokens, width), (width,), (width,))]

    def fast(x, weight, bias):
        return select_and_norm(x, holding(nn.LayerNorm(width, 1e-3), weight, bias), subset)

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
    ("groups", "heads", "width"), [(((2, 17), (5, 5)), 3, 12), (((3, 7),), 5, 64), (((5, 41), (1, 1)), 1, 4)]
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


@pytest.fixture
def float8_casts(device, monkeypatch):
    """The interpreter's own cast loses the carry where a value rounds up to a power of two."""
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("float8 needs an H100")
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def round_to_nearest(values, source, target, mode):
        if not target.is_fp8():
            return convert(values, source, target, mode)
        return torch.tensor(values).to(float8.FLOAT8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", round_to_nearest)


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (150, 272)])
def test_the_scales_and_casts_of_float8(device, float8_casts, rows, width):
    x = (torch.randn(rows, width) * torch.randn(rows, 1).exp()).to(device, torch.bfloat16)
    x[:, 3] = 0
    columns, column_scales, by_row, row_scales, total = torch.ops.dinotrain.float8_scale(x, True)
    assert columns.shape[1] % 16 == 0 and not columns[:, rows:].float().any()
    for found, scales, source in ((columns[:, :rows], column_scales, x.T), (by_row, row_scales, x)):
        wanted, wanted_scales = float8.scale_rows(source)
        assert torch.equal(scales, wanted_scales) and torch.equal(found.float(), wanted.float())
    assert relative_error(total.float(), x.float().sum(0)) < 1e-2


@pytest.mark.parametrize("kernel", ["float8", "float8_cublas"])
def test_a_float8_layer_matches_torchaos(device, float8_casts, kernel):
    layer, results = nn.Sequential(nn.Linear(64, 48)).to(device, torch.bfloat16), []
    x, grad = (torch.randn(70, width).to(device, torch.bfloat16) for width in (64, 48))
    for kernels in ([kernel], []):
        convert_to_float8(copy := deepcopy(layer), "rowwise", device == "cpu", kernels)
        y = copy(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x, *copy.parameters()], grad)])
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(
    ("kernels", "scales"), [(["float8"], [(70, 64), (48, 64)]), (["float8", "float8_cublas"], [(1, 1), (1, 1)])]
)
def test_only_one_form_of_float8s_backward_products_takes_scales_by_row(device, float8_casts, kernels, scales):
    layer = nn.Sequential(nn.Linear(64, 48)).to(device, torch.bfloat16)
    convert_to_float8(layer, "rowwise", device == "cpu", kernels)
    y = layer(torch.randn(70, 64).to(device, torch.bfloat16).requires_grad_())
    with mock.patch.object(float8, "_product", wraps=float8._product) as product:
        y.sum().backward()
    assert [(call.args[0][1].numel(), call.args[1][1].numel()) for call in product.call_args_list] == scales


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
