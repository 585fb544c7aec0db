"""The files of the transformers library."""

import math
from dataclasses import replace
from typing import Any

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.layouts.tensor_layout import (
    Inexpressible,
    Layout,
    Shapes,
    convnext_spec,
    resnet_spec,
    stage_blocks,
    with_hidden_width,
)

_CROP_SHARE = 0.875
CLASSES = {
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "dinov3_convnext": "DINOv3ConvNextModel",
    "resnet": "ResNetModel",
}
_SIZES = {"dim": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}
_SIZES |= {"patch_size": "patch_size", "channels": "num_channels", "norm_eps": "layer_norm_eps"}
_RESNET = {"layer_type": "bottleneck", "hidden_act": "relu", "embedding_size": 64}
_RESNET |= {
    "hidden_sizes": [256, 512, 1024, 2048],
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


def model_type_for(spec: BackboneSpec) -> str:
    if spec.kind != "vit":
        return {"convnext": "dinov3_convnext", "resnet": "resnet"}[spec.kind]
    if spec.position == "rope":
        return "dinov3_vit"
    if spec.registers:
        return "dinov2_with_registers"
    return "vit" if spec.layer_scale is None and spec.ffn == "mlp" else "dinov2"


def layout_for(spec: BackboneSpec, model_type: str | None = None) -> Layout:
    model_type = model_type or model_type_for(spec)
    layout = Layout(spec, {"model_type": model_type, "architectures": [CLASSES[model_type]]})
    if spec.kind == "vit":
        layout.settings |= {theirs: getattr(spec, ours) for ours, theirs in _SIZES.items()}
        layout.link("cls_token", "embeddings.cls_token", lead=True)
        layout.link("registers", "embeddings.register_tokens", lead=True)
    {"dinov3_vit": _dinov3, "dinov3_convnext": _convnext, "resnet": _resnet}.get(model_type, _with_table)(layout)
    return layout


def require_known(model_type: str, source: str) -> None:
    if model_type not in CLASSES:
        raise UserError(f"{source} is a {model_type} model; dinotrain reads {', '.join(CLASSES)}")


def read_spec(settings: dict[str, Any], shapes: Shapes, source: str) -> BackboneSpec:
    """The defaults are the library's, for a config.json that leaves them out."""
    kind, channels = settings["model_type"], settings.get("num_channels", 3)
    require_known(kind, source)
    is_gated = settings.get("use_gated_mlp", False)
    fixed = _RESNET if kind == "resnet" else {"hidden_act": "silu" if is_gated else "gelu"}
    fixed = fixed | {"proj_bias": True, "mlp_bias": True, "value_bias": settings.get("query_bias", True)}
    for name, value in fixed.items():
        if settings.get(name, value) != value:
            raise UserError(f"{source} has {name}={settings[name]}, and dinotrain's backbones need {value}")
    if kind == "resnet":
        return resnet_spec(channels, settings["depths"])
    if kind == "dinov3_convnext":
        return convnext_spec(
            channels, settings["depths"], settings["hidden_sizes"], settings.get("layer_norm_eps", 1e-6)
        )
    settings = {"num_channels": 3, "layer_norm_eps": {"vit": 1e-12, "dinov3_vit": 1e-5}.get(kind, 1e-6)} | settings
    spec = BackboneSpec(
        **{ours: settings[theirs] for ours, theirs in _SIZES.items()},
        ffn="swiglu" if is_gated or settings.get("use_swiglu_ffn") else "mlp",
        layer_scale=None if kind == "vit" else settings.get("layerscale_value", 1.0),
        registers=settings.get("num_register_tokens", 4 * (kind == "dinov2_with_registers")),
        mask_token="embeddings.mask_token" in shapes,
    )
    if kind == "dinov3_vit":
        bias = "full" if settings.get("key_bias") else "masked_key" if settings.get("query_bias", True) else "none"
        spec = replace(spec, qkv_bias=bias, rope_base=settings.get("rope_theta", 100.0))
        return with_hidden_width(spec, settings["intermediate_size"])
    spec.position, spec.table_grid = "table", settings.get("image_size", 224) // spec.patch_size
    spec.table_offset, spec.table_antialias = 0.0, kind == "dinov2_with_registers"
    spec.qkv_bias = "full" if settings.get("qkv_bias", True) else "none"
    if kind == "vit":
        return with_hidden_width(spec, settings["intermediate_size"])
    return replace(spec, ffn_ratio=float(settings.get("mlp_ratio", 4)))


def processor_settings(spec: BackboneSpec, mean: list[float], std: list[float], image_size: int) -> dict[str, Any]:
    """The test view. Of the library's processors, only Perceiver's crops before it resizes, as we do.

    It crops `size` / `crop_size` of the shorter side, rounded down.
    """
    whole = image_size / _CROP_SHARE
    if image_size / whole < _CROP_SHARE:  # by a rounding error, which would cost the crop a whole pixel
        whole = math.nextafter(whole, 0)
    steps = dict.fromkeys(("do_resize", "do_center_crop", "do_rescale", "do_normalize"), True)
    sizes = {
        "size": {"height": image_size, "width": image_size},
        "crop_size": {"height": whole, "width": whole},
        "resample": 3,
    }
    values = {"rescale_factor": 1 / 255, "image_mean": mean, "image_std": std, "do_convert_rgb": spec.channels == 3}
    return {"image_processor_type": "PerceiverImageProcessor", **steps, **sizes, **values}


def _with_table(layout: Layout) -> None:
    spec, is_first = layout.spec, layout.settings["model_type"] == "vit"
    layout.settings |= {"image_size": (spec.table_grid or 0) * spec.patch_size, "hidden_act": "gelu"}
    layout.settings["qkv_bias"] = spec.qkv_bias != "none"
    layout.link("position_table", "embeddings.position_embeddings", lead=True)
    layout.module("patch_embed", "embeddings.patch_embeddings.projection")
    layout.module("norm", "layernorm")
    if is_first:
        layout.settings["intermediate_size"] = spec.ffn_hidden
        layout.constant("pooler.dense.weight", torch.eye(spec.dim))  # which would otherwise be random
        layout.constant("pooler.dense.bias", torch.zeros(spec.dim))
        names = "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"
    else:
        layout.table_rule = 0.0, layout.settings["model_type"] == "dinov2_with_registers"
        if replace(spec, ffn_ratio=round(spec.ffn_ratio), ffn_align=8).ffn_hidden != spec.ffn_hidden:
            key = "ffn_align" if spec.ffn_ratio == round(spec.ffn_ratio) else "ffn_ratio"
            raise Inexpressible(f"transformers has no DINOv2 with model.{key}={getattr(spec, key)}")
        layout.settings |= {"mlp_ratio": round(spec.ffn_ratio), "use_swiglu_ffn": spec.ffn == "swiglu"}
        layout.settings |= {"num_register_tokens": spec.registers} if spec.registers else {}
        layout.link("mask_token", "embeddings.mask_token")
        layout.constant("embeddings.mask_token", torch.zeros(1, spec.dim))
        names = (
            "norm1",
            "norm2",
            *(("mlp.fc1", "mlp.fc2") if spec.ffn == "mlp" else ("mlp.weights_in", "mlp.weights_out")),
        )
    for block in range(spec.depth):
        ours, theirs = f"blocks.{block}", f"encoder.layer.{block}"
        for own, name in zip(("norm1", "norm2", "ffn.up", "ffn.down"), names, strict=True):
            layout.module(f"{ours}.{own}", f"{theirs}.{name}")
        layout.module(
            f"{ours}.attn.qkv", *(f"{theirs}.attention.attention.{part}" for part in ("query", "key", "value"))
        )
        layout.module(f"{ours}.attn.proj", f"{theirs}.attention.output.dense")
        if not is_first:
            layout.layer_scales(block, f"{theirs}.layer_scale1.lambda1", f"{theirs}.layer_scale2.lambda1")
    layout.mask_key_biases(lambda block: f"encoder.layer.{block}.attention.attention.key.bias")


def _dinov3(layout: Layout) -> None:
    spec, is_gated = layout.spec, layout.spec.ffn == "swiglu"
    layout.settings |= {
        "intermediate_size": spec.ffn_hidden,
        "use_gated_mlp": is_gated,
        "hidden_act": "silu" if is_gated else "gelu",
        "num_register_tokens": spec.registers,
        "rope_theta": float(spec.rope_base),
        "pos_embed_rescale": float(spec.rope_rescale) if spec.rope_rescale != 1 else None,
        "query_bias": spec.qkv_bias != "none",
        "key_bias": spec.qkv_bias == "full",
        "value_bias": spec.qkv_bias != "none",
    }
    layout.link("mask_token", "embeddings.mask_token", lead=True)
    layout.constant("embeddings.mask_token", torch.zeros(1, 1, spec.dim))
    layout.constant("embeddings.register_tokens", torch.zeros(1, 0, spec.dim))
    layout.module("patch_embed", "embeddings.patch_embeddings")
    layout.module("norm", "norm")
    for block in range(spec.depth):
        ours, theirs = f"blocks.{block}", f"layer.{block}"
        query, key, value = (f"{theirs}.attention.{part}_proj" for part in "qkv")
        layout.link(f"{ours}.attn.qkv.weight", f"{query}.weight", f"{key}.weight", f"{value}.weight")
        key_bias = f"{key}.bias" if spec.qkv_bias == "full" else None
        layout.link(f"{ours}.attn.qkv.bias", f"{query}.bias", key_bias, f"{value}.bias")
        layout.module(f"{ours}.ffn.up", *[f"{theirs}.mlp.gate_proj"] * is_gated, f"{theirs}.mlp.up_proj")
        names = {"norm1": "norm1", "norm2": "norm2", "attn.proj": "attention.o_proj", "ffn.down": "mlp.down_proj"}
        for own, name in names.items():
            layout.module(f"{ours}.{own}", f"{theirs}.{name}")
        layout.layer_scales(block, f"{theirs}.layer_scale1.lambda1", f"{theirs}.layer_scale2.lambda1")


def _convnext(layout: Layout) -> None:
    spec = layout.spec
    layout.settings |= {"num_channels": spec.channels, "hidden_sizes": spec.widths, "depths": spec.stages}
    layout.settings |= {"layer_norm_eps": spec.norm_eps, "hidden_act": "gelu"}
    layout.module("norm", "layer_norm")
    names = {"depthwise": "depthwise_conv", "norm": "layer_norm", "up": "pointwise_conv1", "down": "pointwise_conv2"}
    for block, stage, place in stage_blocks(spec):
        layout.link(f"blocks.{block}.gamma", f"stages.{stage}.layers.{place}.gamma")
        for own, name in names.items():
            layout.module(f"blocks.{block}.{own}", f"stages.{stage}.layers.{place}.{name}")
        for part in (0, 1):
            layout.module(f"entries.{stage}.{part}", f"stages.{stage}.downsample_layers.{part}")


def _resnet(layout: Layout) -> None:
    layout.settings |= {"num_channels": layout.spec.channels, "depths": layout.spec.stages, **_RESNET}
    pairs = {"embedder.embedder": ("conv1", "bn1")}
    for _, stage, place in stage_blocks(layout.spec):
        ours, theirs = f"layer{stage + 1}.{place}", f"encoder.stages.{stage}.layers.{place}"
        pairs |= {f"{theirs}.layer.{n}": (f"{ours}.conv{n + 1}", f"{ours}.bn{n + 1}") for n in range(3)}
        pairs[f"{theirs}.shortcut"] = f"{ours}.downsample.0", f"{ours}.downsample.1"
    for theirs, (convolution, norm) in pairs.items():
        layout.module(convolution, f"{theirs}.convolution")
        layout.module(norm, f"{theirs}.normalization")
