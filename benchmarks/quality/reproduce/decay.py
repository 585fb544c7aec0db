"""A plug-in that makes dense features decay as they do in long runs of large models: patches come to resemble CLS."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import dinotrain


@dinotrain.register("decay")
@dataclass
class PullPatchesToCls(dinotrain.Loss):
    def __call__(self, cls: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        return 1 - F.cosine_similarity(patches, cls.detach()[:, :, None], dim=-1).mean()
