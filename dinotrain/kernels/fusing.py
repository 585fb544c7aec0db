"""Which layers may be fused with their neighbours."""

from typing import TypeGuard, TypeVar

from torch import nn
from torch.nn.modules import module as modules

Layer = TypeVar("Layer", bound=nn.Module)


def is_plain(layer: nn.Module, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether it may be computed from its weights without being called: nobody has hooked, wrapped or replaced it."""
    own_hooks = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks
    global_hooks = modules._global_forward_pre_hooks or modules._global_forward_hooks
    global_hooks = global_hooks or modules._global_backward_pre_hooks or modules._global_backward_hooks
    return type(layer) is kind and not own_hooks and not global_hooks and "forward" not in layer.__dict__
