"""The layout of the DINO and iBOT heads in the checkpoints of the official trainers."""

import re

import torch

from dinotrain.config.network import HeadSpec, HeadsSpec
from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.interop.wrappers import strip_wrappers
from dinotrain.models.head import build_head

_OFFICIAL_HEADS = {"cls_head": "dino_head", "patch_head": "ibot_head"}
_LINEAR_LAYERS = ("0", "2", "4")  # within `mlp`, where activations lie between them
# Patterns for the other spellings of a name, each with its replacement.
_OTHER_SPELLINGS = {
    r"(^|(?<=\.))head\.(?=mlp|last_layer)": "dino_head.",  # DINO and iBOT have a single `head`
    r"parametrizations\.weight\.original0$": "weight_g",  # PyTorch's newer weight normalisation
    r"parametrizations\.weight\.original1$": "weight_v",
    r"masked_embed\b": "mask_token",  # iBOT
}


def canonical_name(name: str) -> str:
    """Gives a tensor of any official trainer the name that DINOv3 would give it, without wrappers."""
    name = strip_wrappers(name)
    for pattern, replacement in _OTHER_SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def head_shapes(dim: int, spec: HeadsSpec) -> dict[str, tuple[int, ...]]:
    """The shapes of the heads' parameters, by our name."""
    shapes = {}
    for head_name, head_spec in _distinct_heads(spec).items():
        with torch.device("meta"):
            head = build_head(dim, head_spec)
        for name, parameter in head.named_parameters(head_name):
            shapes[name] = tuple(parameter.shape)
    return shapes


def official_names(spec: HeadsSpec) -> dict[str, str]:
    """The official names of the heads' parameters, by our name."""
    names = {}
    for ours, head in _distinct_heads(spec).items():
        theirs = _OFFICIAL_HEADS[ours]
        for layer in _LINEAR_LAYERS:
            names[f"{ours}.mlp.{layer}.weight"] = f"{theirs}.mlp.{layer}.weight"
            names[f"{ours}.mlp.{layer}.bias"] = f"{theirs}.mlp.{layer}.bias"
        prototypes = "weight" if head.last_layer == "plain" else "weight_v"
        names[f"{ours}.prototypes"] = f"{theirs}.last_layer.{prototypes}"
        if head.last_layer == "gain":
            names[f"{ours}.gain"] = f"{theirs}.last_layer.weight_g"
    return names


def read_heads_spec(tensors: Tensors, dim: int) -> HeadsSpec | None:
    """`tensors` are one network's, with canonical names. Returns None unless its heads have the usual three layers."""
    cls_head = _read_head_spec(tensors, "dino_head")
    if not cls_head:
        return None
    patch_head = _read_head_spec(tensors, "ibot_head")
    trains_on_patches = any(name.endswith("mask_token") or ".last_layer2." in name for name in tensors.shapes)
    if patch_head:
        spec = HeadsSpec(cls_head, patch_head, "separate")
    else:
        spec = HeadsSpec(cls_head, HeadSpec(), "shared" if trains_on_patches else "none")

    names = official_names(spec)
    for name, shape in head_shapes(dim, spec).items():
        if tensors.shapes.get(names[name]) != shape:
            return None
    return spec


def _distinct_heads(spec: HeadsSpec) -> dict[str, HeadSpec]:
    heads = {"cls_head": spec.cls}
    if spec.patch_mode == "separate":
        heads["patch_head"] = spec.patch
    return heads


def _read_head_spec(tensors: Tensors, head: str) -> HeadSpec | None:
    shapes = tensors.shapes
    first_shape = shapes.get(f"{head}.mlp.0.weight", ())
    last_shape = shapes.get(f"{head}.last_layer.weight_v") or shapes.get(f"{head}.last_layer.weight", ())
    layers = {name.split(".")[2] for name in shapes if name.startswith(f"{head}.mlp.")}
    if len(first_shape) != 2 or len(last_shape) != 2 or layers != set(_LINEAR_LAYERS):
        return None

    gain = f"{head}.last_layer.weight_g"
    if gain not in shapes:
        last_layer = "plain"
    elif (tensors.get(gain) == 1).all():
        last_layer = "unit"
    else:
        last_layer = "gain"
    prototypes, bottleneck = last_shape
    return HeadSpec(hidden=first_shape[0], bottleneck=bottleneck, prototypes=prototypes, last_layer=last_layer)
