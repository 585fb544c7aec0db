"""The layout, the config.json and the image processor of the transformers library."""

import math
from dataclasses import replace
from typing import Any

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import Shapes
from dinotrain.interop.layouts.specs import convnext_spec, resnet_spec, stage_blocks, with_hidden_width
from dinotrain.interop.layouts.tensor_layout import TableResizing, TensorLayout, UnsupportedArchitecture

CROP_SHARE = 0.875  # of an image's shorter side, in the test view
_BICUBIC = 3  # Pillow's number for it
_MODEL_CLASSES = {
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "dinov3_convnext": "DINOv3ConvNextModel",
    "resnet": "ResNetModel",
}
_VIT_CONFIG_KEYS = {  # by field of `BackboneSpec`
    "dim": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "patch_size": "patch_size",
    "channels": "num_channels",
    "norm_eps": "layer_norm_eps",
}
_DEFAULT_NORM_EPS = {"vit": 1e-12, "dinov2": 1e-6, "dinov2_with_registers": 1e-6, "dinov3_vit": 1e-5}
_RESNET_CONFIG = {  # our ResNet has no settings for these
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "embedding_size": 64,
    "hidden_sizes": [256, 512, 1024, 2048],
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
# The library's names for the modules of a block, by our name.
_VIT_BLOCK = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "ffn.up": "intermediate.dense",
    "ffn.down": "output.dense",
}
_DINOV2_MLP_BLOCK = {"norm1": "norm1", "norm2": "norm2", "ffn.up": "mlp.fc1", "ffn.down": "mlp.fc2"}
_DINOV2_SWIGLU_BLOCK = {"norm1": "norm1", "norm2": "norm2", "ffn.up": "mlp.weights_in", "ffn.down": "mlp.weights_out"}
_DINOV3_BLOCK = {"norm1": "norm1", "norm2": "norm2", "attn.proj": "attention.o_proj", "ffn.down": "mlp.down_proj"}
_CONVNEXT_BLOCK = {
    "depthwise": "depthwise_conv",
    "norm": "layer_norm",
    "up": "pointwise_conv1",
    "down": "pointwise_conv2",
}


def check_model_type(model_type: str, source: str) -> None:
    if model_type not in _MODEL_CLASSES:
        raise UserError(f"{source} is a {model_type} model; dinotrain reads {', '.join(_MODEL_CLASSES)}")


def read_spec(config: dict[str, Any], shapes: Shapes, source: str) -> BackboneSpec:
    """Where the config.json leaves a key out, the library's default applies."""
    model_type = config["model_type"]
    check_model_type(model_type, source)
    _check_fixed_entries(config, source)
    config = {"num_channels": 3} | config
    if model_type == "resnet":
        return resnet_spec(config["num_channels"], config["depths"])
    if model_type == "dinov3_convnext":
        eps = config.get("layer_norm_eps", 1e-6)
        return convnext_spec(config["num_channels"], config["depths"], config["hidden_sizes"], eps)

    config = {"layer_norm_eps": _DEFAULT_NORM_EPS[model_type]} | config
    is_gated = config.get("use_gated_mlp") or config.get("use_swiglu_ffn")
    default_registers = 4 if model_type == "dinov2_with_registers" else 0
    spec = BackboneSpec(
        **{ours: config[theirs] for ours, theirs in _VIT_CONFIG_KEYS.items()},
        ffn="swiglu" if is_gated else "mlp",
        layer_scale=None if model_type == "vit" else config.get("layerscale_value", 1.0),
        registers=config.get("num_register_tokens", default_registers),
        mask_token="embeddings.mask_token" in shapes,
    )
    if model_type == "dinov3_vit":
        return _with_rope(spec, config)
    return _with_position_table(spec, config)


def _check_fixed_entries(config: dict[str, Any], source: str) -> None:
    """Refuses values for which our backbones have no setting."""
    required: dict[str, Any]
    if config["model_type"] == "resnet":
        required = dict(_RESNET_CONFIG)
    else:
        required = {"hidden_act": "silu" if config.get("use_gated_mlp") else "gelu"}
    required |= {"proj_bias": True, "mlp_bias": True, "value_bias": config.get("query_bias", True)}
    for key, value in required.items():
        if config.get(key, value) != value:
            raise UserError(f"{source} has {key}={config[key]}, and dinotrain's backbones need {value}")


def _with_rope(spec: BackboneSpec, config: dict[str, Any]) -> BackboneSpec:
    if config.get("key_bias"):
        qkv_bias = "full"
    elif config.get("query_bias", True):
        qkv_bias = "masked_key"
    else:
        qkv_bias = "none"
    spec = replace(spec, qkv_bias=qkv_bias, rope_base=config.get("rope_theta", 100.0))
    return with_hidden_width(spec, config["intermediate_size"])


def _with_position_table(spec: BackboneSpec, config: dict[str, Any]) -> BackboneSpec:
    spec = replace(
        spec,
        position="table",
        table_grid=config.get("image_size", 224) // spec.patch_size,
        table_offset=0.0,
        table_antialias=config["model_type"] == "dinov2_with_registers",
        qkv_bias="full" if config.get("qkv_bias", True) else "none",
    )
    if config["model_type"] == "vit":
        return with_hidden_width(spec, config["intermediate_size"])
    return replace(spec, ffn_ratio=float(config.get("mlp_ratio", 4)))


def layout_for(spec: BackboneSpec, model_type: str | None = None) -> TensorLayout:
    """`model_type` is that of the file, if the layout is for reading one."""
    model_type = model_type or model_type_for(spec)
    layout = TensorLayout(spec, {"model_type": model_type, "architectures": [_MODEL_CLASSES[model_type]]})
    if spec.kind == "vit":
        layout.config |= {theirs: getattr(spec, ours) for ours, theirs in _VIT_CONFIG_KEYS.items()}
        layout.link("cls_token", "embeddings.cls_token", leading_axis=True)
        layout.link("registers", "embeddings.register_tokens", leading_axis=True)
    match model_type:
        case "vit":
            _link_vit(layout)
        case "dinov2" | "dinov2_with_registers":
            _link_dinov2(layout)
        case "dinov3_vit":
            _link_dinov3(layout)
        case "dinov3_convnext":
            _link_convnext(layout)
        case "resnet":
            _link_resnet(layout)
    return layout


def model_type_for(spec: BackboneSpec) -> str:
    if spec.kind == "resnet":
        return "resnet"
    if spec.kind == "convnext":
        return "dinov3_convnext"
    if spec.position == "rope":
        return "dinov3_vit"
    if spec.registers:
        return "dinov2_with_registers"
    return "vit" if spec.layer_scale is None and spec.ffn == "mlp" else "dinov2"


def _link_vit(layout: TensorLayout) -> None:
    spec = layout.spec
    _link_table_embeddings(layout)
    layout.config["intermediate_size"] = spec.ffn_hidden
    # The library would give a missing pooler random weights.
    layout.add_constant("pooler.dense.weight", torch.eye(spec.dim))
    layout.add_constant("pooler.dense.bias", torch.zeros(spec.dim))
    for block in range(spec.depth):
        _link_encoder_layer(layout, block, _VIT_BLOCK)


def _link_dinov2(layout: TensorLayout) -> None:
    spec = layout.spec
    mlp_ratio = round(spec.ffn_ratio)  # the library takes only an integer, and aligns SwiGLU to 8
    if replace(spec, ffn_ratio=mlp_ratio, ffn_align=8).ffn_hidden != spec.ffn_hidden:
        key = "ffn_align" if spec.ffn_ratio == mlp_ratio else "ffn_ratio"
        raise UnsupportedArchitecture(f"transformers has no DINOv2 with model.{key}={getattr(spec, key)}")
    _link_table_embeddings(layout)
    layout.table_resizing = TableResizing(offset=0.0, antialias=layout.config["model_type"] == "dinov2_with_registers")
    layout.config |= {"mlp_ratio": mlp_ratio, "use_swiglu_ffn": spec.ffn == "swiglu"}
    if spec.registers:
        layout.config["num_register_tokens"] = spec.registers
    layout.link("mask_token", "embeddings.mask_token")
    layout.add_constant("embeddings.mask_token", torch.zeros(1, spec.dim))
    for block in range(spec.depth):
        _link_encoder_layer(layout, block, _DINOV2_MLP_BLOCK if spec.ffn == "mlp" else _DINOV2_SWIGLU_BLOCK)
        layer = f"encoder.layer.{block}"
        layout.link_layer_scales(block, f"{layer}.layer_scale1.lambda1", f"{layer}.layer_scale2.lambda1")


def _link_table_embeddings(layout: TensorLayout) -> None:
    """Links what ViTModel and Dinov2Model have in common outside their blocks."""
    spec = layout.spec
    layout.config |= {
        "image_size": (spec.table_grid or 0) * spec.patch_size,
        "hidden_act": "gelu",
        "qkv_bias": spec.qkv_bias != "none",
    }
    layout.link("position_table", "embeddings.position_embeddings", leading_axis=True)
    layout.link_module("patch_embed", "embeddings.patch_embeddings.projection")
    layout.link_module("norm", "layernorm")


def _link_encoder_layer(layout: TensorLayout, block: int, module_names: dict[str, str]) -> None:
    """Links a block of ViTModel or Dinov2Model."""
    layer = f"encoder.layer.{block}"
    for ours, theirs in module_names.items():
        layout.link_module(f"blocks.{block}.{ours}", f"{layer}.{theirs}")
    attention = f"{layer}.attention.attention"
    layout.link_module(f"blocks.{block}.attn.qkv", f"{attention}.query", f"{attention}.key", f"{attention}.value")
    layout.zero_key_bias(f"{attention}.key.bias")
    layout.link_module(f"blocks.{block}.attn.proj", f"{layer}.attention.output.dense")


def _link_dinov3(layout: TensorLayout) -> None:
    spec = layout.spec
    is_gated = spec.ffn == "swiglu"
    layout.config |= {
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
    layout.link("mask_token", "embeddings.mask_token", leading_axis=True)
    layout.add_constant("embeddings.mask_token", torch.zeros(1, 1, spec.dim))
    layout.add_constant("embeddings.register_tokens", torch.zeros(1, 0, spec.dim))
    layout.link_module("patch_embed", "embeddings.patch_embeddings")
    layout.link_module("norm", "norm")
    for block in range(spec.depth):
        _link_dinov3_layer(layout, block)


def _link_dinov3_layer(layout: TensorLayout, number: int) -> None:
    block = f"blocks.{number}"
    layer = f"layer.{number}"
    query = f"{layer}.attention.q_proj"
    key = f"{layer}.attention.k_proj"
    value = f"{layer}.attention.v_proj"
    layout.link(f"{block}.attn.qkv.weight", f"{query}.weight", f"{key}.weight", f"{value}.weight")
    key_bias = f"{key}.bias" if layout.spec.qkv_bias == "full" else None
    layout.link(f"{block}.attn.qkv.bias", f"{query}.bias", key_bias, f"{value}.bias")
    if layout.spec.ffn == "swiglu":
        layout.link_module(f"{block}.ffn.up", f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
    else:
        layout.link_module(f"{block}.ffn.up", f"{layer}.mlp.up_proj")
    for ours, theirs in _DINOV3_BLOCK.items():
        layout.link_module(f"{block}.{ours}", f"{layer}.{theirs}")
    layout.link_layer_scales(number, f"{layer}.layer_scale1.lambda1", f"{layer}.layer_scale2.lambda1")


def _link_convnext(layout: TensorLayout) -> None:
    spec = layout.spec
    layout.config |= {
        "num_channels": spec.channels,
        "hidden_sizes": spec.widths,
        "depths": spec.stages,
        "layer_norm_eps": spec.norm_eps,
        "hidden_act": "gelu",
    }
    layout.link_module("norm", "layer_norm")
    for block, stage, position in stage_blocks(spec):
        layer = f"stages.{stage}.layers.{position}"
        layout.link(f"blocks.{block}.gamma", f"{layer}.gamma")
        for ours, theirs in _CONVNEXT_BLOCK.items():
            layout.link_module(f"blocks.{block}.{ours}", f"{layer}.{theirs}")
        for part in (0, 1):
            layout.link_module(f"entries.{stage}.{part}", f"stages.{stage}.downsample_layers.{part}")


def _link_resnet(layout: TensorLayout) -> None:
    layout.config |= {"num_channels": layout.spec.channels, "depths": layout.spec.stages, **_RESNET_CONFIG}

    def link_convolution_and_norm(convolution: str, norm: str, theirs: str) -> None:
        layout.link_module(convolution, f"{theirs}.convolution")
        layout.link_module(norm, f"{theirs}.normalization")

    link_convolution_and_norm("conv1", "bn1", "embedder.embedder")
    for _, stage, position in stage_blocks(layout.spec):
        block = f"layer{stage + 1}.{position}"
        layer = f"encoder.stages.{stage}.layers.{position}"
        for number in (1, 2, 3):
            link_convolution_and_norm(f"{block}.conv{number}", f"{block}.bn{number}", f"{layer}.layer.{number - 1}")
        link_convolution_and_norm(f"{block}.downsample.0", f"{block}.downsample.1", f"{layer}.shortcut")


def processor_config(
    spec: BackboneSpec, mean: list[float], std: list[float], image_size: int, crop_share: float
) -> dict[str, Any]:
    """The preprocessor_config.json that gives our test view.

    Of the library's processors, only Perceiver's crops before it resizes, as we do. Its crop is the fraction
    `size / crop_size` of the shorter side, rounded down.
    """
    crop_size = image_size / crop_share
    if image_size / crop_size < crop_share:  # a rounding error would cost the crop a whole pixel
        crop_size = math.nextafter(crop_size, 0)
    return {
        "image_processor_type": "PerceiverImageProcessor",
        "do_resize": True,
        "do_center_crop": True,
        "do_rescale": True,
        "do_normalize": True,
        "size": {"height": image_size, "width": image_size},
        "crop_size": {"height": crop_size, "width": crop_size},
        "resample": _BICUBIC,
        "rescale_factor": 1 / 255,
        "image_mean": mean,
        "image_std": std,
        "do_convert_rgb": spec.channels == 3,
    }
