"""The float8 kernels against plain PyTorch, and the layers and blocks that use them against torchao."""

from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.quality.float8_emulation import OPERATORS
from dinotrain.kernels import scaled
from dinotrain.kernels.attention import BackendPacking
from dinotrain.kernels.compiled import compile_static
from dinotrain.kernels.fuse import fuse_block
from dinotrain.models.block import Block
from dinotrain.models.drop_path import DropPath, build_drop_paths, groups_after_drop_path
from dinotrain.models.randomness import draw_randomness
from dinotrain.train.infra.float8 import convert_to_float8, imitate_gathered_rows
from tests.support.tensors import TRITON_DEVICES, assert_same, randomise
from tests.support.toy import toy_config

pytestmark = [pytest.mark.parametrize("device", TRITON_DEVICES), pytest.mark.usefixtures("gpu_rounding")]
each_shape = pytest.mark.parametrize(("rows", "width"), [(1, 16), (150, 80)])
GROUPS = (4, 17), (6, 5)


def uneven(device, *shape):
    """Rows and columns of very different sizes, and a column of zeros."""
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()
    x[..., 3] = 0
    return x.to(device, torch.bfloat16)


def distance(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def assert_kernel_agrees(name, *arguments):
    """A value that lies between two float8 values may round either way, so a few may differ."""
    found = getattr(torch.ops.dinotrain, name)(*arguments)
    wanted = OPERATORS[name](*arguments)
    for own, other in zip(found, wanted, strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        if own.dtype == scaled.FLOAT8:
            assert (own.float() != other.float()).float().mean() < 0.005
        assert distance(own, other) < 0.01
    return found, wanted


@each_shape
def test_a_gradient_is_cast_by_rows_and_by_columns(device, rows, width):
    found, wanted = assert_kernel_agrees("float8_gradient", uneven(device, rows, width))
    assert_same([one.float() for one in found[:4]], [one.float() for one in wanted[:4]])


@each_shape
@pytest.mark.parametrize("widening", [1, 2], ids=["gelu", "swiglu"])
def test_the_gradient_of_an_activation(device, rows, width, widening):
    x = torch.randn(rows, widening * width).clamp(-3, 3).to(device, torch.bfloat16)
    assert_kernel_agrees("float8_activation_backward", uneven(device, rows, width), x)


@each_shape
@pytest.mark.parametrize("drops", ["nothing", "by scale", "by rows"])
@pytest.mark.parametrize("has_gamma", [False, True])
def test_the_gradient_of_a_branchs_output(device, rows, width, drops, has_gamma):
    tokens = rows + 40 * (drops == "by rows")
    kept = torch.randperm(tokens)[:rows].to(device) if drops == "by rows" else None
    scale = None if drops == "nothing" else torch.rand(tokens, 1).to(device)
    layer_scale = (uneven(device, width), uneven(device, rows, width)) if has_gamma else (None, None)
    assert_kernel_agrees("float8_residual_backward", uneven(device, tokens, width), kept, scale, *layer_scale)


@pytest.mark.parametrize("groups", [((1, 1),), ((9, 17), (30, 5))], ids=str)
def test_the_gradient_of_rope(device, groups):
    grads = [uneven(device, crops, 3, length, 16).transpose(1, 2) for crops, length in groups for _ in "qkv"]
    tables = rope_tables(groups, 16, device)
    assert_kernel_agrees("float8_rope_backward", grads, tables)
    qkv = uneven(device, sum(crops * length for crops, length in groups), 3, 3, 16)
    assert_kernel_agrees("rope_forward", qkv, tables, [crops for crops, _ in groups])


@each_shape
def test_transposing_float8_values_differs_from_casting_anew_only_in_subnormals(device, rows, width):
    x = uneven(device, rows, width)
    values, scales = scaled.scale_rows(x)
    (columns, column_scales), _ = assert_kernel_agrees("float8_transpose", [values], [scales], x)
    anew, anew_scales = scaled.scale_rows(x.T)
    is_same = (columns.float() * column_scales)[:, :rows].T == (anew.float() * anew_scales).T
    largest = torch.maximum(x.abs().amax(0), x.abs().amax(1, keepdim=True))
    assert (is_same | (x.abs() < 2**-13 * largest)).all()
    assert not columns[:, rows:].float().any()


@each_shape
def test_a_shard_is_cast_as_its_bf16_copy_would_be(device, rows, width):
    from dinotrain.kernels.float8_triton import cast_weight

    weight = torch.randn(rows, width).to(device)
    found, wanted = cast_weight(weight), scaled.scale_rows(weight.bfloat16())
    assert_same([one.float() for one in found], [one.float() for one in wanted])


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gradient_that_is_not_finite_stays_so_although_the_cast_saturates(device, bad):
    grad = uneven(device, 20, 16)
    grad[7, 5] = bad
    cast = scaled.CastGradient(*torch.ops.dinotrain.float8_gradient(grad))
    for values, scales in (cast.rows, cast.columns):
        assert not (values.float() * scales).isfinite().all()


@pytest.mark.parametrize("kernel", ["float8", "float8_cublas"])
def test_a_layer_matches_torchaos(device, kernel):
    layer, results = nn.Sequential(nn.Linear(64, 48)).to(device, torch.bfloat16), []
    x, grad = (torch.randn(7, 10, width).to(device, torch.bfloat16) for width in (64, 48))
    for kernels in ([kernel], []):
        convert_to_float8(copy := deepcopy(layer), "rowwise", device == "cpu", kernels)
        y = copy(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x, *copy.parameters()], grad)])
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(
    ("kernels", "scales"), [(["float8"], [(70, 64), (48, 64)]), (["float8", "float8_cublas"], [(1, 1), (1, 1)])]
)
def test_only_one_form_of_the_backward_products_takes_scales_by_row(device, kernels, scales):
    layer = nn.Sequential(nn.Linear(64, 48)).to(device, torch.bfloat16)
    convert_to_float8(layer, "rowwise", device == "cpu", kernels)
    y = layer(torch.randn(70, 64).to(device, torch.bfloat16).requires_grad_())
    with mock.patch.object(scaled, "_product", wraps=scaled._product) as product:
        y.sum().backward()
    assert [(call.args[0][1].numel(), call.args[1][1].numel()) for call in product.call_args_list] == scales


def rope_tables(groups, width, device):
    angles = [torch.randn(length, width // 2).to(device) for _, length in groups]
    return [torch.stack([one.cos(), one.sin()], dim=1) for one in angles]


def block_results(device, overrides, kernels, prepare=None, output_rows=None):
    """The output and all gradients of a block, which are the same for the same arguments. None stands for float32."""
    torch.manual_seed(0)
    spec = toy_config("dinov3_vits16", "model.depth=1", "model.ffn_align=16", "model.drop_path=0.3", *overrides).model
    dtype = torch.float32 if kernels is None else torch.bfloat16
    block = randomise(Block(spec)).to(device, torch.bfloat16).to(dtype)
    if kernels is not None:
        convert_to_float8(block, "rowwise", device == "cpu", kernels)
        fuse_block(block, kernels)
    if prepare:
        prepare(block)

    torch.manual_seed(1)
    randomness = draw_randomness(spec, [crops for crops, _ in GROUPS], np.random.default_rng(0))
    randomness = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), randomness)
    packing = BackendPacking(groups_after_drop_path(randomness, GROUPS))
    drop_paths = build_drop_paths(randomness, GROUPS, 1)[0]
    x = torch.randn(98, 32).to(device, torch.bfloat16).to(dtype).requires_grad_()
    y = block(x, packing, rope_tables(GROUPS, 16, device), drop_paths, output_rows)
    y.backward(torch.randn(y.shape).to(device, torch.bfloat16).to(dtype))
    return {"y": y.detach(), "x": x.grad, **{name: weight.grad for name, weight in block.named_parameters()}}


ALL = ["norm", "rope", "float8"]
BLOCKS = {
    "gelu": [],
    "swiglu": ["model.ffn=swiglu", "model.qkv_bias=none"],
    "no layer scale or drop path": ["model.layer_scale=null", "model.drop_path=0", "model.qkv_bias=masked_key"],
}


@pytest.mark.parametrize("overrides", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("kernels", [ALL, ["float8_cublas"]], ids=["all", "cublas"])
def test_a_block_is_as_close_to_float32_as_torchaos(device, overrides, is_last, kernels):
    rows = torch.arange(0, 98, 3, device=device) if is_last else None
    ours, torchaos, exact = (block_results(device, overrides, one, output_rows=rows) for one in (kernels, [], None))
    for name, wanted in exact.items():
        assert distance(ours[name], wanted) < 1.5 * distance(torchaos[name], wanted) + 0.01, name


@pytest.mark.parametrize("overrides", BLOCKS.values(), ids=BLOCKS)
def test_weights_that_were_gathered_in_float8_give_the_same_bits(device, overrides):
    assert_same(block_results(device, overrides, ALL, imitate_gathered_rows), block_results(device, overrides, ALL))


def test_a_traced_block_with_gathered_weights_agrees(device):
    def gather_and_compile(block):
        imitate_gathered_rows(block)
        block.forward = compile_static(block.forward)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        found = block_results(device, [], ALL, gather_and_compile)
    torch.compiler.reset()
    for name, wanted in block_results(device, [], ALL).items():
        assert distance(found[name], wanted) < 0.01, name


@pytest.mark.parametrize("kernels", [["rope"], ALL], ids=["bf16", "float8"])
def test_a_frozen_block_is_traced_with_two_crop_sizes(device, kernels):
    spec = toy_config("dinov3_vits16").model
    block = randomise(Block(spec)).to(device, torch.bfloat16).requires_grad_(False)
    if "float8" in kernels:
        convert_to_float8(block, "rowwise", device == "cpu", kernels)
    fuse_block(block, kernels)
    x = torch.randn(98, 32).to(device, torch.bfloat16)
    arguments = x, BackendPacking(GROUPS), rope_tables(GROUPS, 16, device), (DropPath(), DropPath()), None
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        found = compile_static(block.forward)(*arguments)
    torch.compiler.reset()
    assert distance(found, block(*arguments)) < 0.01


@pytest.mark.parametrize("name", ["attn", "attn.qkv", "attn.proj", "ffn", "ffn.up", "ffn.down"])
def test_a_hook_that_is_added_after_set_up_is_called(device, name):
    calls = []

    def hook(block):
        imitate_gathered_rows(block)
        block.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))

    found = block_results(device, [], ALL, hook)
    assert calls == [name]
    for key, wanted in block_results(device, [], ALL).items():
        assert distance(found[key], wanted) < 0.06, key


def test_a_users_code_can_compute_with_a_gathered_weight(device):
    layer = nn.Sequential(nn.Linear(32, 16)).to(device, torch.bfloat16)
    plain = layer[0].weight.detach()
    convert_to_float8(layer, "rowwise", device == "cpu", ["float8"])
    imitate_gathered_rows(layer)
    weight = layer[0].weight
    (weight.T @ weight).diagonal().sum().backward()
    assert distance(weight.detach().float(), plain) < 0.04 and distance(weight.grad, 2 * plain) < 0.04
