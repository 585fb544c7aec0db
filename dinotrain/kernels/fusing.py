"""Which layers may be fused with their neighbours."""

from typing import TypeGuard, TypeVar

from torch import nn

from dinotrain.utils.torch_internals import has_hooks

Layer = TypeVar("Layer", bound=nn.Module)


def is_plain(layer: nn.Module, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether it may be computed from its weights without being called: nobody has hooked, wrapped or replaced it."""
    return type(layer) is kind and not has_hooks(layer) and "forward" not in layer.__dict__
