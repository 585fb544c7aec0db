"""Converts between a `BackboneSpec` and the shapes of its tensors, for all layouts."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.interop.files.tensor_files import Shapes
from dinotrain.models.backbone import named_weights
from dinotrain.models.network import build_backbone

_PUBLISHED_FFN_RATIOS = (4.0, 6.0, 3.0, 2.0)
_PUBLISHED_FFN_ALIGNS = (8, 64)


def shapes_of(spec: BackboneSpec) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        weights = named_weights(build_backbone(spec))
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def count_modules(shapes: Shapes, pattern: str) -> int:
    """Counts numbered modules, such as blocks. `pattern` matches the start of a name, and captures the number."""
    matches = (re.match(pattern, name) for name in shapes)
    return len({match[1] for match in matches if match})


def count_registers(shapes: Shapes, name: str) -> int:
    """The other libraries store the register tokens as [1, registers, dim]."""
    return shapes[name][1] if name in shapes else 0


def stage_blocks(spec: BackboneSpec) -> Iterator[tuple[int, int, int]]:
    """Yields each block's number in the backbone, its stage, and its number within that stage."""
    block = 0
    for stage, depth in enumerate(spec.stages):
        for position in range(depth):
            yield block, stage, position
            block += 1


def with_hidden_width(spec: BackboneSpec, hidden: int) -> BackboneSpec:
    """Sets `ffn_ratio` and `ffn_align` so that the feed-forward width is `hidden`. Published values are preferred."""
    for align in _PUBLISHED_FFN_ALIGNS:
        for ratio in _PUBLISHED_FFN_RATIOS:
            candidate = replace(spec, ffn_ratio=ratio, ffn_align=align)
            if candidate.ffn_hidden == hidden:
                return candidate
    mlp_width = 1.5 * hidden if spec.ffn == "swiglu" else hidden  # SwiGLU takes two thirds
    return replace(spec, ffn_ratio=(mlp_width + 0.75) / spec.dim, ffn_align=1)  # 0.75, since `ffn_hidden` rounds down


def convnext_spec(channels: int, stages: list[int], widths: list[int], eps: float = 1e-6) -> BackboneSpec:
    spec = BackboneSpec(kind="convnext", dim=widths[-1], channels=channels, stages=stages, mask_token=False)
    stage_widths = None if spec.widths == widths else widths
    return replace(spec, stage_widths=stage_widths, patch_size=spec.stride, norm_eps=eps, layer_scale=1e-6)


def resnet_spec(channels: int, stages: list[int]) -> BackboneSpec:
    return BackboneSpec(kind="resnet", dim=2048, patch_size=32, channels=channels, stages=stages, mask_token=False)
