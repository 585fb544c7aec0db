"""The heads of a stored network, and their names in the official trainers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dinotrain.config.network import HeadSpec, HeadsSpec
from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.models.head import build_head

_ALIASES = {
    r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)\.": "",
    r"(^|(?<=\.))head\.(?=mlp|last_layer)": "dino_head.",
    r"parametrizations\.weight\.original0$": "weight_g",
    r"parametrizations\.weight\.original1$": "weight_v",
    r"masked_embed\b": "mask_token",
    r"\bblocks\.\d+\.(?=\d)": "blocks.",  # DINOv2 shards its blocks in chunks
}


@dataclass(frozen=True)
class StoredHeads:
    spec: HeadsSpec
    get: Callable[[str], Tensor]  # by our name, such as cls_head.prototypes


def identity_heads(dim: int, patch_mode: str) -> StoredHeads:
    """For a teacher whose own features are the targets."""
    head = HeadSpec(bottleneck=dim, last_layer="linear")
    return StoredHeads(
        HeadsSpec(head, head, patch_mode), lambda name: torch.eye(dim) if name.endswith("weight") else torch.zeros(dim)
    )


def canonical(name: str) -> str:
    """A tensor's name as DINOv3 would write it, without wrappers."""
    for pattern, replacement in _ALIASES.items():
        name = re.sub(pattern, replacement, name)
    return name


def head_shapes(dim: int, spec: HeadsSpec) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        heads = {own: build_head(dim, one) for own, (_, one) in _heads(spec).items()}
    return {name: tuple(one.shape) for own, head in heads.items() for name, one in head.named_parameters(own)}


def official_names(spec: HeadsSpec) -> dict[str, str]:
    """By ours."""
    names: dict[str, str] = {}
    for own, (theirs, head) in _heads(spec).items():
        names |= {f"{own}.mlp.{n}.{leaf}": f"{theirs}.mlp.{n}.{leaf}" for n in (0, 2, 4) for leaf in ("weight", "bias")}
        names[f"{own}.prototypes"] = f"{theirs}.last_layer.weight" + "_v" * (head.last_layer != "plain")
        names |= {f"{own}.gain": f"{theirs}.last_layer.weight_g"} if head.last_layer == "gain" else {}
    return names


def read_heads(every: Tensors, prefix: str, dim: int) -> StoredHeads | None:
    """Those beside the backbone that has `prefix`, if they are of the usual three layers."""
    prefix = canonical(prefix).removesuffix("backbone.")
    tensors = every.renamed(
        lambda name: own.removeprefix(prefix) if (own := canonical(name)).startswith(prefix) else None
    )
    if not (cls := _head_spec(tensors, "dino_head")):
        return None
    patch = _head_spec(tensors, "ibot_head")
    masks = any(name.endswith("mask_token") or ".last_layer2." in name for name in tensors.shapes)
    spec = HeadsSpec(cls, patch or HeadSpec(), "separate" if patch else "shared" if masks else "none")
    names = official_names(spec)
    if any(tensors.shapes.get(names[name]) != shape for name, shape in head_shapes(dim, spec).items()):
        return None
    return StoredHeads(spec, lambda name: tensors.get(names[name]))


def _heads(spec: HeadsSpec) -> dict[str, tuple[str, HeadSpec]]:
    patch = {"patch_head": ("ibot_head", spec.patch)} if spec.patch_mode == "separate" else {}
    return {"cls_head": ("dino_head", spec.cls)} | patch


def _head_spec(tensors: Tensors, head: str) -> HeadSpec | None:
    shapes, last = tensors.shapes, f"{head}.last_layer.weight"
    first, prototypes = shapes.get(f"{head}.mlp.0.weight", ()), shapes.get(f"{last}_v") or shapes.get(last, ())
    layers = {name.split(".")[2] for name in shapes if name.startswith(f"{head}.mlp.")}
    if len(first) != 2 or len(prototypes) != 2 or layers != {"0", "2", "4"}:
        return None
    kind = "plain" if f"{last}_g" not in shapes else "unit" if (tensors.get(f"{last}_g") == 1).all() else "gain"
    return HeadSpec(first[0], prototypes[1], prototypes[0], kind)
