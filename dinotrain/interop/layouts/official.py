"""The `.pth` files of the official releases. They hold no settings, so those are read from the tensors."""

import math
import re
from dataclasses import replace

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.layouts.tensor_layout import (
    Get,
    Inexpressible,
    Layout,
    Shapes,
    convnext_spec,
    resnet_spec,
    stage_blocks,
    with_hidden_width,
)

HEAD_WIDTH = 64  # of every release without RoPE
_UNUSUAL_HEADS = {4096: 32}  # by width: DINOv3's 7B


def layout_for(spec: BackboneSpec) -> Layout:
    layout = Layout(spec)
    {"vit": _vit, "convnext": _convnext, "resnet": resnet}[spec.kind](layout)
    return layout


def read_spec(shapes: Shapes, get: Get, source: str, is_release: bool, heads: int | None = None) -> BackboneSpec:
    if "conv1.weight" in shapes:
        return read_resnet_spec(shapes)
    if "downsample_layers.0.0.weight" in shapes:
        return read_convnext_spec(shapes, "downsample_layers.0.0.weight", r"stages\.{}\.(\d+)\.", "stages.{}.0.gamma")
    has_rope = "pos_embed" not in shapes
    if has_rope:
        periods = get("rope_embed.periods").float()
        if not 0.99 < periods[0] < 1.01:
            raise UserError(f"{source} has RoPE periods from {periods[0]:.3g}; here they are powers of a base, from 1")
        heads = shapes["cls_token"][-1] // (4 * len(periods))
    spec = read_vit_sizes(shapes, source, heads, is_gated="blocks.0.mlp.w3.weight" in shapes)
    spec.registers = shapes.get("storage_tokens" if has_rope else "register_tokens", (0, 0))[1]
    spec.mask_token, spec.local_norm = "mask_token" in shapes, "local_cls_norm.weight" in shapes
    spec.layer_scale = 1e-5 if "blocks.0.ls1.gamma" in shapes else None
    spec.qkv_bias = "full" if "blocks.0.attn.qkv.bias" in shapes else "none"
    if not has_rope:
        spec.position, spec.table_grid = "table", math.isqrt(shapes["pos_embed"][1] - 1)
        return replace(spec, table_offset=0.0, table_antialias=True) if spec.registers and is_release else spec
    if "blocks.0.attn.qkv.bias_mask" in shapes:
        spec.qkv_bias = "masked_key"
    if len(periods) > 1:  # two digits, because they may be stored in bf16
        spec.rope_base = float(f"{float(periods[-1]) ** (len(periods) / (len(periods) - 1)):.2g}")
    return replace(spec, norm_eps=1e-5 if spec.registers else 1e-6)


def assumed_heads(dim: int, source: str, given: int | None) -> int:
    if given is None and dim % HEAD_WIDTH:
        raise UserError(
            f"{source} does not say how many heads it has, and its width {dim} is no multiple of 64; give heads="
        )
    if given is not None and (given < 1 or dim % given):
        raise UserError(f"{source} has a width of {dim}, which {given} heads cannot share")
    return given or _UNUSUAL_HEADS.get(dim, dim // HEAD_WIDTH)


def read_vit_sizes(shapes: Shapes, source: str, heads: int | None, is_gated: bool) -> BackboneSpec:
    dim, channels, patch_size, _ = shapes["patch_embed.proj.weight"]
    heads = assumed_heads(dim, source, heads)
    depth, ffn = count_of(shapes, r"blocks\.(\d+)\."), "swiglu" if is_gated else "mlp"
    spec = BackboneSpec(dim, depth, heads, patch_size, channels, ffn, mask_token=False)
    return with_hidden_width(spec, (shapes.get("blocks.0.mlp.w3.weight") or shapes["blocks.0.mlp.fc2.weight"])[1])


def read_convnext_spec(shapes: Shapes, stem: str, block: str, gamma: str) -> BackboneSpec:
    stages = range(count_of(shapes, r"stages\.(\d+)\."))
    depths = [count_of(shapes, block.format(stage)) for stage in stages]
    return convnext_spec(shapes[stem][1], depths, [shapes[gamma.format(stage)][0] for stage in stages])


def read_resnet_spec(shapes: Shapes) -> BackboneSpec:
    return resnet_spec(
        shapes["conv1.weight"][1], [count_of(shapes, rf"layer{stage}\.(\d+)\.") for stage in range(1, 5)]
    )


def count_of(shapes: Shapes, pattern: str) -> int:
    return len({found[1] for name in shapes if (found := re.match(pattern, name))})


def vit_common(layout: Layout, up: tuple[str, ...], down: str) -> None:
    """What timm calls by the same names."""
    layout.link("cls_token", "cls_token", lead=True)
    layout.module("patch_embed", "patch_embed.proj")
    layout.module("norm", "norm")
    for block in (f"blocks.{number}" for number in range(layout.spec.depth)):
        for name in ("norm1", "norm2", "attn.proj"):
            layout.module(f"{block}.{name}", f"{block}.{name}")
        layout.link(f"{block}.attn.qkv.weight", f"{block}.attn.qkv.weight")
        layout.module(f"{block}.ffn.up", *(f"{block}.mlp.{name}" for name in up))
        layout.module(f"{block}.ffn.down", f"{block}.mlp.{down}")


def table_blocks(layout: Layout) -> None:
    spec = layout.spec
    for block in (f"blocks.{number}" for number in range(spec.depth)):
        layout.link(f"{block}.attn.qkv.bias", f"{block}.attn.qkv.bias")
        for side in (1, 2):
            layout.link(f"{block}.gamma{side}", f"{block}.ls{side}.gamma")
    layout.mask_key_biases(lambda block: f"blocks.{block}.attn.qkv.bias", slice(spec.dim, 2 * spec.dim))


def _vit(layout: Layout) -> None:
    spec, has_rope = layout.spec, layout.spec.position == "rope"
    vit_common(layout, *((("fc1",), "fc2") if spec.ffn == "mlp" else (("w1", "w2") if has_rope else ("w12",), "w3")))
    table_blocks(layout)
    layout.link("position_table", "pos_embed", lead=True)
    layout.link("registers", "storage_tokens" if has_rope else "register_tokens", lead=True)
    if has_rope or spec.layer_scale is not None or spec.registers or spec.ffn != "mlp":  # the first release has none
        layout.link("mask_token", "mask_token")
        layout.constant("mask_token", torch.zeros(1, spec.dim))
    if not has_rope:
        layout.table_rule = (0.0, True) if spec.registers else (0.1, False)
        return
    if spec.dim // spec.heads < 8 and spec.rope_base != 100:
        raise Inexpressible(f"with heads so narrow, the official layout cannot hold model.rope_base={spec.rope_base}")
    quarter = spec.dim // spec.heads // 4
    layout.constant("rope_embed.periods", spec.rope_base ** (torch.arange(quarter) / quarter))
    layout.module("local_norm", "local_cls_norm")
    for block in range(spec.depth * (spec.qkv_bias == "masked_key")):
        layout.constant(f"blocks.{block}.attn.qkv.bias_mask", torch.tensor([1.0, 0, 1]).repeat_interleave(spec.dim))


def _convnext(layout: Layout) -> None:
    layout.module("norm", "norm")
    for leaf in ("weight", "bias"):  # the final norm has a second name there
        layout.writers[alias := f"norms.{len(layout.spec.stages) - 1}.{leaf}"] = layout.writers[f"norm.{leaf}"]
        layout.optional.add(alias)
    for block, stage, place in stage_blocks(layout.spec):
        layout.link(f"blocks.{block}.gamma", f"stages.{stage}.{place}.gamma")
        for own, name in {"depthwise": "dwconv", "norm": "norm", "up": "pwconv1", "down": "pwconv2"}.items():
            layout.module(f"blocks.{block}.{own}", f"stages.{stage}.{place}.{name}")
        for part in (0, 1):
            layout.module(f"entries.{stage}.{part}", f"downsample_layers.{stage}.{part}")


def resnet(layout: Layout) -> None:
    for module in dict.fromkeys(name.rpartition(".")[0] for name in layout.ours):
        layout.module(module, module)
