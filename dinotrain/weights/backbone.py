"""A trained backbone, ready for inference."""

from os import PathLike

import torch

from dinotrain.models.vit import ViT
from dinotrain.weights.stored import StoredBackbone, open_backbone


class Backbone(ViT):
    """A ViT with the normalisation and the image size that it was trained with."""

    def __init__(self, stored: StoredBackbone) -> None:
        super().__init__(stored.spec)
        self.mean, self.std, self.image_size = tuple(stored.mean), tuple(stored.std), stored.image_size


def read_backbone(model: str | PathLike[str]) -> Backbone:
    stored = open_backbone(model)
    with torch.device("meta"):
        backbone = Backbone(stored)
    stored.load_into(backbone.to_empty(device="cpu"))
    return backbone.eval()
