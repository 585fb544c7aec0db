"""The fused modules against the plain ones, and what a user may do to a loaded backbone."""

import copy
import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import dinotrain
from dinotrain.config.network import BackboneSpec
from dinotrain.kernels.fuse import fuse_backbone, fuse_block
from dinotrain.kernels.fused_block import FusedAttention, FusedBlock, FusedMLP
from dinotrain.kernels.fused_vit import FusedViT
from dinotrain.models.batch_norm import SyncedBatchNorm
from dinotrain.models.block import MLP, Block
from dinotrain.models.randomness import draw_randomness
from dinotrain.models.vit import ViT
from tests.support.tensors import randomise, relative_error

SMALL = BackboneSpec(dim=32, depth=2, heads=2, patch_size=4, position="rope", registers=1, layer_scale=0.5)
SPECS = {
    "subset": replace(SMALL, drop_path=0.4, drop_path_kind="subset", qkv_bias="masked_key", rope_rescale=2.0),
    "swiglu": replace(SMALL, ffn="swiglu", qkv_bias="none", layer_scale=None),
    "table": replace(SMALL, position="table", table_grid=4, drop_path=0.4, drop_path_kind="bernoulli"),
}


@pytest.mark.parametrize("name", SPECS)
def test_a_fused_vit_has_the_weights_outputs_and_gradients_of_the_plain_one(name):
    plain = randomise(ViT(SPECS[name]))
    fused = copy.deepcopy(plain)
    fuse_backbone(fused)
    images = torch.randn(4, 3, 16, 16)
    local_crops = torch.randn(6, 3, 8, 8)
    randomness = draw_randomness(SPECS[name], [4, 6], np.random.default_rng(0))

    def results(model):
        cls, patches = model(images, local_crops, None, randomness)
        loss = cls.sin().sum() + patches.sin().sum()
        return cls, patches, *torch.autograd.grad(loss, list(model.blocks.parameters()))

    assert type(fused) is FusedViT and type(fused.blocks[0]) is FusedBlock
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert max(map(relative_error, results(fused), results(plain))) < 1e-4


@pytest.mark.parametrize("registers", [0, 7])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("pixels_learn", [False, True])
def test_the_fused_embedding_has_the_plain_gradients(device, registers, is_masked, pixels_learn):
    plain = randomise(ViT(replace(SMALL, patch_size=3, registers=registers, mask_token=True))).to(device).double()
    fused = copy.deepcopy(plain)
    fuse_backbone(fused)
    images = torch.randn(4, 3, 13, 10, device=device, requires_grad=pixels_learn)  # with pixels beyond the last patch
    local_crops = torch.randn(6, 6, 6, 3, device=device).permute(0, 3, 1, 2)
    masks = torch.rand(4, 12, device=device) < 0.4 if is_masked else None

    def results(model):
        tokens = model._embed_crops([images, local_crops], masks)
        tokens.sin().sum().backward()
        return tokens, {name: weight.grad for name, weight in model.named_parameters()}

    torch.testing.assert_close(results(fused), results(plain))


def test_autocast_leaves_the_fused_embedding_in_float32():
    model = randomise(ViT(SMALL))
    fuse_backbone(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert model._embed_crops([torch.randn(2, 3, 8, 8)], None).dtype == torch.float32


def test_kept_rope_angles_follow_the_grid():
    plain = randomise(ViT(SMALL)).eval()
    fused = copy.deepcopy(plain)
    fuse_backbone(fused)
    fused.cache_rope_angles()
    for size in [(8, 12), (12, 8), (8, 12)]:
        images = torch.randn(2, 3, *size)
        assert relative_error(fused(images).patches, plain(images).patches) < 1e-4


def test_tracing_leaves_no_fake_tensor_in_a_fused_model():
    fused = randomise(ViT(SMALL)).eval()
    fuse_backbone(fused)
    images = torch.randn(2, 3, 8, 8)
    wanted = copy.deepcopy(fused)(images).cls
    with FakeTensorMode(allow_non_fake_inputs=True):
        fused(images)
    assert torch.equal(fused(images).cls, wanted)


def test_a_users_subclass_is_not_replaced():
    class Silent(MLP):
        def forward(self, x, gamma=None):
            return torch.zeros_like(x)

    block = Block(SMALL)
    block.ffn = Silent(32, 64)
    fuse_block(block, ["gelu"])
    assert type(block.ffn) is Silent and type(block.attn) is FusedAttention


def test_a_loaded_backbone_stays_fused_and_obeys_hooks_when_it_is_copied_or_pickled(train):
    backbone = dinotrain.load_backbone(train("run", "run.steps=1", "model.layer_scale=0.5"))
    images = torch.randn(2, 3, backbone.image_size, backbone.image_size)
    expected = backbone(images).cls
    file = io.BytesIO()
    torch.save(backbone, file)
    file.seek(0)
    for other in (copy.deepcopy(backbone), torch.load(file, weights_only=False)):
        assert type(other.blocks[0].ffn) is FusedMLP
        assert torch.equal(other(images).cls, expected)
        with other.blocks[0].attn.proj.register_forward_hook(lambda layer, inputs, output: output + 1e3 * output.sin()):
            assert not torch.allclose(other(images).cls, expected)
        other.blocks[0].ffn.down = nn.Sequential(other.blocks[0].ffn.down)
        torch.testing.assert_close(other(images).cls, expected)


def test_the_batch_norm_of_a_resnet_that_an_earlier_release_pickled_is_found():
    assert pickle.loads(b"cdinotrain.kernels.batch_norm\nSyncedBatchNorm\n.") is SyncedBatchNorm
