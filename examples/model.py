"""LoRA (Hu et al., 2021): the backbone is frozen, and attention learns a low-rank update that is merged on export.

dinotrain train recipe=continue init.weights=facebook/dinov2-small data.path=photos \\
    plugins=[examples/model.py] ext.lora.rank=8
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import dinotrain


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


@dinotrain.register("lora")
@dataclass
class LoRA(dinotrain.Model):
    rank: int = 8

    def modify(self, backbone: Any) -> None:
        backbone.requires_grad_(False)
        for block in backbone.blocks:
            block.attn.qkv = Adapted(block.attn.qkv, self.rank)

    def export(self, backbone: Any) -> None:
        for block in backbone.blocks:
            adapted = block.attn.qkv
            adapted.base.weight += adapted.up.weight @ adapted.down.weight
            block.attn.qkv = adapted.base
