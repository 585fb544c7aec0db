"""The projection heads, which turn a backbone's features into the input of a loss."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import HeadSpec


class Projection(NamedTuple):
    """The two factors of the logits `bottleneck @ prototypes.T`. The loss multiplies them a chunk at a time."""

    bottleneck: Tensor  # [rows, bottleneck], L2-normalised
    prototypes: Tensor  # [K, bottleneck]
    raw: Tensor | None = None  # `bottleneck` before it is normalised


class Head(nn.Module):
    """DINO's head: an MLP, an L2-normalised bottleneck, and prototypes that may be weight-normalised."""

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
        bottleneck = l2_normalise(raw).to(features.dtype)
        if self.spec.last_layer == "plain":
            return Projection(bottleneck, self.prototypes.clone(), raw)  # FSDP frees the parameter when it reshards
        lengths = torch.linalg.vector_norm(self.prototypes, dim=1, keepdim=True, dtype=torch.float32)
        gain = 1 if self.gain is None else self.gain
        scale = gain / lengths
        return Projection(bottleneck, (self.prototypes * scale).to(features.dtype), raw)


class LinearHead(nn.Linear):
    """The head for feature matching. It predicts a teacher's features as its `bottleneck`, and has no prototypes."""

    def forward(self, features: Tensor) -> Projection:  # type: ignore[override]
        return Projection(super().forward(features), features.new_empty(0))


class NoHead(nn.Module):
    """Hands on the features, for a run whose losses need no head."""

    def forward(self, features: Tensor) -> Projection:
        return Projection(features, features.new_empty(0))


def l2_normalise(x: Tensor, eps: float = 1e-10) -> Tensor:
    """Return `x / sqrt(|x|² + eps²)` over the last axis, in float32. A smaller `eps` overflows in the gradient at 0.

    On a GPU, `rms_norm` has one kernel for its backward pass, where `F.normalize` has over a dozen.
    """
    width = x.shape[-1]
    return F.rms_norm(x.float(), [width], eps=eps**2 / width) / math.sqrt(width)


def build_head(dim: int, spec: HeadSpec) -> Head | LinearHead | NoHead:
    if not spec.exists:
        return NoHead()
    return Head(dim, spec) if spec.has_prototypes else LinearHead(dim, spec.bottleneck)
