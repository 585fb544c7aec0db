"""The files of the timm library."""

import math
import re
from dataclasses import replace
from typing import Any

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.layouts import official
from dinotrain.interop.layouts.tensor_layout import Get, Inexpressible, Layout, Shapes, stage_blocks

# Others have tensors of the same names and shapes, but compute something else with them.
_KNOWN = (
    r"vit_(tiny|small|base|large|giant)_patch\d+_(224|384|(reg4_)?dinov2)|vit_\w+_dinov3(_qkvb)?"
    r"|convnext_(tiny|small|base|large)|resnet(50|101|152)"
)
# Width and heads, by what follows `vit_`. The first that fits counts.
_SIZES = {"tiny": (192, 3), "small": (384, 6), "base": (768, 12), "large": (1024, 16), "huge_plus": (1280, 20)}
_SIZES |= {"huge": (1280, 16), r"giant\w*_dinov2|giant2": (1536, 24), "giant": (1408, 16), "7b": (4096, 32)}
# A file cannot name an epsilon. So for 1e-6 it names an architecture that keeps that default, and spells out the rest.
_PLAIN_EVA = "eva_giant_patch14_224"
_ROPE: dict[str, Any] = {"rope_type": "dinov3", "use_rot_pos_emb": True, "rope_rotate_half": True}
_ROPE |= {"use_abs_pos_emb": False, "use_fc_norm": False, "init_values": 1e-5}


def is_timm(shapes: Shapes) -> bool:
    """Of a file without settings. Where the official names are the same, it counts as official."""
    has_packed_gate = shapes.get("blocks.0.mlp.fc1.weight", (0,))[0] > shapes.get("blocks.0.mlp.fc2.weight", (0, 0))[1]
    return has_packed_gate or not {"reg_token", "blocks.0.gamma_1", "stem.0.weight"}.isdisjoint(shapes)


def layout_for(spec: BackboneSpec, shapes: Shapes | None = None) -> Layout:
    """`shapes` are those of a file that is being read."""
    layout = Layout(spec, {"num_classes": 0, "num_features": spec.dim})
    arguments: dict[str, Any] = {"in_chans": spec.channels}
    if spec.kind == "resnet":
        official.resnet(layout)
        name, own = "resnet50", {"layers": spec.stages}
    elif spec.kind == "convnext":
        name, own = _convnext(layout)
    else:
        arguments |= {
            "embed_dim": spec.dim,
            "depth": spec.depth,
            "num_heads": spec.heads,
            "patch_size": spec.patch_size,
        }
        arguments |= {"qkv_bias": spec.qkv_bias != "none", "global_pool": "token", "dynamic_img_size": True}
        name, own = _with_rope(layout) if spec.position == "rope" else _with_table(layout, shapes)
    layout.settings |= {"architecture": name, "model_args": arguments | own}
    return layout


def preprocessing(spec: BackboneSpec, mean: list[float], std: list[float], image_size: int) -> dict[str, Any]:
    view: dict[str, Any] = {
        "input_size": [spec.channels, image_size, image_size],
        "interpolation": "bicubic",
        "crop_pct": 0.875,
    }
    # Told where the head and the stem are, timm makes them anew for another num_classes or in_chans.
    layers = {"vit": ("head", "patch_embed.proj"), "convnext": ("head.fc", "stem.0"), "resnet": ("fc", "conv1")}
    view |= dict(zip(("classifier", "first_conv"), layers[spec.kind], strict=True))
    return view | {"mean": mean, "std": std, "num_classes": 0}


def without_transform(view: dict[str, Any], keeps_statistics: bool) -> dict[str, Any]:
    """timm fills in whatever is left out. It does fail on an unknown interpolation, and shows its name."""
    left_out = ("crop_pct",) if keeps_statistics else ("crop_pct", "mean", "std")
    kept = {key: value for key, value in view.items() if key not in left_out}
    return kept | {"interpolation": "timm cannot give this model its pixels; use dinotrain.preprocessing"}


def read_spec(settings: dict[str, Any], shapes: Shapes, source: str) -> BackboneSpec:
    name, arguments = settings.get("architecture"), settings.get("model_args") or {}
    is_plain = name == _PLAIN_EVA and _ROPE.items() <= arguments.items()
    if name and not is_plain and not re.fullmatch(_KNOWN, name):
        raise UserError(f"{source} is timm's {name}, which is not an architecture of the DINO family")
    # These leave no trace in the tensors.
    usual = {"act_layer": "relu" if "conv1.weight" in shapes else "gelu", "norm_layer": None, "output_stride": 32}
    for key in (key for key, value in usual.items() if arguments.get(key) not in (None, value)):
        raise UserError(f"{source} has {key}={arguments[key]}, which dinotrain's backbones do not have")
    if "conv1.weight" in shapes:
        return official.read_resnet_spec(shapes)
    if "stem.0.weight" in shapes:
        block, gamma = r"stages\.{}\.blocks\.(\d+)\.", "stages.{}.blocks.0.gamma"
        spec = official.read_convnext_spec(shapes, "stem.0.weight", block, gamma)
        return replace(spec, norm_eps=arguments.get("norm_eps") or spec.norm_eps)
    has_rope, up = "pos_embed" not in shapes, shapes.get("blocks.0.mlp.fc1.weight")
    heads = arguments.get("num_heads") or heads_by_name(name or "")
    spec = official.read_vit_sizes(shapes, source, heads, not up or up[0] > shapes["blocks.0.mlp.fc2.weight"][1])
    spec.registers = shapes.get("reg_token", (0, 0))[1]
    if has_rope:
        bias = "masked_key" if "blocks.0.attn.q_bias" in shapes else "none"
        base = float(arguments.get("rope_temperature", 100))
        return replace(spec, qkv_bias=bias, layer_scale=1e-5, rope_base=base, norm_eps=1e-6 if is_plain else 1e-5)
    rows = shapes["pos_embed"][1]
    spec.position, spec.table_offset, spec.table_antialias = "table", 0.0, True
    spec.table_grid = math.isqrt(rows if math.isqrt(rows) ** 2 == rows else rows - spec.prefix_tokens)
    spec.layer_scale = 1e-5 if "blocks.0.ls1.gamma" in shapes else None
    spec.qkv_bias = "full" if "blocks.0.attn.qkv.bias" in shapes else "none"
    return spec


def heads_by_name(name: str, dim: int | None = None) -> int | None:
    """With `dim`, only if that is the architecture's width."""
    width, heads = next((one for size, one in _SIZES.items() if re.search(rf"\bvit_({size})", name)), (0, None))
    return heads if dim in (None, width) else None


def _ratio(hidden: int, dim: int) -> float:
    return hidden / dim if int(dim * (hidden / dim)) == hidden else (hidden + 0.5) / dim


def _with_table(layout: Layout, shapes: Shapes | None) -> tuple[str, dict[str, Any]]:
    spec, cells = layout.spec, (layout.spec.table_grid or 0) ** 2
    if spec.norm_eps != 1e-6:
        raise Inexpressible(f"timm's files cannot give a ViT with a position table model.norm_eps={spec.norm_eps}")
    official.vit_common(layout, ("fc1",), "fc2")
    official.table_blocks(layout)
    layout.table_rule = 0.0, True
    layout.link("registers", "reg_token", lead=True)
    layout.link("position_table", "pos_embed", lead=True)
    skips_prefix = shapes["pos_embed"][1] == cells if shapes else spec.registers > 0
    if skips_prefix:  # its table has no row for CLS, so that goes into the token
        layout.writers["cls_token"] = lambda get: (get("cls_token") + get("position_table")[:1])[None]
        layout.writers["pos_embed"] = lambda get: get("position_table")[None, 1:]

        def with_cls_row(get: Get) -> torch.Tensor:
            return torch.nn.functional.pad(get("pos_embed")[0], (0, 0, 1, 0))

        layout.readers["position_table"] = with_cls_row
    is_gated = spec.ffn == "swiglu"
    return "vit_giant_patch14_dinov2" if is_gated else "vit_small_patch14_dinov2", {
        "img_size": (spec.table_grid or 0) * spec.patch_size,
        "mlp_ratio": _ratio(spec.ffn_hidden * (1 + is_gated), spec.dim),
        "init_values": 0 if spec.layer_scale is None else 1e-5,
        "reg_tokens": spec.registers,
        "no_embed_class": skips_prefix,
        "fc_norm": False,  # or global_pool="avg" would drop the trained final norm
    }


def _with_rope(layout: Layout) -> tuple[str, dict[str, Any]]:
    spec, is_gated = layout.spec, layout.spec.ffn == "swiglu"
    if spec.qkv_bias == "full":
        raise Inexpressible("timm's ViT with RoPE has no key bias, and model.qkv_bias=full has trained one")
    if spec.norm_eps not in (1e-5, 1e-6):
        raise Inexpressible(f"timm's files cannot give a ViT with RoPE model.norm_eps={spec.norm_eps}")
    official.vit_common(layout, ("fc1_g", "fc1_x") if is_gated else ("fc1",), "fc2")
    layout.link("registers", "reg_token", lead=True)
    for block in range(spec.depth):
        layout.link(f"blocks.{block}.attn.qkv.bias", f"blocks.{block}.attn.q_bias", None, f"blocks.{block}.attn.v_bias")
        layout.layer_scales(block, f"blocks.{block}.gamma_1", f"blocks.{block}.gamma_2")
    own = {"mlp_ratio": _ratio(spec.ffn_hidden, spec.dim), "num_reg_tokens": spec.registers}
    own |= {"rope_temperature": spec.rope_base} | ({"swiglu_mlp": True, "swiglu_align_to": 1} if is_gated else {})
    if spec.norm_eps == 1e-5:
        return "vit_small_patch16_dinov3", own
    return _PLAIN_EVA, own | _ROPE


def _convnext(layout: Layout) -> tuple[str, dict[str, Any]]:
    spec = layout.spec
    if len(spec.stages) != 4:
        raise Inexpressible(f"timm's ConvNeXt has four stages, and model.stages={spec.stages}")
    layout.module("norm", "head.norm")
    for block, stage, place in stage_blocks(spec):
        layout.link(f"blocks.{block}.gamma", f"stages.{stage}.blocks.{place}.gamma")
        for own, name in {"depthwise": "conv_dw", "norm": "norm", "up": "mlp.fc1", "down": "mlp.fc2"}.items():
            layout.module(f"blocks.{block}.{own}", f"stages.{stage}.blocks.{place}.{name}")
        for part in (0, 1):
            layout.module(f"entries.{stage}.{part}", f"stages.{stage}.downsample.{part}" if stage else f"stem.{part}")
    return "convnext_tiny", {"depths": spec.stages, "dims": spec.widths, "norm_eps": spec.norm_eps}
