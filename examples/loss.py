"""A head that predicts, from the CLS token, the site that an image comes from.

dinotrain train recipe=dinov3_vits16 plugins=[examples/dataset.py,examples/loss.py] \\
    data.path=ext:slides ext.slides.table=slides.csv ext.site.weight=0.1 ext.site.sites=3
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

import dinotrain


@dinotrain.register("site")
@dataclass
class PredictSite(dinotrain.Loss):
    sites: int = 3

    def build_head(self, dim: int) -> nn.Module:
        return nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, self.sites))

    def __call__(self, cls: Tensor, meta: Mapping[str, Tensor], head: nn.Module) -> Tensor:
        logits = head(cls)  # [2 global crops, images, sites]
        return F.cross_entropy(logits.flatten(0, 1), meta["site"].repeat(2))
