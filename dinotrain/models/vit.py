"""The Vision Transformer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.models.backbone import Backbone, Features
from dinotrain.models.block import Block
from dinotrain.models.drop_path import build_drop_paths, groups_after_drop_path
from dinotrain.models.packing import Groups, Packing, pack_tokens
from dinotrain.models.positions import Grid, RopeTables, resize_table, rope_angles
from dinotrain.models.randomness import ForwardRandomness


class ViT(Backbone):
    """A crop's tokens are its CLS token, its registers and then its patches in row-major order.

    Sizes that depend on the batch are read from `shape`, because `len` would fix them in `torch.export`.
    """

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec
        self.packed = True  # whether all crop sizes pass through the blocks together
        self.patch_embed = nn.Conv2d(spec.channels, spec.dim, spec.patch_size, stride=spec.patch_size)
        self.cls_token = self._new_tokens(1)
        self.mask_token = self._new_tokens(1) if spec.mask_token else None
        self.registers = self._new_tokens(spec.registers) if spec.registers else None
        self.position_table = None
        if spec.position == "table":
            assert spec.table_grid is not None
            self.position_table = self._new_tokens(1 + spec.table_grid**2)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.local_norm = nn.LayerNorm(spec.dim, spec.norm_eps) if spec.local_norm else None

    def forward(
        self,
        images: Tensor,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        randomness: ForwardRandomness | None = None,
        patch_indices: Tensor | None = None,
    ) -> Features:
        randomness = randomness or ForwardRandomness()
        crops = [images] if local_crops is None else [images, local_crops]
        grids = [self._grid(pixels) for pixels in crops]
        groups = self._groups(crops)
        x = self._embed_crops(crops, masks)

        output_rows = self._output_rows(groups, patch_indices, x.device)
        if self.packed:
            x = self._run_blocks(x, groups, grids, randomness, output_rows)
        else:
            outputs = [
                self._run_blocks(tokens.flatten(0, 1), (groups[size],), [grids[size]], randomness.for_crop_size(size))
                for size, tokens in enumerate(Packing(groups).split(x))
            ]
            x = torch.cat(outputs).index_select(0, output_rows)

        crop_counts = [count for count, _ in groups]
        global_cls, *local_cls, patches = x.split([*crop_counts, x.shape[0] - sum(crop_counts)])
        local_norm = self.local_norm or self.norm
        cls = torch.cat([self.norm(global_cls), *map(local_norm, local_cls)])
        if patch_indices is None:
            patches = patches.unflatten(0, (images.shape[0], math.prod(grids[0])))
        return Features(cls, self.norm(patches))

    def list_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def stem(self) -> nn.Module:
        return self.patch_embed

    def _block_features(self, output: Tensor, images: Tensor, is_last: bool, norm: bool) -> Features:
        x = self.norm(output) if norm else output
        count = images.shape[0]
        if is_last:  # The last block returns only `_output_rows`: the CLS tokens, and then the patches.
            cls = x[:count]
            patches = x[count:].unflatten(0, (count, -1))
        else:
            by_image = x.unflatten(0, (count, -1))
            cls = by_image[:, 0]
            patches = by_image[:, self.spec.prefix_tokens :]
        return Features(cls, patches.mT.unflatten(2, self._grid(images)))

    def _run_blocks(
        self,
        x: Tensor,
        groups: Groups,
        grids: Sequence[Grid],
        randomness: ForwardRandomness,
        output_rows: Tensor | None = None,
    ) -> Tensor:
        """`x` holds the packed [tokens, dim] of the crops that `groups` describes."""
        packing = self._packing(groups_after_drop_path(randomness, groups), x.device)
        ropes = self._rope_tables(grids, randomness, x.device)
        drop_paths = build_drop_paths(randomness, groups, self.spec.depth)
        for index, block in enumerate(self.blocks):
            is_last = index == self.spec.depth - 1
            x = block(x, packing, ropes[index], drop_paths[index], output_rows if is_last else None)
        return x

    def _output_rows(self, groups: Groups, patch_indices: Tensor | None, device: torch.device) -> Tensor:
        """Return the packed rows of every crop's CLS token, followed by those of the requested patches."""
        cls_rows = []
        first_row = 0
        for crops, length in groups:
            cls_rows.append(torch.arange(first_row, first_row + crops * length, length, device=device))
            first_row += crops * length

        prefix = self.spec.prefix_tokens
        image_count, tokens_per_image = groups[0]
        patches_per_image = tokens_per_image - prefix
        if patch_indices is None:
            patch_indices = torch.arange(image_count * patches_per_image, device=device)
        # A patch comes after the CLS token and the registers of its own image and of every earlier one.
        patch_rows = patch_indices + (patch_indices // patches_per_image + 1) * prefix
        return torch.cat([*cls_rows, patch_rows])

    def _new_tokens(self, count: int) -> nn.Parameter:
        # There is no leading axis of length 1: FSDP shards the first axis, and would pad it to the number of ranks.
        return nn.Parameter(torch.empty(count, self.spec.dim))

    def _grid(self, images: Tensor) -> Grid:
        return images.shape[2] // self.spec.patch_size, images.shape[3] // self.spec.patch_size

    def _groups(self, crops: Sequence[Tensor]) -> Groups:
        return tuple((images.shape[0], self.spec.prefix_tokens + math.prod(self._grid(images))) for images in crops)

    def _embed_crops(self, crops: Sequence[Tensor], masks: Tensor | None) -> Tensor:
        """Return the packed [tokens, dim] input of the first block. `masks` belongs to the first crop size."""
        return pack_tokens([self._embed(images, masks if size == 0 else None) for size, images in enumerate(crops)])

    def _embed(self, images: Tensor, masks: Tensor | None) -> Tensor:
        """Turn images of one size into [images, tokens, dim]."""
        rows, columns = self._grid(images)
        whole_patches = images[:, :, : rows * self.spec.patch_size, : columns * self.spec.patch_size]
        patches = self._embed_patches(whole_patches.to(self.cls_token.dtype))
        if masks is not None:
            assert self.mask_token is not None
            patches = torch.where(masks[..., None], self.mask_token, patches)

        prefix: Tensor = self.cls_token
        if self.position_table is not None:
            table = resize_table(self.position_table, (rows, columns), self.spec)
            prefix = prefix + table[:1]
            patches = patches + table[1:]
        if self.registers is not None:
            prefix = torch.cat([prefix, self.registers])
        return torch.cat([prefix.expand(images.shape[0], -1, -1), patches], dim=1)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        return self.patch_embed(pixels).flatten(2).mT

    def _packing(self, groups: Groups, device: torch.device) -> Packing:
        return Packing(groups)

    def _rope_angles(self, grid: Grid, device: torch.device) -> Tensor:
        return rope_angles(grid, self.spec, device)

    def _rope_tables(
        self, grids: Sequence[Grid], randomness: ForwardRandomness, device: torch.device
    ) -> list[RopeTables | None]:
        """Return RoPE's tables for each block. They differ between blocks when the coordinates are augmented."""
        depth = self.spec.depth
        if self.spec.position != "rope":
            return [None] * depth
        tables = []
        for size, grid in enumerate(grids):
            if randomness.rope_moves is None:
                angles = self._rope_angles(grid, device)[None]
            else:
                angles = rope_angles(grid, self.spec, device, randomness.rope_moves[:, size])
            if randomness.rope_scales is not None:
                angles = angles * randomness.rope_scales[:, size, None, None]
            tables.append(torch.stack([angles.cos(), angles.sin()], dim=2).expand(depth, -1, -1, -1))

        tables_by_block: list[RopeTables | None] = []
        for block in range(depth):
            tables_by_block.append([table[block] for table in tables])
        return tables_by_block
