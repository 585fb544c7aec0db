"""DINOv3 stores one bias for the queries, the keys and the values, but treats the keys' third of it as zero."""

from typing import Any

import torch
from torch import Tensor, nn

_TAG = "holds_key_bias"  # Pickled backbones have this attribute, so it keeps its spelling.


def zero_key_bias(qkv_bias: Tensor) -> Tensor:
    """Return a copy of the bias in which the keys' third is zero."""
    query_bias, key_bias, value_bias = qkv_bias.chunk(3)
    return torch.cat([query_bias, torch.zeros_like(key_bias), value_bias])


def mark_as_original(qkv: nn.Linear) -> None:
    """Tag the layer, so that its bias can be told from those of an adapter that wraps it."""
    setattr(qkv, _TAG, True)


def subtract_key_bias(output: Tensor, qkv: nn.Module) -> Tensor:
    """Take the keys' bias out of `output`, to which the layer `qkv` has added its whole bias."""
    bias = _find_original_bias(qkv)
    return output + (zero_key_bias(bias) - bias)


def _find_original_bias(qkv: nn.Module) -> Tensor:
    layers_with_bias: list[Any] = [layer for layer in qkv.modules() if getattr(layer, "bias", None) is not None]
    for layer in layers_with_bias:
        if hasattr(layer, _TAG):
            return layer.bias
    return layers_with_bias[0].bias  # No layer has the tag if the user replaced the original instead of wrapping it.
