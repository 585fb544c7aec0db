"""Crops of several sizes in one [tokens, ...] tensor, so that norms and linear layers run once for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Groups = tuple[tuple[int, int], ...]  # (number of crops, tokens in each) for every crop size, in the order of the rows


@dataclass(frozen=True, eq=False)
class Packing:
    """Says which rows of a packed tensor belong to which crop, and computes attention within each crop.

    This class uses PyTorch's `scaled_dot_product_attention`. `kernels/attention.py` adds the other back ends.
    """

    groups: Groups

    @property
    def attends_in_one_call(self) -> bool:
        """Whether attention takes all crop sizes in one call. Otherwise there is one call for each size."""
        return False

    def split(self, packed: Tensor) -> list[Tensor]:
        """View [tokens, ...] as one [crops, tokens in each, ...] tensor for each crop size."""
        if len(self.groups) == 1:
            return [packed.unflatten(0, self.groups[0])]
        parts = packed.split([crops * tokens for crops, tokens in self.groups])
        return [part.unflatten(0, group) for part, group in zip(parts, self.groups, strict=True)]

    def repeat_for_crops(self, tables: Sequence[Tensor]) -> Tensor:
        """Repeat each crop size's [tokens in a crop, ...] table for all its crops, which gives [tokens, ...]."""
        return pack_tokens(
            [table.expand(crops, *table.shape) for table, (crops, _) in zip(tables, self.groups, strict=True)]
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each token attends to the tokens of its crop. The inputs and the result are [tokens, heads, head width]."""
        return concat_rows([self.attend_call(*arguments) for arguments in self.split_into_calls(q, k, v)])

    def split_into_calls(self, q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, ...]]:
        """Return the queries, keys and values for each `attend_call`."""
        if self.attends_in_one_call:
            return [(q, k, v)]
        return list(zip(self.split(q), self.split(k), self.split(v), strict=True))

    def attend_call(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Compute attention for one entry of `split_into_calls`. The result is [tokens, heads, head width]."""
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return attended.transpose(1, 2).flatten(0, 1)


def pack_tokens(parts: Sequence[Tensor]) -> Tensor:
    """The inverse of `Packing.split`."""
    return concat_rows([part.flatten(0, 1) for part in parts])


def concat_rows(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, except that a single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
