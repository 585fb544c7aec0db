"""A transformers model's `state_dict()`, as a training loop saves it: with its names in memory, and no settings."""

import math
import re
from typing import Any

import torch

from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.interop.layouts.official import count_of
from dinotrain.interop.layouts.tensor_layout import Shapes

_PROJECTIONS = {"q": "attention.query", "k": "attention.key", "v": "attention.value", "o": "output.dense"}
_RESNET, _CONVNEXT = "embedder.embedder.convolution.weight", "stages.0.downsample_layers.0.weight"


def model_type_of(shapes: Shapes) -> str | None:
    """None if the names are not those of transformers."""
    if "embeddings.cls_token" not in shapes:
        return "resnet" if _RESNET in shapes else "dinov3_convnext" if _CONVNEXT in shapes else None
    if "embeddings.position_embeddings" not in shapes:
        return "dinov3_vit"
    if "embeddings.register_tokens" in shapes:
        return "dinov2_with_registers"
    return "dinov2" if "encoder.layer.0.layer_scale1.lambda1" in shapes else "vit"


def as_in_files(tensors: Tensors) -> Tensors:
    """Since version 5, the library renames the tensors of a ViT with a position table when it loads them."""
    if "embeddings.position_embeddings" not in tensors.shapes:
        return tensors

    def saved(key: str) -> str:
        if key.startswith("layers."):
            key = key.replace("layers.", "encoder.layer.", 1)
            key = key.replace("mlp.fc1", "intermediate.dense").replace("mlp.fc2", "output.dense")
        key = re.sub(r"\b([qkvo])_proj", lambda found: _PROJECTIONS[found[1]], key)
        return key.replace("down_proj", "weights_out").replace("gate_proj", "weights_in")

    named = tensors.renamed(saved)
    halves = {key.replace("up_proj", "weights_in"): key for key in named.shapes if "up_proj" in key}
    shapes = {key: shape for key, shape in named.shapes.items() if "up_proj" not in key}
    shapes |= {key: (2 * shapes[key][0], *shapes[key][1:]) for key in halves}
    return named._replace(
        shapes=shapes,
        get=lambda key: torch.cat([named.get(key), named.get(halves[key])]) if key in halves else named.get(key),
    )


def settings_of(shapes: Shapes, heads: int) -> dict[str, Any]:
    """As much of a config.json as the shapes tell."""
    kind = model_type_of(shapes)
    if kind in ("resnet", "dinov3_convnext"):
        stage = r"encoder\.stages\." if kind == "resnet" else r"stages\."
        stages = range(count_of(shapes, stage + r"(\d+)\."))
        settings = {"model_type": kind, "depths": [count_of(shapes, rf"{stage}{n}\.layers\.(\d+)\.") for n in stages]}
        if kind == "resnet":
            return settings | {"num_channels": shapes[_RESNET][1]}
        widths = [shapes[f"stages.{n}.layers.0.gamma"][0] for n in stages]
        return settings | {"num_channels": shapes[_CONVNEXT][1], "hidden_sizes": widths}
    has_rope = kind == "dinov3_vit"
    dim, channels, patch, _ = shapes[f"embeddings.patch_embeddings.{'projection.' * (not has_rope)}weight"]
    block = "layer.0." if has_rope else "encoder.layer.0."
    downs = (block + name for name in ("mlp.down_proj", "mlp.weights_out", "mlp.fc2", "output.dense"))
    hidden = shapes[next((name for name in downs if f"{name}.weight" in shapes), block + "mlp.fc2") + ".weight"][1]
    sizes = {"hidden_size": dim, "num_channels": channels, "patch_size": patch, "intermediate_size": hidden}
    sizes |= {"num_hidden_layers": count_of(shapes, r"(?:encoder\.)?layer\.(\d+)\."), "num_attention_heads": heads}
    sizes["num_register_tokens"] = shapes.get("embeddings.register_tokens", (0, 0))[1]
    if has_rope:
        biases = {f"{part}_bias": f"{block}attention.{part[0]}_proj.bias" in shapes for part in ("query", "key")}
        return {"model_type": kind, **sizes, **biases, "use_gated_mlp": f"{block}mlp.gate_proj.weight" in shapes}
    is_gated = f"{block}mlp.weights_in.weight" in shapes
    return {"model_type": kind, **sizes} | {
        "image_size": math.isqrt(shapes["embeddings.position_embeddings"][1] - 1) * patch,
        "qkv_bias": f"{block}attention.attention.query.bias" in shapes,
        "use_swiglu_ffn": is_gated,
        "mlp_ratio": round(hidden * (1.5 if is_gated else 1) / dim),
    }
