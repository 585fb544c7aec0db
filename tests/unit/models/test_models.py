import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dinotrain.config.network import BackboneSpec, HeadSpec, HeadsSpec
from dinotrain.models.initial import initial_weight
from dinotrain.models.network import Network, build_backbone
from dinotrain.models.positions import resize_table, rope_angles
from dinotrain.models.randomness import ForwardRandomness, draw_randomness
from dinotrain.models.resize import resize
from dinotrain.models.vit import ViT
from dinotrain.resolve.training import load_config
from tests.support.tensors import randomise, relative_error
from tests.support.toy import TOY_CONVNEXT, toy_config

SMALL = BackboneSpec(dim=32, depth=3, heads=2, patch_size=4)
SPECS = {
    "table": replace(SMALL, position="table", table_grid=4, drop_path=0.5, drop_path_kind="bernoulli"),
    "registers": replace(
        SMALL, position="table", table_grid=3, registers=2, layer_scale=1.0, drop_path=0.3, channels=5
    ),
    "rope": replace(
        SMALL, ffn="swiglu", qkv_bias="masked_key", registers=4, local_norm=True, rope_rescale=2.0, drop_path=0.4
    ),
}
V1 = ["recipe=dino_vits16"]
V2 = ["recipe=dinov2_vitg14", "model.table_grid=37"]
V3 = ["recipe=dinov3_vitl16", "model.registers=4"]


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ([*V1, "model=vit_ti"], 5_524_416),
        (V1, 21_665_664),
        (["recipe=dino_vitb16"], 85_798_656),
        ([*V1, "model=vit_l"], 303_301_632),
        (["recipe=ibot_vits16"], 21_665_664 + 384),
        ([*V2, "model=vit_s"], 22_056_576),
        ([*V2, "model=vit_b"], 86_580_480),
        ([*V2, "model=vit_l"], 304_368_640),
        (V2, 1_136_480_768),
        (["recipe=dinov2_vitl16"], 303_351_808),
        (["recipe=dinov2_vitg14"], 1_134_771_200),
        (["recipe=dinov3_vits16"], 21_601_152),
        ([*V3, "model=vit_s_plus"], 28_697_472),
        ([*V3, "model=vit_b"], 85_669_632),
        (V3, 303_154_176),
        ([*V3, "model=vit_h_plus"], 840_633_600),
        (["recipe=dinov3_vitl16"], 303_150_080),
        (["recipe=dinov3_7b"], 6_716_043_264),
        (["recipe=dino_resnet50"], 23_508_032),
        (["recipe=dinov3_distill", "model=convnext_t"], 27_820_128),
        (["recipe=dinov3_distill", "model=convnext_s"], 49_454_688),
        (["recipe=dinov3_distill", "model=convnext_b"], 87_566_464),
        (["recipe=dinov3_distill", "model=convnext_l"], 196_230_336),
    ],
)
def test_parameter_counts_are_the_published_ones(overrides, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in build_backbone(load_config(overrides).model).parameters()) == count


@pytest.mark.parametrize(
    ("recipe", "eps"), [("dino_vits16", 1e-6), ("dinov2_vitl16", 1e-6), ("dinov3_vitl16", 1e-6), ("dinov3_7b", 1e-5)]
)
def test_every_norm_has_the_recipes_epsilon(recipe, eps):
    with torch.device("meta"):
        model = ViT(load_config([f"recipe={recipe}"]).model)
    assert {module.eps for module in model.modules() if isinstance(module, torch.nn.LayerNorm)} == {eps}


def one_crop(model, crop, mask, noise, group, index):
    """The papers' forward pass for one crop, with no packing and no skipped work."""
    spec, side = model.spec, crop.shape[-1] // model.spec.patch_size
    x = model.patch_embed(crop[None])[0].flatten(1).T
    if mask is not None:
        x = torch.where(mask[:, None], model.mask_token, x)
    x = torch.cat([model.cls_token, x])
    if spec.position == "table":
        x = x + resize_table(model.position_table, (side, side), spec)
    if spec.registers:
        x = torch.cat([x[:1], model.registers, x[1:]])

    def factor(depth, branch):
        scales = noise.scales[group][depth, branch]
        if noise.kept is None:
            return scales[index]
        kept = noise.kept[group][depth, branch]
        return len(scales) / len(kept) * (index in kept)

    for depth, block in enumerate(model.blocks):
        bias = block.attn.qkv.bias
        if spec.qkv_bias == "masked_key":
            bias = bias * torch.tensor([1, 0, 1]).repeat_interleave(spec.dim)
        q, k, v = (
            F.linear(block.norm1(x), block.attn.qkv.weight, bias).view(len(x), 3, spec.heads, -1).permute(1, 2, 0, 3)
        )
        if spec.position == "rope":
            turn = torch.exp(1j * rope_angles((side, side), spec, x.device) * noise.rope_scales[depth, group])
            q, k = (torch.complex(*part.chunk(2, -1)) * turn for part in (q, k))
            q, k = (torch.cat([part.real, part.imag], -1) for part in (q, k))
        attended = ((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v).transpose(0, 1).flatten(1)
        gamma1, gamma2 = (block.gamma1, block.gamma2) if spec.layer_scale else (1, 1)
        x = x + factor(depth, 0) * gamma1 * block.attn.proj(attended)
        x = x + factor(depth, 1) * gamma2 * block.ffn(block.norm2(x))
    return (model.local_norm if group and spec.local_norm else model.norm)(x)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("patch_indices", [None, torch.tensor([3, 16, 47, 63, 0, 0])], ids=["all", "picked"])
def test_packed_equals_crop_by_crop(name, patch_indices):
    spec = SPECS[name]
    model = randomise(ViT(spec))
    images, local_crops = torch.randn(4, spec.channels, 16, 16), torch.randn(6, spec.channels, 8, 8)
    masks, noise = torch.rand(4, 16) < 0.3, draw_randomness(spec, [4, 6], np.random.default_rng(0))

    packed = model(images, local_crops, masks, noise, patch_indices)
    large = torch.stack([one_crop(model, crop, masks[index], noise, 0, index) for index, crop in enumerate(images)])
    small = torch.stack([one_crop(model, crop, None, noise, 1, index) for index, crop in enumerate(local_crops)])
    patches = large[:, spec.prefix_tokens :]
    apart = (
        torch.cat([large[:, 0], small[:, 0]]),
        patches if patch_indices is None else patches.flatten(0, 1)[patch_indices],
    )

    probes = [torch.randn_like(part) for part in packed]
    found, wanted = (
        [*(part.detach() for part in parts), *torch.autograd.grad(parts, model.parameters(), probes)]
        for parts in (packed, apart)
    )
    assert max(map(relative_error, found, wanted)) < 2e-5


@pytest.mark.parametrize(("offset", "antialias"), [(0.1, False), (0.0, True), (0.0, False), (0.1, True)])
@pytest.mark.parametrize("grid", [(6, 6), (20, 9), (1, 1), (14, 3)])
def test_table_resize_is_bicubic_interpolation(offset, antialias, grid):
    table = torch.randn(1 + 14 * 14, 8)
    where = {"scale_factor": [(cells + offset) / 14 for cells in grid]} if offset else {"size": grid}
    wanted = F.interpolate(table[1:].T.reshape(1, 8, 14, 14), mode="bicubic", antialias=antialias, **where)
    found = resize_table(table, grid, replace(SMALL, table_offset=offset, table_antialias=antialias))
    torch.testing.assert_close(found, torch.cat([table[:1], wanted[0].flatten(1).T]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("mode", "antialias"), [("bicubic", False), ("bilinear", True), ("bilinear", False)])
@pytest.mark.parametrize(
    ("before", "after"), [((32, 32), (16, 16)), ((7, 5), (14, 11)), ((1, 1), (4, 3)), ((6, 9), (1, 2))], ids=str
)
def test_resize_is_interpolation_in_values_and_gradients(device, mode, antialias, before, after):
    maps, grad = torch.randn(2, *before, 3, requires_grad=True), torch.randn(2, *after, 3)
    wanted = F.interpolate(maps.movedim(-1, 1), after, mode=mode, antialias=antialias).movedim(1, -1)
    found = resize(maps.to(device), after, mode, antialias).cpu()
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(result, maps, grad) for result in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_a_convnext_on_another_grid_needs_no_backward_pass_of_interpolation():
    backbone = randomise(build_backbone(toy_config("dino_vits16", *TOY_CONVNEXT).model))
    assert backbone.spec.patch_size != backbone.spec.stride
    with torch.autograd.profiler.profile() as profile:
        backbone(torch.randn(1, 3, 16, 16)).patches.sum().backward()
    operators = {event.name for event in profile.function_events}
    assert "aten::convolution_backward" in operators
    assert not [name for name in operators if "upsample" in name and "backward" in name]


def test_rope_angles_of_one_patch():
    angles = rope_angles((2, 4), replace(SMALL, dim=16, registers=1), torch.device("cpu"))
    y, x = 0.5, -0.25  # row 1 of 2, column 1 of 4
    assert angles[:2].abs().max() == 0
    assert angles[2 + 5].tolist() == pytest.approx([2 * math.pi * value for value in (y, y / 10, x, x / 10)])


def test_subset_depth_keeps_a_fixed_number_of_uniformly_chosen_crops():
    noise = draw_randomness(replace(SMALL, depth=1000, drop_path=0.3), [128, 1], np.random.default_rng(0))
    assert [kept.shape for kept in noise.kept] == [(1000, 2, 89), (1000, 2, 1)]
    assert (noise.kept[0].diff() > 0).all()
    assert noise.scales[0].unique().tolist() == pytest.approx([0, 128 / 89])
    assert (noise.kept[0].flatten().bincount() / 2000).tolist() == pytest.approx([89 / 128] * 128, abs=0.04)
    assert not torch.equal(noise.kept[0][:, 0], noise.kept[0][:, 1])


def test_bernoulli_depth_rises_with_the_block_and_keeps_the_mean():
    (scales,) = draw_randomness(SPECS["table"], [20_000], np.random.default_rng(0)).scales
    assert (scales == 0).float().mean((1, 2)).tolist() == pytest.approx([0, 0.25, 0.5], abs=0.01)
    assert scales.mean((1, 2)).tolist() == pytest.approx([1, 1, 1], abs=0.02)


def test_rope_scales_are_log_uniform_and_fresh_for_each_block_and_size():
    logs = draw_randomness(
        replace(SMALL, depth=2000, rope_rescale=2.0), [2, 2], np.random.default_rng(0)
    ).rope_scales.log2()
    assert logs.quantile(torch.tensor([0, 0.25, 0.5, 1])).tolist() == pytest.approx([-1, -0.5, 0, 1], abs=0.05)
    assert abs(torch.corrcoef(logs.T)[0, 1]) < 0.1
    assert draw_randomness(SMALL, [2, 2], np.random.default_rng(0)) == ForwardRandomness()


def test_initial_weights_have_the_published_spread():
    spec = BackboneSpec(depth=1, position="table", table_grid=14, registers=4, layer_scale=1e-5, token_std=1e-6)
    with torch.device("meta"):
        network = Network(spec, HeadsSpec(HeadSpec(64, 256, 512, "gain"), HeadSpec(64, 256, 512, "plain")))
    spreads = {
        "backbone.blocks.0.attn.qkv.weight": 0.02,
        "backbone.position_table": 0.02,
        "backbone.cls_token": 1e-6,
        "backbone.registers": 1e-6,
        "backbone.patch_embed.weight": (3 * 768) ** -0.5,
        "backbone.patch_embed.bias": (3 * 768) ** -0.5,
        "cls_head.mlp.0.weight": 0.02,
        "cls_head.prototypes": (3 * 256) ** -0.5,
        "patch_head.prototypes": 0.02,
    }
    constants = {
        "backbone.mask_token": 0,
        "backbone.blocks.0.gamma2": 1e-5,
        "backbone.blocks.0.ffn.up.bias": 0,
        "backbone.norm.weight": 1,
        "backbone.norm.bias": 0,
        "cls_head.gain": 1,
    }
    for name, spread in spreads.items():
        assert initial_weight(network, name, 0).std().item() == pytest.approx(spread, rel=0.1), name
        assert not torch.equal(initial_weight(network, name, 0), initial_weight(network, name, 1))
    for name, value in constants.items():
        assert initial_weight(network, name, 0).unique().tolist() == pytest.approx([value]), name
    assert not torch.equal(*(initial_weight(network, f"{head}_head.mlp.0.weight", 0) for head in ("cls", "patch")))
