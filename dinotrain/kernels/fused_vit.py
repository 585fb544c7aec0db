"""The ViT with a choice of attention back ends and a faster patch embedding.

`load_backbone` returns this class, so users' pickles name it. Keep its name and its module.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels.attention import build_packing
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.models.packing import Groups, Packing
from dinotrain.models.positions import Grid
from dinotrain.models.vit import ViT

_ALIGNMENT = 8  # tensor cores want rows of a multiple of this many values


class FusedViT(ViT):
    _angles_by_grid: dict[Grid, Tensor] | None = None

    def use_attention(self, backend: str) -> None:
        self.attention = backend
        self._packings: dict[tuple[Groups, torch.device], Packing] = {}

    def _packing(self, groups: Groups, device: torch.device) -> Packing:
        if torch.compiler.is_exporting():  # A free batch size cannot be the key of a dict.
            return build_packing(groups, self.attention, device)
        # Building a packing may copy its boundaries to the device, which would stall every step.
        if (groups, device) not in self._packings:
            self._packings[groups, device] = build_packing(groups, self.attention, device)
        return self._packings[groups, device]

    def cache_rope_angles(self) -> None:
        """Keep each grid's angles, which take over a dozen launches. The model must then stay on its device."""
        self._angles_by_grid = {}

    def _rope_angles(self, grid: Grid, device: torch.device) -> Tensor:
        if self._angles_by_grid is None:
            return super()._rope_angles(grid, device)
        if grid not in self._angles_by_grid:
            self._angles_by_grid[grid] = super()._rope_angles(grid, device)
        return self._angles_by_grid[grid]

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """Compute the convolution as one matrix product, whose result is already in the order of the tokens."""
        if not is_plain(self.patch_embed, nn.Conv2d):
            return super()._embed_patches(pixels)
        patches = self._as_patches(pixels).flatten(3).flatten(1, 2)  # [images, patches, channels · size²]
        return F.linear(patches, self.patch_embed.weight.flatten(1), self.patch_embed.bias)

    def _as_patches(self, images: Tensor) -> Tensor:
        """View the whole patches of `images` as [images, rows, columns, channels, size, size]."""
        size = self.spec.patch_size
        rows, columns = self._grid(images)
        pixels = images[:, :, : rows * size, : columns * size]
        by_patch = pixels.reshape(pixels.shape[0], self.spec.channels, rows, size, columns, size)
        return by_patch.permute(0, 2, 4, 1, 3, 5)

    def _embed_crops(self, crops: Sequence[Tensor], masks: Tensor | None) -> Tensor:
        """In training, one matrix product makes all the packed tokens, and one more gives all their gradients.

        A token's input is its patch's pixels, or zeros, followed by a one-hot code. The code picks the CLS token, a
        register, the patches' bias or the mask token, which are extra rows of the weight.
        """
        layer = self.patch_embed
        is_linear = is_plain(layer, nn.Conv2d) and self.position_table is None
        if not self.training or not is_linear or layer.bias is None or any(images.requires_grad for images in crops):
            return super()._embed_crops(crops, masks)

        parts = [layer.weight.flatten(1).T, self.cls_token]
        if self.registers is not None:
            parts.append(self.registers)
        parts.append(layer.bias[None])
        if masks is not None:
            assert self.mask_token is not None
            parts.append(self.mask_token)
        weight = torch.cat(parts)
        weight = F.pad(weight, (0, 0, 0, -len(weight) % _ALIGNMENT))

        groups = self._groups(crops)
        inputs = weight.new_empty(sum(count * length for count, length in groups), len(weight))
        for size, group in enumerate(Packing(groups).split(inputs)):
            self._fill_inputs(group, crops[size], masks if size == 0 else None)
        return (inputs @ weight).to(weight.dtype)  # Autocast must not lower the precision of the residual stream.

    def _fill_inputs(self, inputs: Tensor, images: Tensor, masks: Tensor | None) -> None:
        """Write each token's pixels and one-hot code into `inputs` [images, tokens, width]."""
        prefix = self.spec.prefix_tokens
        patches = self._as_patches(images)
        pixel_count = patches.shape[3:].numel()
        pixels = inputs[:, prefix:, :pixel_count].view(patches.shape)
        codes = inputs[:, :, pixel_count:]

        inputs[:, :prefix].zero_()
        kinds = torch.arange(inputs.shape[1], device=inputs.device).clamp_max(prefix)
        if masks is None:
            pixels.copy_(patches)
        else:
            is_visible = ~masks.reshape(*patches.shape[:3], 1, 1, 1)
            torch.mul(patches, is_visible, out=pixels)
            kinds = kinds + F.pad(masks, (prefix, 0))
        codes.copy_(kinds[..., None] == torch.arange(codes.shape[2], device=inputs.device))
