"""Heads that give one answer for each image: a class, a probability for each label, or numbers."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.inference.heads.base import Head
from dinotrain.inference.inside import cls_tokens, last_tokens
from dinotrain.models.backbone import Backbone

VOTE_TEMPERATURE = 0.07


class Output(StrEnum):
    """What a head's outputs [images, names] are."""

    CLASSES = "classes"  # probabilities that sum to 1
    LABELS = "labels"  # independent probabilities
    NUMBERS = "numbers"


class ImageHead(Head):
    """It reads the CLS tokens of the last `blocks` blocks, followed by the mean patch feature if `mean_patch`."""

    def __init__(self, names: Sequence[str], output: str, blocks: int = 1, mean_patch: bool = False) -> None:
        super().__init__()
        self.names = list(names)
        self.output = Output(output)
        self.blocks = blocks
        self.mean_patch = mean_patch

    @property
    def columns(self) -> list[str]:
        """The names of the columns of `answers`."""
        return ["label", "probability"] if self.output == Output.CLASSES else self.names

    def features(self, backbone: Backbone, images: Tensor) -> Tensor:
        """Returns the head's input [images, width] for normalised images."""
        if self.blocks == 1 and not self.mean_patch:
            return cls_tokens(backbone, images).float()
        tokens = last_tokens(backbone, images, self.blocks)
        if not self.mean_patch:
            tokens = tokens[:, :-1]
        return tokens.flatten(1).float()

    def answers(self, features: Tensor) -> Tensor:
        """Returns float64 [images, columns]. A classifier gives its class as a position in `names`."""
        outputs: Tensor = self(features).double()
        if self.output != Output.CLASSES:
            return outputs
        return best_classes(outputs)


def best_classes(probabilities: Tensor) -> Tensor:
    """Turns [..., classes] into [..., 2]: the most probable class, and its probability."""
    best = probabilities.max(-1)
    return torch.stack([best.indices.to(probabilities.dtype), best.values], -1)


class LinearHead(ImageHead):
    """A linear layer on `(features - centre) / scale`. With `unit_length`, those are scaled to length 1 first."""

    KIND = "linear"

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        names: Sequence[str],
        output: str = Output.CLASSES,
        centre: Tensor | None = None,
        scale: Tensor | None = None,
        unit_length: bool = False,
        blocks: int = 1,
        mean_patch: bool = False,
    ) -> None:
        super().__init__(names, output, blocks, mean_patch)
        self.weight = nn.Buffer(weight.detach())  # [names, width]
        self.bias = nn.Buffer(bias.detach())
        self.centre = nn.Buffer(weight.new_zeros(weight.shape[1]) if centre is None else centre)
        self.scale = nn.Buffer(weight.new_ones(weight.shape[1]) if scale is None else scale)
        self.unit_length = unit_length

    def options(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "output": self.output,
            "unit_length": self.unit_length,
            "blocks": self.blocks,
            "mean_patch": self.mean_patch,
        }

    def logits(self, features: Tensor) -> Tensor:
        inputs = (features.to(self.weight.dtype) - self.centre) / self.scale
        if self.unit_length:
            inputs = F.normalize(inputs, dim=1)
        return F.linear(inputs, self.weight, self.bias)

    def forward(self, features: Tensor) -> Tensor:
        logits = self.logits(features)
        if self.output == Output.CLASSES:
            return logits.softmax(1)
        if self.output == Output.LABELS:
            return logits.sigmoid()
        return logits


class NeighbourHead(ImageHead):
    """The `k` nearest rows of `bank`, which have length 1, vote for their `labels`."""

    KIND = "neighbours"

    def __init__(self, bank: Tensor, labels: Tensor, names: Sequence[str], k: int) -> None:
        super().__init__(names, Output.CLASSES)
        self.bank = nn.Buffer(bank)
        self.labels = nn.Buffer(labels)
        self.k = k

    def options(self) -> dict[str, Any]:
        return {"names": self.names, "k": self.k}

    def forward(self, features: Tensor) -> Tensor:
        nearest = (F.normalize(features.float(), dim=1) @ self.bank.T).topk(self.k)
        return vote_shares(nearest.values, self.labels[nearest.indices], len(self.names))


def vote_shares(similarities: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Returns each class's share of the weighted votes of neighbours. Both tensors are [queries, k]."""
    weights = (similarities / VOTE_TEMPERATURE).softmax(1)
    return weights.new_zeros(weights.shape[0], classes).scatter_add(1, labels, weights)
