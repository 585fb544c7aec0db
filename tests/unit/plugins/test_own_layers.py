"""A user's hooks, frozen weights and layers are honoured."""

import pytest
import torch
from torch import nn

import dinotrain
from dinotrain.models.initial import initial_weight
from dinotrain.models.network import Network
from dinotrain.optim.schedules import values_at
from dinotrain.train.step import train_step
from tests.support.plugged import write_plugin
from tests.support.steps import batches_for, lone_state
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR, TOY_CONVNEXT, toy_config

ARCHITECTURES = {
    "vit": ("dino_vits16",),
    "vit with RoPE, SwiGLU and a masked key bias": ("dinov3_7b", "model.qkv_bias=masked_key"),
    "convnext": ("dino_vits16", *TOY_CONVNEXT),
    "resnet": ("dino_resnet50",),
}


def watch(backbone):
    """The names of the linear maps and convolutions that have not been called yet."""
    silent = {name: layer for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    for name, layer in silent.items():
        layer.register_forward_hook(lambda *_, name=name: silent.pop(name, None) and None)
    assert len(silent) > 8
    return silent


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_hook_on_every_layer_fires_in_training_and_after_loading(name, train, photos):
    recipe, *overrides = ARCHITECTURES[name]
    config = toy_config(recipe, *overrides)
    with lone_state(config) as state:
        silent = [watch(network.backbone) for network in (state.student, state.ema)]
        train_step(state, batches_for(state, photos, 0), values_at(config, 0, 24))
    silent.append(watch(backbone := dinotrain.load_backbone(train("run", *overrides, "run.steps=1", recipe=recipe))))
    backbone(torch.randn(2, 3, backbone.image_size, backbone.image_size))
    assert silent == [{}, {}, {}]


def test_float8_leaves_a_hooked_layer_alone(photos, tmp_path):
    body = """
@dinotrain.register("hooked")
class Hooked(dinotrain.Model):
    def modify(self, backbone):
        backbone.blocks[0].ffn.up.register_forward_hook(lambda layer, *_: setattr(layer, "was_called", True))
"""
    overrides = (
        write_plugin(tmp_path, body),
        "ext.hooked.enabled=true",
        "compute.precision=bf16",
        "compute.float8=rowwise",
    )
    with lone_state(config := toy_config("dinov3_vits16", *overrides)) as state:
        train_step(state, batches_for(state, photos, 0), values_at(config, 0, 24))
        first, second = (block.ffn.up for block in state.student.backbone.blocks)
        assert first.was_called and type(second) is not nn.Linear


@pytest.mark.parametrize("overrides", [[], ["optim.name=sgd"], ["compute.precision=bf16"]], ids=str)
def test_a_frozen_weight_does_not_decay(photos, overrides):
    with lone_state(config := toy_config("dinov3_vits16", *AT_PEAK_LR, *overrides)) as state:
        frozen, other = (block.ffn.up.weight for block in state.student.backbone.blocks)
        before = frozen.requires_grad_(False).clone(), other.detach().clone()
        train_step(state, batches_for(state, photos, 0), values_at(config, 0, 24))
        assert torch.equal(frozen, before[0]) and not torch.equal(other, before[1])


def test_a_layer_of_another_type_is_initialised_by_its_own_rule_or_refused():
    config = toy_config("dinov3_vits16")
    with torch.device("meta"):
        network = Network(config.model, config.heads)
        network.backbone.norm, network.backbone.slope = nn.RMSNorm(32), nn.PReLU(4)
        network.backbone.odd = nn.ParameterList([torch.empty(3)])
    assert_same(initial_weight(network, "backbone.norm.weight", 0), torch.ones(32))
    assert_same(initial_weight(network, "backbone.slope.weight", 0), torch.full([4], 0.25))
    with pytest.raises(dinotrain.UserError, match="ParameterList has no reset_parameters"):
        initial_weight(network, "backbone.odd.0", 0)


def test_a_layer_that_a_plug_in_adds_keeps_its_own_initial_values(tmp_path):
    body = """
@dinotrain.register("added")
class Added(dinotrain.Model):
    def modify(self, backbone):
        backbone.norm = nn.RMSNorm(32, device=backbone.norm.weight.device)
        backbone.table = nn.Embedding(500, 32)
"""
    found = []
    for overrides in ([], *[[write_plugin(tmp_path, body), "ext.added.enabled=true"]] * 2):
        torch.manual_seed(len(found))
        with lone_state(toy_config("dinov3_vits16", *overrides)) as state:
            found.append(state.ema.backbone.state_dict())
    plain, added, again = found
    assert_same(added, again)
    assert_same(added["blocks.1.ffn.up.weight"], plain["blocks.1.ffn.up.weight"])
    assert added["norm.weight"].unique().tolist() == [1] and added["table.weight"].std() == pytest.approx(1, abs=0.05)
