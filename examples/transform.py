"""Quarter turns, for images that have no up or down.

dinotrain train recipe=demo plugins=[examples/transform.py] ext.turn.probability=0.75
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import dinotrain


@dinotrain.register("turn")
@dataclass
class QuarterTurn(dinotrain.Transform):
    probability: float = dinotrain.setting(0.75, "Probability of turning a crop.", least=0, most=1)

    def __call__(self, crop: Tensor, view: dinotrain.View, generator: torch.Generator) -> Tensor:
        if torch.rand((), generator=generator) >= self.probability:
            return crop
        return crop.rot90(int(torch.randint(1, 4, (), generator=generator)), (1, 2))
