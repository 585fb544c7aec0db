"""Tells whether a layer may be fused with its neighbours."""

from typing import TypeGuard, TypeVar

from torch import nn

from dinotrain.kernels.norm_cpu import CpuLayerNorm
from dinotrain.utils.torch_internals import has_hooks

Layer = TypeVar("Layer", bound=nn.Module)


def is_plain(layer: nn.Module, layer_type: type[Layer]) -> TypeGuard[Layer]:
    """Whether nobody has hooked, wrapped or replaced the layer, so that its weights may be used without calling it."""
    plain_type = nn.LayerNorm if type(layer) is CpuLayerNorm else type(layer)
    return plain_type is layer_type and is_unhooked(layer)


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module runs only the `forward` of its class."""
    return not has_hooks(module) and "forward" not in module.__dict__
