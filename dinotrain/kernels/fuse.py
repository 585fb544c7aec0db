"""Swaps a backbone's plain modules for their fused subclasses, at set-up.

Only each module's class changes, so its parameters, their names and its hooks stay as they are. A module of any other
class, such as a user's wrapper or subclass, is left alone. Fusing again replaces the earlier choice.
"""

from collections.abc import Collection

from torch import nn

from dinotrain.kernels.float8 import uses_float8_kernels
from dinotrain.kernels.fused_block import CpuAttention, CpuMLP, FusedAttention, FusedBlock, FusedMLP, FusedSwiGLU
from dinotrain.kernels.fused_vit import FusedViT
from dinotrain.kernels.triton_block import (
    Float8Block,
    Float8NormBlock,
    TritonGeluMLP,
    TritonNormBlock,
    TritonRopeAttention,
)
from dinotrain.models.backbone import Backbone
from dinotrain.models.block import MLP, Attention, Block, SwiGLU
from dinotrain.models.vit import ViT


def fuse_backbone(backbone: Backbone, attention: str = "sdpa", cpu_paths: bool = False) -> None:
    """Fuse a ViT and its blocks, without Triton kernels. A ConvNeXt or a ResNet has nothing to fuse."""
    if isinstance(backbone, ViT):
        fuse_vit(backbone, attention)
        for block in backbone.blocks:
            fuse_block(block, cpu_paths=cpu_paths)


def fuse_vit(vit: ViT, attention: str) -> None:
    """Fuse the parts outside the blocks, and choose the attention back end."""
    if type(vit) is ViT:
        vit.__class__ = FusedViT
    if isinstance(vit, FusedViT):
        vit.use_attention(attention)


def fuse_block(block: nn.Module, kernels: Collection[str] = (), cpu_paths: bool = False) -> None:
    """`kernels` names the Triton kernels to use. `cpu_paths` is for eager mode on a CPU that oneDNN suits."""
    for module in block.modules():
        fused_class = _choose_class(type(module), kernels, cpu_paths)
        if fused_class is not None:
            module.__class__ = fused_class
            vars(module)["uses_onednn"] = cpu_paths


def _choose_class(current: type[nn.Module], kernels: Collection[str], cpu_paths: bool) -> type[nn.Module] | None:
    if current in (Block, FusedBlock, TritonNormBlock, Float8Block, Float8NormBlock):
        if uses_float8_kernels(kernels):
            return Float8NormBlock if "norm" in kernels else Float8Block
        return TritonNormBlock if "norm" in kernels else FusedBlock
    if current in (Attention, FusedAttention, TritonRopeAttention, CpuAttention):
        if "rope" in kernels:
            return TritonRopeAttention
        return CpuAttention if cpu_paths else FusedAttention
    if current in (MLP, FusedMLP, TritonGeluMLP, CpuMLP):
        if "gelu" in kernels:
            return TritonGeluMLP
        return CpuMLP if cpu_paths else FusedMLP
    if current in (SwiGLU, FusedSwiGLU):
        return FusedSwiGLU
    return None
