"""The projection head."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import HeadSpec


class Projection(NamedTuple):
    """Stands for the logits `bottleneck @ prototypes.T`, which the loss takes a chunk at a time."""

    bottleneck: Tensor  # [rows, bottleneck], of length 1
    prototypes: Tensor  # [K, bottleneck]
    raw: Tensor | None = None  # `bottleneck` before its norm


class Head(nn.Module):
    def __init__(self, dim: int, spec: HeadSpec) -> None:
        super().__init__()
        self.spec = spec
        self.mlp = nn.Sequential(
            nn.Linear(dim, spec.hidden),
            nn.GELU(),
            nn.Linear(spec.hidden, spec.hidden),
            nn.GELU(),
            nn.Linear(spec.hidden, spec.bottleneck),
        )
        self.prototypes = nn.Parameter(torch.empty(spec.prototypes, spec.bottleneck))
        self.gain = nn.Parameter(torch.empty(spec.prototypes, 1)) if spec.last_layer == "gain" else None

    def forward(self, features: Tensor) -> Projection:
        raw = self.mlp(features)
        bottleneck = F.normalize(raw.float(), dim=-1).to(features.dtype)
        if self.spec.last_layer == "plain":
            return Projection(bottleneck, self.prototypes.clone(), raw)  # FSDP frees the parameter when it reshards
        lengths = torch.linalg.vector_norm(self.prototypes, dim=1, keepdim=True, dtype=torch.float32)
        scale = (1 if self.gain is None else self.gain) / lengths
        return Projection(bottleneck, (self.prototypes * scale).to(features.dtype), raw)


class LinearHead(nn.Linear):
    """To another network's features, which take the bottleneck's place. It has no prototypes."""

    def forward(self, features: Tensor) -> Projection:  # type: ignore[override]
        return Projection(super().forward(features), features.new_empty(0))


def build_head(dim: int, spec: HeadSpec) -> Head | LinearHead:
    return Head(dim, spec) if spec.has_prototypes else LinearHead(dim, spec.bottleneck)
