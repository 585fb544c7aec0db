"""Reads the `state_dict()` of a transformers model, as a training loop saves it.

Such a file has no config.json, and its tensors may have other names than `save_pretrained` would give them.
"""

import math
from typing import Any

import torch

from dinotrain.interop.files.tensor_files import Shapes, Tensors
from dinotrain.interop.layouts.specs import count_modules, count_registers

_RESNET_STEM = "embedder.embedder.convolution.weight"
_CONVNEXT_STEM = "stages.0.downsample_layers.0.weight"
# The names of modules in a saved file, by their names in memory.
_SAVED_NAMES = {
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
    "down_proj": "weights_out",
    "gate_proj": "weights_in",
}


def model_type_of(shapes: Shapes) -> str | None:
    """Returns None if the names are not those of transformers."""
    if "embeddings.cls_token" not in shapes:
        if _RESNET_STEM in shapes:
            return "resnet"
        return "dinov3_convnext" if _CONVNEXT_STEM in shapes else None
    if "embeddings.position_embeddings" not in shapes:
        return "dinov3_vit"
    if "embeddings.register_tokens" in shapes:
        return "dinov2_with_registers"
    return "dinov2" if "encoder.layer.0.layer_scale1.lambda1" in shapes else "vit"


def with_saved_names(tensors: Tensors) -> Tensors:
    """Undoes the renaming that the library, since version 5, applies when it loads a ViT with a position table."""
    if "embeddings.position_embeddings" not in tensors.shapes:
        return tensors
    return _join_swiglu_halves(tensors.rename(_saved_name))


def _saved_name(name: str) -> str:
    if name.startswith("layers."):  # ViTModel
        name = "encoder.layer." + name.removeprefix("layers.")
        name = name.replace("mlp.fc1", "intermediate.dense").replace("mlp.fc2", "output.dense")
    return ".".join(_SAVED_NAMES.get(part, part) for part in name.split("."))


def _join_swiglu_halves(tensors: Tensors) -> Tensors:
    """A saved `weights_in` holds the gate, followed by what is `up_proj` in memory."""
    second_halves = {name.replace("up_proj", "weights_in"): name for name in tensors.shapes if "up_proj" in name}
    shapes = {name: shape for name, shape in tensors.shapes.items() if "up_proj" not in name}
    for name in second_halves:
        rows, *other_sizes = shapes[name]
        shapes[name] = (2 * rows, *other_sizes)

    def get(name: str) -> torch.Tensor:
        if name in second_halves:
            return torch.cat([tensors.get(name), tensors.get(second_halves[name])])
        return tensors.get(name)

    return Tensors(shapes, get, tensors.values)


def infer_config(shapes: Shapes, heads: int) -> dict[str, Any]:
    """Returns as much of a config.json as the shapes tell."""
    model_type = model_type_of(shapes)
    if model_type == "resnet":
        config = {"num_channels": shapes[_RESNET_STEM][1], "depths": _stage_depths(shapes, r"encoder\.stages")}
    elif model_type == "dinov3_convnext":
        depths = _stage_depths(shapes, "stages")
        widths = [shapes[f"stages.{stage}.layers.0.gamma"][0] for stage in range(len(depths))]
        config = {"num_channels": shapes[_CONVNEXT_STEM][1], "depths": depths, "hidden_sizes": widths}
    elif model_type == "dinov3_vit":
        config = _rope_vit_config(shapes, heads)
    else:
        config = _table_vit_config(shapes, heads)
    return {"model_type": model_type, **config}


def _stage_depths(shapes: Shapes, stages_pattern: str) -> list[int]:
    stages = range(count_modules(shapes, rf"{stages_pattern}\.(\d+)\."))
    return [count_modules(shapes, rf"{stages_pattern}\.{stage}\.layers\.(\d+)\.") for stage in stages]


def _rope_vit_config(shapes: Shapes, heads: int) -> dict[str, Any]:
    config = _vit_sizes(shapes, heads, kernel="embeddings.patch_embeddings.weight", block="layer.0")
    return config | {
        "query_bias": "layer.0.attention.q_proj.bias" in shapes,
        "key_bias": "layer.0.attention.k_proj.bias" in shapes,
        "use_gated_mlp": "layer.0.mlp.gate_proj.weight" in shapes,
    }


def _table_vit_config(shapes: Shapes, heads: int) -> dict[str, Any]:
    config = _vit_sizes(shapes, heads, kernel="embeddings.patch_embeddings.projection.weight", block="encoder.layer.0")
    grid = math.isqrt(shapes["embeddings.position_embeddings"][1] - 1)
    is_gated = "encoder.layer.0.mlp.weights_in.weight" in shapes
    hidden = config["intermediate_size"]
    mlp_width = 1.5 * hidden if is_gated else hidden  # SwiGLU takes two thirds
    return config | {
        "image_size": grid * config["patch_size"],
        "qkv_bias": "encoder.layer.0.attention.attention.query.bias" in shapes,
        "use_swiglu_ffn": is_gated,
        "mlp_ratio": round(mlp_width / config["hidden_size"]),
    }


def _vit_sizes(shapes: Shapes, heads: int, kernel: str, block: str) -> dict[str, Any]:
    dim, channels, patch_size, _ = shapes[kernel]
    return {
        "hidden_size": dim,
        "num_channels": channels,
        "patch_size": patch_size,
        "intermediate_size": _hidden_width(shapes, block),
        "num_hidden_layers": count_modules(shapes, r"(?:encoder\.)?layer\.(\d+)\."),
        "num_attention_heads": heads,
        "num_register_tokens": count_registers(shapes, "embeddings.register_tokens"),
    }


def _hidden_width(shapes: Shapes, block: str) -> int:
    """Each model type has another name for the feed-forward branch's last layer."""
    for layer in ("mlp.down_proj", "mlp.weights_out", "mlp.fc2", "output.dense"):
        if f"{block}.{layer}.weight" in shapes:
            return shapes[f"{block}.{layer}.weight"][1]
    raise KeyError(f"{block}.mlp.fc2.weight")
