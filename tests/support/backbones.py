"""Tiny random backbones of each architecture, stored in our own format."""

from dataclasses import replace

from dinotrain.cli.entry import main
from dinotrain.config.network import BackboneSpec
from dinotrain.interop.layouts.specs import convnext_spec, resnet_spec
from dinotrain.models.backbone import named_weights
from dinotrain.models.network import build_backbone
from dinotrain.runs.history import Origin
from dinotrain.weights.folder import write_folder
from dinotrain.weights.stored_backbone import StoredBackbone
from tests.support.tensors import randomise

ROPE = BackboneSpec(32, 2, 2, 8, layer_scale=1.0, qkv_bias="masked_key")
TABLE = BackboneSpec(32, 2, 2, 8, position="table", table_grid=4)
SPECS = {
    "v1": TABLE,
    "v2": replace(TABLE, layer_scale=1.0, qkv_bias="masked_key", channels=5),
    "v2 gated with registers": replace(TABLE, ffn="swiglu", registers=2, local_norm=True),
    "v3": replace(ROPE, registers=1),
    "v3 7b": replace(
        ROPE, ffn="swiglu", ffn_ratio=3, ffn_align=64, qkv_bias="none", registers=4, local_norm=True, norm_eps=1e-5
    ),
    "convnext": convnext_spec(3, [1, 1, 2, 1], [4, 8, 16, 32]),
    "resnet": resnet_spec(3, [1, 1, 1, 1]),
}


def source(spec, folder):
    module = randomise(build_backbone(spec))
    for statistic in module.buffers():
        statistic.uniform_(0.5, 1.5)
    stats, get = ([0.5] * spec.channels, [0.25] * spec.channels), lambda name: named_weights(module)[name].detach()
    folder.mkdir()
    write_folder(folder, StoredBackbone(spec, *stats, 32, 7, get, [Origin("a <b>*model*", licence="mit")]), "own")
    return folder


def export(model, out, *overrides, status=0):
    assert main(["export", f"model={model}", f"out={out}", *overrides]) == status
    return out
