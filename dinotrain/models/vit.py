"""The Vision Transformer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import ViTSpec
from dinotrain.kernels.attention import Groups, Layout, build_layout, pack
from dinotrain.models.block import Block, Rope
from dinotrain.models.noise import Noise, plan_branches, running_groups
from dinotrain.models.positions import Grid, resize_table, rope_angles


class Features(NamedTuple):
    cls: Tensor  # [crops, D]
    patches: Tensor  # [crops, P, D], in row-major order


class ViT(nn.Module):
    """Its weights are unset until `initial_weights` or stored ones are copied in."""

    def __init__(self, spec: ViTSpec, attention: str = "sdpa") -> None:
        super().__init__()
        self.spec, self.attention = spec, attention
        self.patch_embed = nn.Conv2d(spec.channels, spec.dim, spec.patch_size, stride=spec.patch_size)
        # No leading axis of length 1: FSDP shards the first axis, and would pad it to the number of ranks.
        self.cls_token = self._tokens(1)
        self.mask_token = self._tokens(1) if spec.mask_token else None
        self.registers = self._tokens(spec.registers) if spec.registers else None
        self.position_table = None
        if spec.position == "table":
            assert spec.table_grid is not None
            self.position_table = self._tokens(1 + spec.table_grid**2)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.local_norm = nn.LayerNorm(spec.dim, spec.norm_eps) if spec.local_norm else None
        self._layouts: dict[tuple[Groups, torch.device], Layout] = {}

    def forward(
        self,
        images: Tensor,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        noise: Noise | None = None,
    ) -> Features:
        """`.cls` has the rows of `images`, then those of `local_crops`; `.patches` has those of `images` alone.

        `masks` [len(images), P] marks the patches to hide.
        """
        noise = noise or Noise()
        crops = [images] if local_crops is None else [images, local_crops]
        tokens = [self._embed(group, masks if index == 0 else None) for index, group in enumerate(crops)]
        groups = tuple((group.shape[0], group.shape[1]) for group in tokens)
        layout = self._layout(running_groups(noise, groups), images.device)
        ropes = self._ropes([self._grid(group) for group in crops], noise.rope_scales, images.device)

        x = pack(tokens)
        for block, rope, branches in zip(
            self.blocks, ropes, plan_branches(noise, groups, self.spec.depth), strict=True
        ):
            x = block(x, layout, rope, branches)

        main, *local = Layout(groups).split(x)
        cls = [self.norm(main[:, 0]), *((self.local_norm or self.norm)(group[:, 0]) for group in local)]
        return Features(torch.cat(cls), self.norm(main[:, self.spec.prefix_tokens :]))

    def _tokens(self, count: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(count, self.spec.dim))

    def _grid(self, images: Tensor) -> Grid:
        return images.shape[2] // self.spec.patch_size, images.shape[3] // self.spec.patch_size

    def _embed(self, images: Tensor, masks: Tensor | None) -> Tensor:
        count, size, (rows, columns) = len(images), self.spec.patch_size, self._grid(images)
        weight = self.patch_embed.weight
        # The convolution as one matrix product, whose result is already in token order.
        pixels = images[:, :, : rows * size, : columns * size].to(weight.dtype)
        pixels = pixels.reshape(count, self.spec.channels, rows, size, columns, size).permute(0, 2, 4, 1, 3, 5)
        x = F.linear(pixels.flatten(3).flatten(1, 2), weight.flatten(1), self.patch_embed.bias)
        if masks is not None:
            assert self.mask_token is not None
            x = torch.where(masks[..., None], self.mask_token, x)
        prefix: Tensor = self.cls_token
        if self.position_table is not None:
            table = resize_table(self.position_table, (rows, columns), self.spec)
            prefix, x = prefix + table[:1], x + table[1:]
        if self.registers is not None:
            prefix = torch.cat([prefix, self.registers])
        return torch.cat([prefix.expand(count, -1, -1), x], dim=1)

    def _layout(self, groups: Groups, device: torch.device) -> Layout:
        # Building one copies its boundaries to the device, which would stall every step.
        if (groups, device) not in self._layouts:
            self._layouts[groups, device] = build_layout(groups, self.attention, device)
        return self._layouts[groups, device]

    def _ropes(self, grids: Sequence[Grid], scales: Tensor | None, device: torch.device) -> list[Rope]:
        """The rotations of each block."""
        if self.spec.position != "rope":
            return [None] * self.spec.depth
        tables = []
        for index, grid in enumerate(grids):
            angles = rope_angles(grid, self.spec, device)[None]
            if scales is not None:
                angles = angles * scales[:, index, None, None]
            tables.append(torch.stack([angles.cos(), angles.sin()], dim=2).expand(self.spec.depth, -1, -1, -1))
        return [[table[block] for table in tables] for block in range(self.spec.depth)]
