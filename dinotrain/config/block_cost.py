"""The size and the arithmetic of one transformer block.

The size limits, the MFU and the plan's estimates of time and memory all count with these formulas.
"""

from collections.abc import Iterable
from typing import NamedTuple

from dinotrain.config.network import BackboneSpec


class BlockCost(NamedTuple):
    """The cost of one block's forward pass."""

    tokens: float
    linear_flops: float
    attention_flops: float

    @property
    def flops(self) -> float:
        return self.linear_flops + self.attention_flops


def block_cost(spec: BackboneSpec, crops: Iterable[tuple[float, int]]) -> BlockCost:
    """`crops` has one (number of crops, side in pixels) for each crop size."""
    tokens: float = 0
    token_pairs: float = 0
    for count, side in crops:
        length = tokens_per_crop(spec, side)
        tokens += count * length
        token_pairs += count * length**2
    # A multiply-add is 2 FLOPs. Attention has two products: one makes the scores, and one applies them.
    return BlockCost(tokens, 2 * tokens * block_weights(spec), 4 * token_pairs * spec.dim)


def block_weights(spec: BackboneSpec) -> int:
    """The number of weights in a block's four linear layers, without their biases."""
    return spec.dim * (4 * spec.dim + ffn_up_width(spec) + spec.ffn_hidden)


def ffn_up_width(spec: BackboneSpec) -> int:
    """The output width of the feed-forward network's first layer. SwiGLU computes a gate beside each value."""
    return 2 * spec.ffn_hidden if spec.ffn == "swiglu" else spec.ffn_hidden


def tokens_per_crop(spec: BackboneSpec, side: int) -> int:
    return spec.prefix_tokens + (side // spec.patch_size) ** 2


def kept_count(crops: int, drop_rate: float) -> int:
    """How many of these crops run a residual branch when `drop_path_kind` is `subset`."""
    return max(int(crops * (1 - drop_rate)), 1)


def crops_after_drop_path(spec: BackboneSpec, crops: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Reduce each (number of crops, side) to the crops that a student's block computes."""
    if spec.drop_path_kind != "subset":
        return list(crops)
    return [(kept_count(count, spec.drop_path), side) for count, side in crops if count]
