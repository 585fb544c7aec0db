"""A stored backbone, set up for many forward passes on one device."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from dinotrain.distributed.devices import GpuInfo, onednn_suits, usual_attention
from dinotrain.kernels.fuse import fuse_backbone
from dinotrain.kernels.norm_cpu import fix_norm_gradients
from dinotrain.models.backbone import Backbone
from dinotrain.models.block import Block
from dinotrain.utils.torch_internals import tree_map

Rows = TypeVar("Rows", Tensor, dict[str, Tensor])  # with one row for each image
_CPU_PATCHES = 4096  # in one forward pass on a CPU, so that the activations stay in its cache


class Encoder:
    """Takes over a backbone and changes it in place.

    A frozen backbone's weights are cast to `dtype` once. If it `trains`, they stay in float32 and autocast is used.
    """

    def __init__(
        self, backbone: Backbone, device: torch.device, dtype: torch.dtype, gpu: GpuInfo | None, trains: bool = False
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.gpu = gpu
        self.trains = trains
        self.compiled_batch: int | None = None  # the batch size for which the blocks are compiled, if they are
        self.backbone = backbone.requires_grad_(trains)
        # These samples identify the stored weights, which freezing is about to change.
        self.weight_samples = [weight.detach().flatten()[:256].clone() for weight in backbone.parameters()]
        if trains:
            fix_norm_gradients(backbone, device, dtype)
        else:
            _freeze(backbone, dtype, gpu)
        backbone.to(device)

    def apply(self, extract: Callable[[Tensor], Rows], images: Tensor) -> Rows:
        """Return `extract(images)`, where `extract` calls the backbone. `images` are normalised and on the device."""
        if self.trains:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                return extract(images)
        if self.compiled_batch:
            count = len(images)
            if count < self.compiled_batch:  # Pad a short batch, because another shape would be compiled again.
                images = torch.cat([images, images.new_zeros(self.compiled_batch - count, *images.shape[1:])])
            return tree_map(lambda rows: rows[:count], extract(images))
        if self.gpu:
            return extract(images)
        patches_per_image = images.shape[2:].numel() // self.backbone.spec.patch_size**2
        images_per_pass = max(_CPU_PATCHES // max(patches_per_image, 1), 1)
        parts = [extract(part) for part in images.split(images_per_pass)]
        return tree_map(lambda *rows: torch.cat(rows), *parts)


@torch.no_grad()
def _freeze(backbone: Backbone, dtype: torch.dtype, gpu: GpuInfo | None) -> None:
    fuse_backbone(backbone, usual_attention(dtype, gpu), cpu_paths=gpu is None and onednn_suits(dtype))
    for block in backbone.list_blocks():
        if isinstance(block, Block):
            _fold_layer_scale(block)
    for weight in backbone.parameters():  # BatchNorm's statistics stay in float32, as in training.
        weight.data = weight.data.to(dtype)


def _fold_layer_scale(block: Block) -> None:
    """Multiply LayerScale into the last linear layer of each branch, whose weights will not change again."""
    for layer, gamma in ((block.attn.proj, block.gamma1), (block.ffn.down, block.gamma2)):
        if gamma is not None:
            layer.weight.mul_(gamma[:, None])
            layer.bias.mul_(gamma)
    block.gamma1 = None
    block.gamma2 = None
