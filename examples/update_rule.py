"""Lion (Chen et al., 2023), which steps by the sign of an interpolated momentum.

dinotrain train recipe=demo plugins=[examples/update_rule.py] optim.name=lion schedule.lr.peak=3e-4
"""

from dataclasses import dataclass

from torch import Tensor

import dinotrain


@dinotrain.register("lion")
@dataclass
class Lion(dinotrain.UpdateRule):
    betas: tuple[float, float] = (0.9, 0.99)
    state_names = ("momentum",)
    elementwise = True

    def __call__(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float) -> None:
        direction = state["momentum"].lerp(grad, 1 - self.betas[0]).sign()
        weight -= lr * (direction + weight_decay * weight)
        state["momentum"].lerp_(grad, 1 - self.betas[1])
