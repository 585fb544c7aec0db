"""A stored backbone, set up for many forward passes on one device."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from dinotrain.distributed.devices import GpuInfo, onednn_suits, usual_attention
from dinotrain.models.backbone import Backbone
from dinotrain.models.block import Block
from dinotrain.models.vit import ViT
from dinotrain.utils.torch_internals import tree_map

Rows = TypeVar("Rows", Tensor, dict[str, Tensor])  # with one row for each image
_CPU_PATCHES = 4096  # in one pass of a CPU, whose activations then stay in its cache


class Encoder:
    """Unless the backbone `trains`, its weights are cast once. Otherwise they stay in float32, under autocast."""

    def __init__(
        self, backbone: Backbone, device: torch.device, dtype: torch.dtype, gpu: GpuInfo | None, trains: bool = False
    ) -> None:
        self.device, self.dtype, self.gpu, self.trains = device, dtype, gpu, trains
        self.compiled_batch: int | None = None  # the number of images that compiled blocks take
        self.backbone = backbone.requires_grad_(trains)
        # They identify the stored weights, which casting and folding are about to change.
        self.weight_samples = [weight.detach().flatten()[:256].clone() for weight in backbone.parameters()]
        if not trains:
            _freeze(backbone, dtype, gpu)
        backbone.to(device)

    def apply(self, extract: Callable[[Tensor], Rows], images: Tensor) -> Rows:
        """`extract` calls the backbone. `images` are normalised, and on the device."""
        if self.trains:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                return extract(images)
        if self.compiled_batch:
            count = len(images)
            if count < self.compiled_batch:  # another shape would be compiled anew
                images = torch.cat([images, images.new_zeros(self.compiled_batch - count, *images.shape[1:])])
            return tree_map(lambda rows: rows[:count], extract(images))
        if self.gpu:
            return extract(images)
        patches = images.shape[2:].numel() // self.backbone.spec.patch_size**2
        parts = [extract(part) for part in images.split(max(_CPU_PATCHES // max(patches, 1), 1))]
        return tree_map(lambda *rows: torch.cat(rows), *parts)


@torch.no_grad()
def _freeze(backbone: Backbone, dtype: torch.dtype, gpu: GpuInfo | None) -> None:
    if isinstance(backbone, ViT):
        backbone.use_attention(usual_attention(dtype, gpu))
    for block in backbone.units():
        if isinstance(block, Block):
            block.fold_layer_scale()
            block.use_cpu_paths(gpu is None and onednn_suits(dtype))
    for weight in backbone.parameters():  # BatchNorm's statistics stay in float32, as in training
        weight.data = weight.data.to(dtype)
