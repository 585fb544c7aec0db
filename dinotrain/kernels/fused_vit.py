"""The ViT with a choice of attention back ends and a faster patch embedding.

`load_backbone` returns this class, so users' pickles name it. Keep its name and its module.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels.attention import build_packing
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.models.packing import Groups, Packing
from dinotrain.models.vit import ViT


class FusedViT(ViT):
    def use_attention(self, backend: str) -> None:
        self.attention = backend
        self._packings: dict[tuple[Groups, torch.device], Packing] = {}

    def _packing(self, groups: Groups, device: torch.device) -> Packing:
        # Building a packing may copy its boundaries to the device, which would stall every step.
        if (groups, device) not in self._packings:
            self._packings[groups, device] = build_packing(groups, self.attention, device)
        return self._packings[groups, device]

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """Compute the convolution as one matrix product, whose result is already in the order of the tokens."""
        if not is_plain(self.patch_embed, nn.Conv2d):
            return super()._embed_patches(pixels)
        size = self.spec.patch_size
        rows, columns = self._grid(pixels)
        pixels = pixels.reshape(len(pixels), self.spec.channels, rows, size, columns, size)
        patches = pixels.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)  # [images, patches, channels · size²]
        return F.linear(patches, self.patch_embed.weight.flatten(1), self.patch_embed.bias)
