"""The pre-norm transformer block of a Vision Transformer.

    x = x + drop_path(gamma1 * attention(norm1(x)))
    x = x + drop_path(gamma2 * feed_forward(norm2(x)))

Training cuts each image into several crops of different sizes. To run them as one batch, the tokens of all crops are
concatenated into a single [tokens, dim] matrix, with no batch axis. A `Packing` records which rows belong to which
crop, so that a token attends only to the tokens of its own crop.

These modules are the plain reference. `dinotrain/kernels/fused_block.py` has subclasses that compute the same faster.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.models.drop_path import DropPath
from dinotrain.models.key_bias import mark_as_original, subtract_key_bias
from dinotrain.models.packing import Packing
from dinotrain.models.positions import RopeTables, apply_rope


class Block(nn.Module):
    """Self-attention and then a feed-forward network, each as a residual branch. `spec` is the model's settings."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.attn = Attention(spec)
        self.norm2 = nn.LayerNorm(spec.dim, spec.norm_eps)
        ffn_class = MLP if spec.ffn == "mlp" else SwiGLU
        self.ffn = ffn_class(spec.dim, spec.ffn_hidden)

        # LayerScale multiplies each channel of a branch's output by a learned factor. `spec.layer_scale` is the
        # factors' initial value, which `models/initial.py` fills in, or None for a model without LayerScale.
        self.gamma1: nn.Parameter | None = None
        self.gamma2: nn.Parameter | None = None
        if spec.layer_scale is not None:
            self.gamma1 = nn.Parameter(torch.empty(spec.dim))
            self.gamma2 = nn.Parameter(torch.empty(spec.dim))

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        rope: RopeTables | None,
        drop_paths: tuple[DropPath, DropPath],
        output_rows: Tensor | None,
    ) -> Tensor:
        """Transform the tokens `x`, of shape [tokens, dim].

        Args:
            packing: Which rows of attention's input belong to which crop. That input is what `select` returns (see
                `drop_paths`). The number and the sizes of its crops do not change from block to block, so all blocks
                share one `packing`.
            rope: The cosines and sines of the rotary position embedding (RoPE), or None if the model does not use it.
                There is one table for each crop size, with a row for each token of such a crop. The rows of tokens
                that are not patches, such as the CLS token, rotate by 0.
            drop_paths: The stochastic depth of the attention branch and of the feed-forward branch. The caller has
                already drawn which crops each branch drops; in evaluation, it drops none. `select` returns the rows on
                which the branch is computed. `add` divides the output of the kept crops by the probability of being
                kept, and adds it to their rows of `x`. With the setting `drop_path_kind="subset"`, every branch keeps
                a fixed share of the crops, and `select` returns only those, to save work. Otherwise `select` returns
                all crops, and `add` ignores the dropped ones.
            output_rows: The indices of the rows to return, or None for all. The last block uses it to skip the
                feed-forward network for tokens whose features the caller does not need.
        """
        attn_drop_path, ffn_drop_path = drop_paths

        normed = self.norm1(attn_drop_path.select(x))
        x = attn_drop_path.add(x, self.attn(normed, packing, rope, self.gamma1))

        if output_rows is not None:  # Tokens interact only in attention, so the other rows are no longer needed.
            x = x.index_select(0, output_rows)
            ffn_drop_path = ffn_drop_path.restrict_to_rows(output_rows)  # the same draw, for the shorter `x`

        normed = self.norm2(ffn_drop_path.select(x))
        return ffn_drop_path.add(x, self.ffn(normed, self.gamma2))


class Attention(nn.Module):
    """Multi-head self-attention within each crop."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = nn.Linear(spec.dim, 3 * spec.dim, bias=spec.qkv_bias != "none")
        self.proj = nn.Linear(spec.dim, spec.dim)

        # `spec.qkv_bias` is "full", "none", or DINOv3's "masked_key": the layer has a bias for the queries, the keys
        # and the values, but the keys' third of it counts as zero.
        self.masks_key_bias = spec.qkv_bias == "masked_key"
        # A user may later replace `self.qkv` by a module, such as LoRA, that contains this layer and further ones. Only
        # this layer's key bias must then count as zero, so the layer gets a flag by which `subtract_key_bias` finds it.
        mark_as_original(self.qkv)

    def forward(self, x: Tensor, packing: Packing, rope: RopeTables | None, gamma: Tensor | None = None) -> Tensor:
        queries, keys, values = self.queries_keys_values(x, packing, rope)
        attended = packing.attend(queries, keys, values)  # scaled dot-product attention, crop by crop
        return apply_layer_scale(self.proj(attended.flatten(1)), gamma)

    def queries_keys_values(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> tuple[Tensor, ...]:
        """Each of the three has the shape [tokens, heads, dim / heads]."""
        queries, keys, values = self._apply_qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        if rope is not None:
            cos_and_sin = packing.repeat_for_crops(rope)  # [tokens, 2, dim / heads / 2]
            cos, sin = cos_and_sin.unbind(1)
            queries = apply_rope(queries, cos, sin)
            keys = apply_rope(keys, cos, sin)
        return queries, keys, values

    def _apply_qkv(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)
        if self.masks_key_bias:
            qkv = subtract_key_bias(qkv, self.qkv)
        return qkv


class MLP(nn.Module):
    """The standard feed-forward network: linear, GELU, linear."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        return apply_layer_scale(self.down(F.gelu(self.up(x))), gamma)


class SwiGLU(nn.Module):
    """The gated feed-forward network of Shazeer (2020). One linear layer computes both the gate and the value."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, 2 * hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return apply_layer_scale(self.down(F.silu(gate) * value), gamma)


def apply_layer_scale(output: Tensor, gamma: Tensor | None) -> Tensor:
    """Each branch calls this itself, so that its faster subclass can scale the last layer's weights instead."""
    return output if gamma is None else output * gamma
