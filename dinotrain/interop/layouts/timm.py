"""The layout and the config.json of the timm library."""

import math
import re
from dataclasses import replace
from typing import Any

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import GetTensor, Shapes
from dinotrain.interop.layouts import official
from dinotrain.interop.layouts.specs import count_registers, stage_blocks
from dinotrain.interop.layouts.tensor_layout import TableResizing, TensorLayout, UnsupportedArchitecture

# Some other architectures have tensors of the same names and shapes, but compute something else with them.
_KNOWN_ARCHITECTURES = (
    r"vit_(tiny|small|base|large|giant)_patch\d+_(224|384|(reg4_)?dinov2)",
    r"vit_\w+_dinov3(_qkvb)?",
    r"convnext_(tiny|small|base|large)",
    r"resnet(50|101|152)",
)
# The attention heads of those ViTs, by the part of the name that precedes `_patch`.
_HEADS_BY_SIZE = {
    "vit_tiny": 3,
    "vit_small": 6,
    "vit_small_plus": 6,
    "vit_base": 12,
    "vit_large": 16,
    "vit_huge_plus": 20,
    "vit_giant": 16,
    "vit_7b": 32,
}
_DINOV2_GIANT_HEADS = 24
# A config.json cannot state an epsilon, and timm's DINOv3 has 1e-5. For 1e-6, the file names this architecture, which
# keeps that default, and turns it into DINOv3 with the arguments below.
_EVA_ARCHITECTURE = "eva_giant_patch14_224"
_EVA_AS_DINOV3: dict[str, Any] = {
    "rope_type": "dinov3",
    "use_rot_pos_emb": True,
    "rope_rotate_half": True,
    "use_abs_pos_emb": False,
    "use_fc_norm": False,
    "init_values": 1e-5,
}
_CONVNEXT_BLOCK = {"depthwise": "conv_dw", "norm": "norm", "up": "mlp.fc1", "down": "mlp.fc2"}
CLASSIFIER_LAYERS = {"vit": "head", "convnext": "head.fc", "resnet": "fc"}
_FIRST_CONVOLUTION = {"vit": "patch_embed.proj", "convnext": "stem.0", "resnet": "conv1"}


def has_timm_names(shapes: Shapes) -> bool:
    """For a file without a config.json. If the official names would be the same, the file counts as official."""
    if any(name in shapes for name in ("reg_token", "blocks.0.gamma_1", "stem.0.weight")):
        return True
    up_width = shapes.get("blocks.0.mlp.fc1.weight", (0, 0))[0]
    hidden_width = shapes.get("blocks.0.mlp.fc2.weight", (0, 0))[1]
    return up_width > hidden_width  # timm packs SwiGLU's gate into `fc1`


def read_spec(config: dict[str, Any], shapes: Shapes, source: str) -> BackboneSpec:
    name = config.get("architecture") or ""
    arguments = config.get("model_args") or {}
    is_eva = name == _EVA_ARCHITECTURE and _EVA_AS_DINOV3.items() <= arguments.items()
    if name and not is_eva and not re.fullmatch("|".join(_KNOWN_ARCHITECTURES), name):
        raise UserError(f"{source} is timm's {name}, which is not an architecture of the DINO family")
    is_resnet = "conv1.weight" in shapes
    _check_arguments(arguments, is_resnet, source)

    if is_resnet:
        return official.read_resnet_spec(shapes)
    if "stem.0.weight" in shapes:
        spec = official.read_convnext_spec(shapes, stem="stem.0.weight", blocks="stages.{stage}.blocks")
        return replace(spec, norm_eps=arguments.get("norm_eps") or spec.norm_eps)
    spec = _read_vit_sizes(shapes, source, arguments.get("num_heads") or _heads_of_architecture(name))
    if "pos_embed" in shapes:
        return _with_position_table(spec, shapes)
    return replace(
        spec,
        qkv_bias="masked_key" if "blocks.0.attn.q_bias" in shapes else "none",
        layer_scale=1e-5,
        rope_base=float(arguments.get("rope_temperature", 100)),
        norm_eps=1e-6 if is_eva else 1e-5,
    )


def _check_arguments(arguments: dict[str, Any], is_resnet: bool, source: str) -> None:
    """Refuses the arguments that change the model and leave no trace in its tensors."""
    supported = {"act_layer": "relu" if is_resnet else "gelu", "norm_layer": None, "output_stride": 32}
    for key, value in supported.items():
        if arguments.get(key) not in (None, value):
            raise UserError(f"{source} has {key}={arguments[key]}, which dinotrain's backbones do not have")


def _heads_of_architecture(name: str) -> int | None:
    size = name.partition("_patch")[0]
    if size == "vit_giant" and name.endswith("_dinov2"):
        return _DINOV2_GIANT_HEADS
    return _HEADS_BY_SIZE.get(size)


def _read_vit_sizes(shapes: Shapes, source: str, heads: int | None) -> BackboneSpec:
    up_shape = shapes.get("blocks.0.mlp.fc1.weight")
    # SwiGLU either has two layers in place of `fc1`, or packs both into it.
    is_gated = not up_shape or up_shape[0] > shapes["blocks.0.mlp.fc2.weight"][1]
    spec = official.read_vit_sizes(shapes, source, heads, is_gated)
    return replace(spec, registers=count_registers(shapes, "reg_token"))


def _with_position_table(spec: BackboneSpec, shapes: Shapes) -> BackboneSpec:
    rows = shapes["pos_embed"][1]
    has_only_patch_rows = math.isqrt(rows) ** 2 == rows
    patches = rows if has_only_patch_rows else rows - spec.prefix_tokens
    return replace(
        spec,
        position="table",
        table_grid=math.isqrt(patches),
        table_offset=0.0,
        table_antialias=True,
        layer_scale=1e-5 if "blocks.0.ls1.gamma" in shapes else None,
        qkv_bias="full" if "blocks.0.attn.qkv.bias" in shapes else "none",
    )


def layout_for(spec: BackboneSpec, shapes: Shapes | None = None) -> TensorLayout:
    """`shapes` are those of the file, if the layout is for reading one."""
    layout = TensorLayout(spec, {"num_classes": 0, "num_features": spec.dim})
    if spec.kind == "resnet":
        official.link_resnet(layout)
        _set_architecture(layout, "resnet50", {"layers": spec.stages})
    elif spec.kind == "convnext":
        _link_convnext(layout)
    elif spec.position == "rope":
        _link_rope_vit(layout)
    else:
        _link_table_vit(layout, shapes)
    return layout


def _set_architecture(layout: TensorLayout, name: str, arguments: dict[str, Any]) -> None:
    """The config.json names one of timm's architectures, and overrides its sizes with `model_args`."""
    layout.config["architecture"] = name
    layout.config["model_args"] = {"in_chans": layout.spec.channels, **arguments}


def _vit_arguments(spec: BackboneSpec) -> dict[str, Any]:
    return {
        "embed_dim": spec.dim,
        "depth": spec.depth,
        "num_heads": spec.heads,
        "patch_size": spec.patch_size,
        "qkv_bias": spec.qkv_bias != "none",
        "global_pool": "token",
        "dynamic_img_size": True,
    }


def _mlp_ratio(hidden: int, dim: int) -> float:
    """timm computes `int(dim * ratio)`, which a rounding error could make one too small."""
    ratio = hidden / dim
    return ratio if int(dim * ratio) == hidden else (hidden + 0.5) / dim


def _link_table_vit(layout: TensorLayout, shapes: Shapes | None) -> None:
    spec = layout.spec
    if spec.norm_eps != 1e-6:
        raise UnsupportedArchitecture(
            f"timm's files cannot give a ViT with a position table model.norm_eps={spec.norm_eps}"
        )
    official.link_vit_modules(layout, ("fc1",), "fc2")
    official.link_qkv_biases_and_layer_scales(layout)
    layout.table_resizing = TableResizing(offset=0.0, antialias=True)
    layout.link("registers", "reg_token", leading_axis=True)
    layout.link("position_table", "pos_embed", leading_axis=True)
    grid = spec.table_grid or 0
    has_only_patch_rows = shapes["pos_embed"][1] == grid**2 if shapes else spec.registers > 0
    if has_only_patch_rows:
        _fold_cls_row_into_token(layout)

    is_gated = spec.ffn == "swiglu"
    up_width = 2 * spec.ffn_hidden if is_gated else spec.ffn_hidden
    arguments = _vit_arguments(spec) | {
        "img_size": grid * spec.patch_size,
        "mlp_ratio": _mlp_ratio(up_width, spec.dim),
        "init_values": 0 if spec.layer_scale is None else 1e-5,
        "reg_tokens": spec.registers,
        "no_embed_class": has_only_patch_rows,
        "fc_norm": False,  # or global_pool="avg" would drop the trained final norm
    }
    _set_architecture(layout, "vit_giant_patch14_dinov2" if is_gated else "vit_small_patch14_dinov2", arguments)


def _fold_cls_row_into_token(layout: TensorLayout) -> None:
    """timm's table has no row for CLS here. That row is added to the CLS token, and is read back as zeros."""

    def write_cls_token(get: GetTensor) -> torch.Tensor:
        return (get("cls_token") + get("position_table")[:1])[None]

    def write_table(get: GetTensor) -> torch.Tensor:
        return get("position_table")[None, 1:]

    def read_table(get: GetTensor) -> torch.Tensor:
        return torch.nn.functional.pad(get("pos_embed")[0], (0, 0, 1, 0))

    layout.writers["cls_token"] = write_cls_token
    layout.writers["pos_embed"] = write_table
    layout.readers["position_table"] = read_table


def _link_rope_vit(layout: TensorLayout) -> None:
    spec = layout.spec
    if spec.qkv_bias == "full":
        raise UnsupportedArchitecture("timm's ViT with RoPE has no key bias, and model.qkv_bias=full has trained one")
    if spec.norm_eps not in (1e-5, 1e-6):
        raise UnsupportedArchitecture(f"timm's files cannot give a ViT with RoPE model.norm_eps={spec.norm_eps}")
    is_gated = spec.ffn == "swiglu"
    official.link_vit_modules(layout, ("fc1_g", "fc1_x") if is_gated else ("fc1",), "fc2")
    layout.link("registers", "reg_token", leading_axis=True)
    for number in range(spec.depth):
        block = f"blocks.{number}"
        layout.link(f"{block}.attn.qkv.bias", f"{block}.attn.q_bias", None, f"{block}.attn.v_bias")
        layout.link_layer_scales(number, f"{block}.gamma_1", f"{block}.gamma_2")

    arguments = _vit_arguments(spec) | {
        "mlp_ratio": _mlp_ratio(spec.ffn_hidden, spec.dim),
        "num_reg_tokens": spec.registers,
        "rope_temperature": spec.rope_base,
    }
    if is_gated:
        arguments |= {"swiglu_mlp": True, "swiglu_align_to": 1}
    if spec.norm_eps == 1e-5:
        _set_architecture(layout, "vit_small_patch16_dinov3", arguments)
    else:
        _set_architecture(layout, _EVA_ARCHITECTURE, arguments | _EVA_AS_DINOV3)


def _link_convnext(layout: TensorLayout) -> None:
    spec = layout.spec
    if len(spec.stages) != 4:
        raise UnsupportedArchitecture(f"timm's ConvNeXt has four stages, and model.stages={spec.stages}")
    layout.link_module("norm", "head.norm")
    for block, stage, position in stage_blocks(spec):
        their_block = f"stages.{stage}.blocks.{position}"
        layout.link(f"blocks.{block}.gamma", f"{their_block}.gamma")
        for ours, theirs in _CONVNEXT_BLOCK.items():
            layout.link_module(f"blocks.{block}.{ours}", f"{their_block}.{theirs}")
        their_entry = f"stages.{stage}.downsample" if stage else "stem"
        for part in (0, 1):
            layout.link_module(f"entries.{stage}.{part}", f"{their_entry}.{part}")
    _set_architecture(layout, "convnext_tiny", {"depths": spec.stages, "dims": spec.widths, "norm_eps": spec.norm_eps})


def pretrained_config(
    spec: BackboneSpec, mean: list[float], std: list[float], image_size: int, crop_share: float
) -> dict[str, Any]:
    """The `pretrained_cfg` of a config.json, from which timm builds its transform."""
    return {
        "input_size": [spec.channels, image_size, image_size],
        "interpolation": "bicubic",
        "crop_pct": crop_share,
        # With these two names, timm can rebuild the head and the stem for another num_classes or in_chans.
        "classifier": CLASSIFIER_LAYERS[spec.kind],
        "first_conv": _FIRST_CONVOLUTION[spec.kind],
        "mean": mean,
        "std": std,
        "num_classes": 0,
    }


def disable_transform(pretrained: dict[str, Any], keep_normalisation: bool) -> dict[str, Any]:
    """Makes timm refuse to build a transform that would give the model wrong pixels.

    Leaving entries out is not enough, because timm fills in defaults. But it fails on an unknown interpolation and
    prints its name, so that name is our message.
    """
    removed = ("crop_pct",) if keep_normalisation else ("crop_pct", "mean", "std")
    kept = {key: value for key, value in pretrained.items() if key not in removed}
    return kept | {"interpolation": "timm cannot give this model its pixels; use dinotrain.preprocessing"}
