"""The modules that become ONNX graphs. Each takes normalised square images, and names its outputs."""

import copy
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.inference.heads.base import Head
from dinotrain.inference.heads.dense import DepthHead, SegmentationHead, patch_maps
from dinotrain.inference.heads.image_level import ImageHead, NeighbourHead, Output
from dinotrain.models.backbone import Backbone

_LEAST_GAP = 1e-5  # between two similarities, below which rounding may swap them


class Graph(nn.Module):
    """`forward` returns one tensor for each of `outputs`."""

    def __init__(self, backbone: Backbone, outputs: Mapping[str, str]) -> None:
        super().__init__()
        self.backbone = backbone
        self.outputs = dict(outputs)  # what each output holds, by its name

    def expected(self, images: Tensor, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns what the outputs must be. Where a step magnifies rounding errors, it starts from `found`."""
        return dict(zip(self.outputs, self(images), strict=True))


class BackboneGraph(Graph):
    def __init__(self, backbone: Backbone) -> None:
        outputs = {
            "cls": "[batch, width]: each image's feature",
            "patches": "[batch, patches, width]: each patch's feature, row by row",
        }
        super().__init__(backbone, outputs)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.backbone(images))


class ImageHeadGraph(Graph):
    def __init__(self, backbone: Backbone, head: ImageHead) -> None:
        self.answer = "values" if head.output == Output.NUMBERS else "probabilities"
        meanings = {
            Output.CLASSES: "the probability of each class",
            Output.LABELS: "an independent probability for each label",
            Output.NUMBERS: "the value of each target",
        }
        outputs = {
            self.answer: f"[batch, names]: {meanings[head.output]}",
            "features": "[batch, width]: the features that the head reads",
        }
        super().__init__(backbone, outputs)
        self.head = head

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.head.features(self.backbone, images)
        return self.head(features), features

    def expected(self, images: Tensor, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # A head that standardises a nearly constant feature magnifies its last bits.
        answers = self.head(found["features"])
        if isinstance(self.head, NeighbourHead):
            is_tied = _has_tied_neighbours(self.head, found["features"])
            answers = torch.where(is_tied[:, None], found[self.answer], answers)
        return {self.answer: answers, "features": self.head.features(self.backbone, images)}


def _has_tied_neighbours(head: NeighbourHead, features: Tensor) -> Tensor:
    """Whether rounding decides which neighbour casts an image's last vote."""
    similarities = F.normalize(features, dim=1) @ head.bank.T
    last_voter = similarities.topk(head.k).values[:, -1:]
    return (similarities >= last_voter - _LEAST_GAP).sum(1) > head.k


class SegmentationGraph(Graph):
    def __init__(self, backbone: Backbone, head: SegmentationHead) -> None:
        outputs = {
            "mask": "[batch, height, width]: each pixel's class, as its value in the training masks",
            "logits": "[batch, classes, height, width]: the logit of each of the mask values",
        }
        super().__init__(backbone, outputs)
        self.head = head
        self.values = nn.Buffer(torch.tensor(mask_values(head)))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits = F.interpolate(self.head(patch_maps(self.backbone, images)), images.shape[2:], mode="bilinear")
        return self.values[logits.argmax(1)], logits

    def expected(self, images: Tensor, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Rounding decides between two classes whose logits are nearly equal.
        return super().expected(images, found) | {"mask": self.values[found["logits"].argmax(1)]}


def mask_values(head: SegmentationHead) -> list[int] | list[float]:
    """Integers, unless the training masks held fractions."""
    if all(float(value).is_integer() for value in head.values):
        return [int(value) for value in head.values]
    return [float(value) for value in head.values]


class DepthGraph(Graph):
    """Like `predict`, it averages the depths for each image and for its mirror image."""

    def __init__(self, backbone: Backbone, head: DepthHead) -> None:
        super().__init__(backbone, {"depth": "[batch, height, width]: each pixel's depth in metres"})
        self.head = head

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        views = torch.stack([images, images.flip(-1)], 1).flatten(0, 1)
        plain, mirrored = self.head(patch_maps(self.backbone, views)).unflatten(0, (-1, 2)).unbind(1)
        depths = (plain + mirrored.flip(-1)) / 2
        return (F.interpolate(depths, images.shape[2:], mode="bilinear")[:, 0],)


def build_graph(backbone: Backbone, head: Head | None) -> Graph:
    head = copy.deepcopy(head).float() if head else None  # few runtimes compute in float64
    graph: Graph
    if isinstance(head, ImageHead):
        graph = ImageHeadGraph(backbone, head)
    elif isinstance(head, SegmentationHead):
        graph = SegmentationGraph(backbone, head)
    elif isinstance(head, DepthHead):
        graph = DepthGraph(backbone, head)
    else:
        assert head is None
        graph = BackboneGraph(backbone)
    return graph.eval().requires_grad_(False)
