"""The Vision Transformer."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.kernels.attention import Groups, Layout, build_layout, pack
from dinotrain.kernels.fusing import is_plain
from dinotrain.models.backbone import Backbone, Features
from dinotrain.models.block import Block, Rope
from dinotrain.models.noise import Noise, plan_branches, running_groups
from dinotrain.models.positions import Grid, resize_table, rope_angles


class ViT(Backbone):
    def __init__(self, spec: BackboneSpec, attention: str = "sdpa", packed: bool = True) -> None:
        super().__init__()
        self.spec, self.attention, self.packed = spec, attention, packed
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
        patch_indices: Tensor | None = None,
        *,
        picks: Tensor | None = None,
    ) -> Features:
        patch_indices = picks if patch_indices is None else patch_indices
        noise = noise or Noise()
        crops = [images] if local_crops is None else [images, local_crops]
        tokens = [self._embed(group, masks if index == 0 else None) for index, group in enumerate(crops)]
        grids = [self._grid(group) for group in crops]
        wanted = self._wanted_rows(tokens, patch_indices)
        if self.packed:
            x = self._run_blocks(tokens, grids, noise, wanted)
        else:
            apart = [self._run_blocks([tokens[size]], [grids[size]], noise.of_size(size)) for size in range(len(crops))]
            x = torch.cat(apart).index_select(0, wanted)

        counts = [len(group) for group in crops]
        cls, *local_cls, patches = x.split([*counts, len(x) - sum(counts)])
        cls = torch.cat([self.norm(cls), *map(self.local_norm or self.norm, local_cls)])
        return Features(
            cls,
            self.norm(patches.unflatten(0, (len(images), math.prod(grids[0]))) if patch_indices is None else patches),
        )

    def use_attention(self, backend: str) -> None:
        self.attention = backend
        self._layouts.clear()

    def units(self) -> Iterable[nn.Module]:
        return self.blocks

    def stem(self) -> nn.Module:
        return self.patch_embed

    def _as_maps(self, output: Tensor, images: Tensor, is_last: bool, norm: bool) -> Features:
        x, count = self.norm(output) if norm else output, len(images)
        if is_last:  # it has only the wanted rows
            cls, patches = x[:count], x[count:].unflatten(0, (count, -1))
        else:
            cls, patches = (x := x.unflatten(0, (count, -1)))[:, 0], x[:, self.spec.prefix_tokens :]
        return Features(cls, patches.mT.unflatten(2, self._grid(images)))

    def _run_blocks(
        self, tokens: Sequence[Tensor], grids: Sequence[Grid], noise: Noise, wanted: Tensor | None = None
    ) -> Tensor:
        x, depth = pack(tokens), self.spec.depth
        groups = tuple((group.shape[0], group.shape[1]) for group in tokens)
        layout = self._layout(running_groups(noise, groups), x.device)
        ropes, branches = self._ropes(grids, noise, x.device), plan_branches(noise, groups, depth)
        for index, block in enumerate(self.blocks):
            x = block(x, layout, ropes[index], branches[index], wanted if index == depth - 1 else None)
        return x

    def _wanted_rows(self, tokens: Sequence[Tensor], patch_indices: Tensor | None) -> Tensor:
        """Where in the packed buffer each crop's CLS token lies, and then each picked patch."""
        rows, first, device = [], 0, tokens[0].device
        for crops, length, _ in (group.shape for group in tokens):
            rows.append(torch.arange(first, first + crops * length, length, device=device))
            first += crops * length
        prefix = self.spec.prefix_tokens
        patches = tokens[0].shape[1] - prefix
        if patch_indices is None:
            patch_indices = torch.arange(len(tokens[0]) * patches, device=device)
        return torch.cat([*rows, patch_indices + (patch_indices // patches + 1) * prefix])

    def _tokens(self, count: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(count, self.spec.dim))

    def _grid(self, images: Tensor) -> Grid:
        return images.shape[2] // self.spec.patch_size, images.shape[3] // self.spec.patch_size

    def _embed(self, images: Tensor, masks: Tensor | None) -> Tensor:
        count, size, (rows, columns) = len(images), self.spec.patch_size, self._grid(images)
        pixels = images[:, :, : rows * size, : columns * size].to(self.cls_token.dtype)
        if is_plain(self.patch_embed, nn.Conv2d):  # as one matrix product, whose result is already in token order
            pixels = pixels.reshape(count, self.spec.channels, rows, size, columns, size).permute(0, 2, 4, 1, 3, 5)
            x = F.linear(pixels.flatten(3).flatten(1, 2), self.patch_embed.weight.flatten(1), self.patch_embed.bias)
        else:
            x = self.patch_embed(pixels).flatten(2).mT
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

    def _ropes(self, grids: Sequence[Grid], noise: Noise, device: torch.device) -> list[Rope]:
        """The rotations of each block."""
        if self.spec.position != "rope":
            return [None] * self.spec.depth
        tables, scales, moves = [], noise.rope_scales, noise.rope_moves
        for index, grid in enumerate(grids):
            angles = rope_angles(grid, self.spec, device, None if moves is None else moves[:, index])
            angles = angles[None] if moves is None else angles
            if scales is not None:
                angles = angles * scales[:, index, None, None]
            tables.append(torch.stack([angles.cos(), angles.sin()], dim=2).expand(self.spec.depth, -1, -1, -1))
        return [[table[block] for table in tables] for block in range(self.spec.depth)]
