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
        self.register_forward_pre_hook(_check_images)


def _check_images(backbone: Backbone, arguments: tuple[torch.Tensor, ...]) -> None:
    spec = backbone.spec
    for images in arguments[:1]:
        if images.ndim != 4 or images.shape[1] != spec.channels or min(images.shape[2:]) < spec.patch_size:
            wanted = f"[N, {spec.channels}, H, W] with sides of at least {spec.patch_size}"
            raise ValueError(f"images must be {wanted}, not {list(images.shape)}")
        if not images.is_floating_point():
            raise ValueError(f"images must be floats normalised with .mean and .std, not {images.dtype}")


def read_backbone(model: str | PathLike[str]) -> Backbone:
    stored = open_backbone(model)
    if stored.checkpoint:
        stored.checkpoint.verify()
    with torch.device("meta"):
        backbone = Backbone(stored)
    stored.load_into(backbone.to_empty(device="cpu"))
    return backbone.eval()
