"""Training less of a backbone: only its last blocks, or low-rank updates of their linear maps (Hu et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import AdaptConfig
from dinotrain.models.backbone import Backbone
from dinotrain.plugins.base import Model

_LAYERS = {"attention": ("attn.qkv", "attn.proj"), "all": ("attn.qkv", "attn.proj", "ffn.up", "ffn.down")}


class LoRALinear(nn.Linear):
    """`weight` and `bias` keep their names, so stored weights load as into a plain layer."""

    lora_down: nn.Parameter
    lora_up: nn.Parameter
    lora_scale: float

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_down) * self.lora_scale, self.lora_up)


class Adapt(Model):
    def __init__(self, settings: AdaptConfig) -> None:
        self.settings = settings

    def modify(self, backbone: Backbone) -> None:
        settings = self.settings
        backbone.requires_grad_(False)
        for block in list(backbone.units())[-(settings.last_blocks or backbone.spec.blocks) :]:
            block.requires_grad_(not settings.lora_rank)
            for name in _LAYERS[settings.lora_layers] if settings.lora_rank else ():
                layer, rank = block.get_submodule(name), settings.lora_rank or 0
                assert isinstance(layer, nn.Linear)
                layer.__class__, bound = LoRALinear, layer.in_features**-0.5
                layer.lora_down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
                layer.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))
                vars(layer)["lora_scale"] = settings.lora_scale
        backbone.get_submodule("norm").requires_grad_(not settings.lora_rank)
        backbone.stem().requires_grad_(settings.patch_embed)

    def export(self, backbone: Backbone) -> None:
        for layer in (layer for layer in backbone.modules() if isinstance(layer, LoRALinear)):
            layer.weight.copy_(merged(layer.weight, layer.lora_down, layer.lora_up, layer.lora_scale))
            del layer.lora_down, layer.lora_up
            layer.__class__ = nn.Linear  # type: ignore[assignment]


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight, up, down, alpha=scale)
