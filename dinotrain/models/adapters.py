"""The `adapt.*` settings: train only the last blocks, or only low-rank updates of them (LoRA; Hu et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import AdaptConfig
from dinotrain.models.backbone import Backbone
from dinotrain.plugins.base import Model

_LORA_LAYERS = {"attention": ("attn.qkv", "attn.proj"), "all": ("attn.qkv", "attn.proj", "ffn.up", "ffn.down")}


class LoRALinear(nn.Linear):
    """`weight` and `bias` keep their names, so stored weights load as into a plain layer."""

    lora_down: nn.Parameter
    lora_up: nn.Parameter
    lora_scale: float

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_down) * self.lora_scale, self.lora_up)


class Adapt(Model):
    """Freezes the backbone except for the parts that the settings name. It is a built-in `Model` plug-in."""

    def __init__(self, settings: AdaptConfig) -> None:
        self.settings = settings

    def modify(self, backbone: Backbone) -> None:
        settings = self.settings
        backbone.requires_grad_(False)
        adapted_blocks = settings.last_blocks or backbone.spec.blocks
        for block in backbone.list_blocks()[-adapted_blocks:]:
            if settings.lora_rank:
                for name in _LORA_LAYERS[settings.lora_layers]:
                    _add_lora(block.get_submodule(name), settings.lora_rank, settings.lora_scale)
            else:
                block.requires_grad_(True)
        backbone.get_submodule("norm").requires_grad_(not settings.lora_rank)
        backbone.stem().requires_grad_(settings.patch_embed)

    def export(self, backbone: Backbone) -> None:
        for layer in backbone.modules():
            if isinstance(layer, LoRALinear):
                layer.weight.copy_(merge_lora(layer.weight, layer.lora_down, layer.lora_up, layer.lora_scale))
                del layer.lora_down, layer.lora_up
                layer.__class__ = nn.Linear  # type: ignore[assignment]


def merge_lora(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Return the weight of the plain layer that computes the same as a `LoRALinear`.

    In float32 the last bits would depend on the machine, and so would the model's checksum.
    """
    update = up.double() @ down.double()
    return update.mul_(scale).add_(weight).to(weight.dtype)


def _add_lora(layer: nn.Module, rank: int, scale: float) -> None:
    """Turn a linear layer into a `LoRALinear` in place. Its low-rank update starts at zero."""
    assert isinstance(layer, nn.Linear)
    layer.__class__ = LoRALinear
    bound = layer.in_features**-0.5
    layer.lora_down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
    layer.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))
    vars(layer)["lora_scale"] = scale
