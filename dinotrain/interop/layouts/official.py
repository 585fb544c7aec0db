"""The layout of the official `.pth` files. They hold no settings, so the architecture is read from the tensors.

timm uses most of the same names, and so shares several of these functions.
"""

import math
from dataclasses import replace

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import Shapes, Tensors
from dinotrain.interop.layouts.specs import (
    convnext_spec,
    count_modules,
    count_registers,
    resnet_spec,
    stage_blocks,
    with_hidden_width,
)
from dinotrain.interop.layouts.tensor_layout import TableResizing, TensorLayout, UnsupportedArchitecture

HEAD_WIDTH = 64  # of an attention head, in every release without RoPE
_UNUSUAL_HEADS = {4096: 32}  # by width: DINOv3's 7B
_CONVNEXT_BLOCK = {"depthwise": "dwconv", "norm": "norm", "up": "pwconv1", "down": "pwconv2"}


def read_spec(tensors: Tensors, source: str, is_release: bool, heads: int | None = None) -> BackboneSpec:
    """`is_release` is False for a training checkpoint. `source` names the file in messages."""
    shapes = tensors.shapes
    if "conv1.weight" in shapes:
        return read_resnet_spec(shapes)
    if "downsample_layers.0.0.weight" in shapes:
        return read_convnext_spec(shapes, stem="downsample_layers.0.0.weight", blocks="stages.{stage}")
    if "pos_embed" not in shapes:
        return _read_rope_spec(tensors, source)

    spec = _read_vit_spec(shapes, source, heads, "register_tokens")
    spec.position = "table"
    spec.table_grid = math.isqrt(shapes["pos_embed"][1] - 1)
    if spec.registers and is_release:  # DINOv2's releases with registers resize their table differently
        spec.table_offset = 0.0
        spec.table_antialias = True
    return spec


def _read_rope_spec(tensors: Tensors, source: str) -> BackboneSpec:
    """The periods are `base ** (i / n)` for i from 0 to n - 1, where n is a quarter of a head's width."""
    periods = tensors.get("rope_embed.periods").float()
    if not 0.99 < periods[0] < 1.01:
        raise UserError(f"{source} has RoPE periods from {periods[0]:.3g}; here they are powers of a base, from 1")
    count = len(periods)
    heads = tensors.shapes["cls_token"][-1] // (4 * count)
    spec = _read_vit_spec(tensors.shapes, source, heads, "storage_tokens")
    if "blocks.0.attn.qkv.bias_mask" in tensors.shapes:
        spec.qkv_bias = "masked_key"
    if count > 1:
        base = float(periods[-1]) ** (count / (count - 1))
        spec.rope_base = float(f"{base:.2g}")  # two digits, because the periods may be stored in bf16
    spec.norm_eps = 1e-5 if spec.registers else 1e-6
    return spec


def _read_vit_spec(shapes: Shapes, source: str, heads: int | None, registers_name: str) -> BackboneSpec:
    return replace(
        read_vit_sizes(shapes, source, heads, is_gated="blocks.0.mlp.w3.weight" in shapes),
        registers=count_registers(shapes, registers_name),
        mask_token="mask_token" in shapes,
        local_norm="local_cls_norm.weight" in shapes,
        layer_scale=1e-5 if "blocks.0.ls1.gamma" in shapes else None,
        qkv_bias="full" if "blocks.0.attn.qkv.bias" in shapes else "none",
    )


def given_or_usual_heads(dim: int, source: str, given: int | None) -> int:
    """The number of attention heads for a file that does not state it."""
    if given is not None:
        if given < 1 or dim % given:
            raise UserError(f"{source} has a width of {dim}, which {given} heads cannot share")
        return given
    if dim % HEAD_WIDTH:
        raise UserError(
            f"{source} does not say how many heads it has, and its width {dim} is no multiple of 64; give heads="
        )
    return _UNUSUAL_HEADS.get(dim, dim // HEAD_WIDTH)


def read_vit_sizes(shapes: Shapes, source: str, heads: int | None, is_gated: bool) -> BackboneSpec:
    dim, channels, patch_size, _ = shapes["patch_embed.proj.weight"]
    spec = BackboneSpec(
        dim=dim,
        depth=count_modules(shapes, r"blocks\.(\d+)\."),
        heads=given_or_usual_heads(dim, source, heads),
        patch_size=patch_size,
        channels=channels,
        ffn="swiglu" if is_gated else "mlp",
        mask_token=False,
    )
    down_shape = shapes.get("blocks.0.mlp.w3.weight") or shapes["blocks.0.mlp.fc2.weight"]
    return with_hidden_width(spec, down_shape[1])


def read_convnext_spec(shapes: Shapes, stem: str, blocks: str) -> BackboneSpec:
    """`stem` names the first kernel. `blocks` names the list of a stage's blocks, with a placeholder for `stage`."""
    depths = []
    widths = []
    for stage in range(count_modules(shapes, r"stages\.(\d+)\.")):
        block_list = blocks.format(stage=stage)
        depths.append(count_modules(shapes, rf"{block_list}\.(\d+)\."))
        widths.append(shapes[f"{block_list}.0.gamma"][0])
    return convnext_spec(shapes[stem][1], depths, widths)


def read_resnet_spec(shapes: Shapes) -> BackboneSpec:
    depths = [count_modules(shapes, rf"layer{stage}\.(\d+)\.") for stage in range(1, 5)]
    return resnet_spec(shapes["conv1.weight"][1], depths)


def layout_for(spec: BackboneSpec) -> TensorLayout:
    layout = TensorLayout(spec)
    if spec.kind == "resnet":
        link_resnet(layout)
    elif spec.kind == "convnext":
        _link_convnext(layout)
    elif spec.position == "rope":
        _link_rope_vit(layout)
    else:
        _link_table_vit(layout)
    return layout


def link_vit_modules(layout: TensorLayout, ffn_up: tuple[str, ...], ffn_down: str) -> None:
    """Links what all official and timm ViTs name alike. The arguments name the linear layers within `mlp`."""
    layout.link("cls_token", "cls_token", leading_axis=True)
    layout.link_module("patch_embed", "patch_embed.proj")
    layout.link_module("norm", "norm")
    for number in range(layout.spec.depth):
        block = f"blocks.{number}"
        for name in ("norm1", "norm2", "attn.proj"):
            layout.link_module(f"{block}.{name}", f"{block}.{name}")
        layout.link(f"{block}.attn.qkv.weight", f"{block}.attn.qkv.weight")
        layout.link_module(f"{block}.ffn.up", *(f"{block}.mlp.{name}" for name in ffn_up))
        layout.link_module(f"{block}.ffn.down", f"{block}.mlp.{ffn_down}")


def link_qkv_biases_and_layer_scales(layout: TensorLayout) -> None:
    dim = layout.spec.dim
    for number in range(layout.spec.depth):
        block = f"blocks.{number}"
        layout.link(f"{block}.attn.qkv.bias", f"{block}.attn.qkv.bias")
        layout.zero_key_bias(f"{block}.attn.qkv.bias", slice(dim, 2 * dim))
        layout.link(f"{block}.gamma1", f"{block}.ls1.gamma")
        layout.link(f"{block}.gamma2", f"{block}.ls2.gamma")


def _link_table_vit(layout: TensorLayout) -> None:
    """The ViT of DINO, iBOT and DINOv2."""
    spec = layout.spec
    if spec.ffn == "mlp":
        link_vit_modules(layout, ("fc1",), "fc2")
    else:
        link_vit_modules(layout, ("w12",), "w3")
    link_qkv_biases_and_layer_scales(layout)
    layout.link("position_table", "pos_embed", leading_axis=True)
    layout.link("registers", "register_tokens", leading_axis=True)
    needs_dinov2 = spec.layer_scale is not None or spec.registers or spec.ffn != "mlp"
    if needs_dinov2:  # DINO's ViT has no mask token
        _link_mask_token(layout)
    if spec.registers:
        layout.table_resizing = TableResizing(offset=0.0, antialias=True)
    else:
        layout.table_resizing = TableResizing(offset=0.1, antialias=False)


def _link_rope_vit(layout: TensorLayout) -> None:
    """The ViT of DINOv3."""
    spec = layout.spec
    head_width = spec.dim // spec.heads
    if head_width < 8 and spec.rope_base != 100:  # a single period does not tell the base
        raise UnsupportedArchitecture(
            f"with heads so narrow, the official layout cannot hold model.rope_base={spec.rope_base}"
        )
    if spec.ffn == "mlp":
        link_vit_modules(layout, ("fc1",), "fc2")
    else:
        link_vit_modules(layout, ("w1", "w2"), "w3")
    link_qkv_biases_and_layer_scales(layout)
    layout.link("registers", "storage_tokens", leading_axis=True)
    _link_mask_token(layout)
    period_count = head_width // 4
    layout.add_constant("rope_embed.periods", spec.rope_base ** (torch.arange(period_count) / period_count))
    layout.link_module("local_norm", "local_cls_norm")
    if spec.qkv_bias == "masked_key":
        for block in range(spec.depth):
            bias_mask = torch.tensor([1.0, 0, 1]).repeat_interleave(spec.dim)  # query, key, value
            layout.add_constant(f"blocks.{block}.attn.qkv.bias_mask", bias_mask)


def _link_mask_token(layout: TensorLayout) -> None:
    layout.link("mask_token", "mask_token")
    layout.add_constant("mask_token", torch.zeros(1, layout.spec.dim))


def _link_convnext(layout: TensorLayout) -> None:
    layout.link_module("norm", "norm")
    last_stage = len(layout.spec.stages) - 1
    for leaf in ("weight", "bias"):
        alias = f"norms.{last_stage}.{leaf}"  # the official model holds its final norm under two names
        layout.writers[alias] = layout.writers[f"norm.{leaf}"]
        layout.optional.add(alias)
    for block, stage, position in stage_blocks(layout.spec):
        layout.link(f"blocks.{block}.gamma", f"stages.{stage}.{position}.gamma")
        for ours, theirs in _CONVNEXT_BLOCK.items():
            layout.link_module(f"blocks.{block}.{ours}", f"stages.{stage}.{position}.{theirs}")
        for part in (0, 1):
            layout.link_module(f"entries.{stage}.{part}", f"downsample_layers.{stage}.{part}")


def link_resnet(layout: TensorLayout) -> None:
    """Our ResNet has torchvision's names, as the official one and timm's do."""
    modules = dict.fromkeys(name.rpartition(".")[0] for name in layout.our_shapes)
    for module in modules:
        layout.link_module(module, module)
