"""The projection heads that are stored with a backbone."""

from dataclasses import dataclass

import torch

from dinotrain.config.network import HeadSpec, HeadsSpec
from dinotrain.interop.files.tensor_files import GetTensor, Tensors
from dinotrain.interop.layouts.official_heads import canonical_name, official_names, read_heads_spec


@dataclass(frozen=True)
class StoredHeads:
    spec: HeadsSpec
    get: GetTensor  # by our name, such as cls_head.prototypes


def identity_heads(dim: int, patch_mode: str) -> StoredHeads:
    """Heads that change nothing, for a teacher whose backbone features are the targets."""

    def get(name: str) -> torch.Tensor:
        return torch.eye(dim) if name.endswith("weight") else torch.zeros(dim)

    head = HeadSpec(bottleneck=dim, last_layer="linear")
    return StoredHeads(HeadsSpec(head, head, patch_mode), get)


def read_official_heads(all_tensors: Tensors, backbone_prefix: str, dim: int) -> StoredHeads | None:
    """The heads beside a backbone in an official checkpoint, if they have the usual three layers."""
    network_prefix = canonical_name(backbone_prefix).removesuffix("backbone.")

    def name_in_network(name: str) -> str | None:
        name = canonical_name(name)
        return name.removeprefix(network_prefix) if name.startswith(network_prefix) else None

    tensors = all_tensors.rename(name_in_network)
    spec = read_heads_spec(tensors, dim)
    if spec is None:
        return None
    names = official_names(spec)
    return StoredHeads(spec, lambda name: tensors.get(names[name]))
