"""A loss that reads the labels, so that a toy run really improves within a few steps."""

from dataclasses import dataclass

import torch.nn.functional as F

import dinotrain


@dinotrain.register("supervised")
@dataclass
class Supervised(dinotrain.Loss):
    def __call__(self, cls, meta):
        return F.cross_entropy(cls.flatten(0, 1)[:, :3], meta["label"].repeat(2))
