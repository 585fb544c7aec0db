"""Drop path (stochastic depth) on packed tokens: some crops skip a residual branch, and the others are scaled up."""

from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.models.packing import Groups
from dinotrain.models.randomness import ForwardRandomness


class KeptRows(NamedTuple):
    """The rows of the packed tokens that run a branch, indexed in both directions."""

    rows: Tensor  # [kept rows]: the index of each kept row among all tokens, without repeats
    positions: Tensor  # [tokens]: the index of each token among the kept rows; any valid index for a dropped token
    is_kept: Tensor  # bool [tokens, 1]


class DropPath(NamedTuple):
    """The drop path of one residual branch. The default drops nothing."""

    kept: KeptRows | None = None  # None if all rows run the branch, and `scale` alone drops some
    scale: Tensor | None = None  # float32 [tokens, 1]: the factor on the branch's output, which is 0 for a dropped crop

    def select(self, x: Tensor) -> Tensor:
        """Return the rows of `x` that run the branch."""
        return x if self.kept is None else x.index_select(0, self.kept.rows)

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        """Scale `update`, the branch's output for `select(x)`, and add it to those rows of `x`."""
        if self.scale is None:
            return x + update
        scaled = (update * self.select(self.scale)).to(x.dtype)
        return x + scaled if self.kept is None else x.index_add(0, self.kept.rows, scaled)

    def restrict_to_rows(self, rows: Tensor) -> "DropPath":
        """Return the drop path for `x[rows]`. All those rows run the branch, so that its shape is constant."""
        if self.scale is None:
            return DropPath()
        return DropPath(scale=self.scale.index_select(0, rows))


def groups_after_drop_path(randomness: ForwardRandomness, groups: Groups) -> Groups:
    """Count only the crops that run a branch. Their number is the same in every branch."""
    if randomness.kept is None:
        return groups
    return tuple((kept.shape[-1], tokens) for kept, (_, tokens) in zip(randomness.kept, groups, strict=True))


def build_drop_paths(randomness: ForwardRandomness, groups: Groups, depth: int) -> list[tuple[DropPath, DropPath]]:
    """Expand the draws from crops to tokens, and return the two drop paths of each block.

    All blocks are computed together, which takes a few kernel launches instead of a few for each block.
    """
    if randomness.scales is None:
        return [(DropPath(), DropPath())] * depth
    scales_by_size = [
        scale[..., None].expand(-1, -1, -1, tokens).flatten(2)
        for scale, (_, tokens) in zip(randomness.scales, groups, strict=True)
    ]
    scales = torch.cat(scales_by_size, dim=2)[..., None]  # [blocks, 2, tokens, 1]

    kept = None
    if randomness.kept is not None:
        is_kept = scales != 0
        # Counting the kept tokens gives their positions, because the kept crops are in ascending order.
        positions = (is_kept[..., 0].cumsum(2, dtype=torch.int32) - 1).clamp_min_(0)
        kept = KeptRows(_rows_of_crops(randomness.kept, groups), positions, is_kept)

    def drop_path(block: int, branch: int) -> DropPath:
        if kept is None:
            return DropPath(scale=scales[block, branch])
        return DropPath(KeptRows(*(part[block, branch] for part in kept)), scales[block, branch])

    return [(drop_path(block, 0), drop_path(block, 1)) for block in range(depth)]


def _rows_of_crops(kept_crops: list[Tensor], groups: Groups) -> Tensor:
    """Turn each size's [blocks, 2, kept crops] indices of crops into [blocks, 2, kept tokens] indices of rows."""
    parts = []
    first_row = 0
    for kept, (crops, tokens) in zip(kept_crops, groups, strict=True):
        rows = kept[..., None] * tokens + torch.arange(first_row, first_row + tokens, device=kept.device)
        parts.append(rows.flatten(2))
        first_row += crops * tokens
    return torch.cat(parts, dim=2)
