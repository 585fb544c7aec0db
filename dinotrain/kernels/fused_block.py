"""Faster subclasses of the modules in `models/block.py`, which are their reference. `fuse.py` chooses among them.

    Fused*    use only PyTorch's operators, and suit every device
    Cpu*      are for eager mode on a CPU that oneDNN suits

They read a layer's weights instead of calling the layer. A user may hook or wrap a layer at any time, even after
set-up, so they ask `is_plain` first and otherwise call it.

`load_backbone` returns the Fused* classes, so users' pickles name them. Keep their names and their module.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels import onednn
from dinotrain.kernels.plain_layers import is_plain, is_unhooked
from dinotrain.kernels.rope import split_and_rotate
from dinotrain.kernels.rope_cpu import pair_channels, split_and_rotate_pairs
from dinotrain.kernels.rows import add_update, select_rows
from dinotrain.models.block import MLP, Attention, Block, SwiGLU, apply_layer_scale
from dinotrain.models.drop_path import DropPath
from dinotrain.models.key_bias import zero_key_bias
from dinotrain.models.packing import Packing, concat_rows
from dinotrain.models.positions import RopeTables

AttentionCalls = list[tuple[Tensor, ...]]  # the queries, keys and values for each `Packing.attend_call`


class FusedBlock(Block):
    """Moves drop path's rows by gathers alone, which are deterministic and which the compiler fuses."""

    # A user may have replaced either by a module of another class.
    attn: "FusedAttention"
    ffn: "FusedMLP | FusedSwiGLU"
    linear_type: type[nn.Linear] = nn.Linear  # of the layers that this class can fuse

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        rope: RopeTables | None,
        drop_paths: tuple[DropPath, DropPath],
        output_rows: Tensor | None,
    ) -> Tensor:
        attn_drop_path, ffn_drop_path = drop_paths

        x, normed = self._begin_branch(x, self.norm1, attn_drop_path)
        if output_rows is None:
            x = self._add_attention(x, normed, packing, rope, attn_drop_path)
        else:
            x = self._add_attention_at_rows(x, normed, packing, rope, attn_drop_path, output_rows)
            ffn_drop_path = ffn_drop_path.restrict_to_rows(output_rows)

        x, normed = self._begin_branch(x, self.norm2, ffn_drop_path)
        return self._add_ffn(x, normed, ffn_drop_path)

    def _begin_branch(self, x: Tensor, norm: nn.Module, drop_path: DropPath) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the branch's input."""
        return x, norm(select_rows(x, drop_path))

    def _add_attention(
        self, x: Tensor, normed: Tensor, packing: Packing, rope: RopeTables | None, drop_path: DropPath
    ) -> Tensor:
        return add_update(x, self.attn(normed, packing, rope, self.gamma1), drop_path)

    def _add_attention_at_rows(
        self, x: Tensor, normed: Tensor, packing: Packing, rope: RopeTables | None, drop_path: DropPath, rows: Tensor
    ) -> Tensor:
        """Return those rows of `_add_attention`. If they are few, only they pass through `proj`."""
        if 2 * rows.shape[0] > normed.shape[0] or not self._has_plain_attention():
            return self._add_attention(x, normed, packing, rope, drop_path).index_select(0, rows)
        positions = rows if drop_path.kept is None else drop_path.kept.positions.index_select(0, rows)
        attended = concat_rows(self.attn.attend(normed, packing, rope)).index_select(0, positions)
        return self._add_projection(x.index_select(0, rows), attended, drop_path.restrict_to_rows(rows))

    def _add_projection(self, x: Tensor, attended: Tensor, drop_path: DropPath) -> Tensor:
        return add_update(x, self.attn.apply_layer(self.attn.proj, attended, self.gamma1), drop_path)

    def _add_ffn(self, x: Tensor, normed: Tensor, drop_path: DropPath) -> Tensor:
        return add_update(x, self.ffn(normed, self.gamma2), drop_path)

    def _has_plain_attention(self) -> bool:
        """Whether the block may use the parts of its attention instead of calling it."""
        is_ours = isinstance(self.attn, FusedAttention) and is_unhooked(self.attn)
        return is_ours and is_plain(self.attn.proj, self.linear_type)

    def _has_plain_ffn(self) -> bool:
        is_ours = isinstance(self.ffn, (FusedMLP, FusedSwiGLU)) and is_unhooked(self.ffn)
        return is_ours and is_plain(self.ffn.down, self.linear_type)


def scale_layer(layer: nn.Linear, gamma: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias that compute `layer(x) * gamma`."""
    if gamma is None:
        return layer.weight, layer.bias
    return layer.weight * gamma[:, None], layer.bias * gamma


class _FusedLinears:
    """How the attention and the feed-forward networks compute their linear layers."""

    uses_onednn = False

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.uses_onednn:
            return onednn.linear(x, weight, bias)
        return F.linear(x, weight, bias)

    def apply_layer(self, layer: nn.Linear, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        """Compute `layer(x) * gamma`. Scaling the weights saves a pass over the tokens and a tensor for backward."""
        if not is_plain(layer, nn.Linear):
            return apply_layer_scale(layer(x), gamma)
        return self._linear(x, *scale_layer(layer, gamma))


class FusedAttention(_FusedLinears, Attention):
    def forward(self, x: Tensor, packing: Packing, rope: RopeTables | None, gamma: Tensor | None = None) -> Tensor:
        attended = self.attend(x, packing, rope)
        if torch.compiler.is_compiling() and is_plain(self.proj, nn.Linear):
            # The compiler lets each product write its rows of the result, so this concatenation copies nothing.
            return concat_rows([self.apply_layer(self.proj, part, gamma) for part in attended])
        return self.apply_layer(self.proj, concat_rows(attended), gamma)

    def attend(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> list[Tensor]:
        """Return the input of `proj`, in one part for each call of attention."""
        return [packing.attend_call(q, k, v).flatten(1) for q, k, v in self._attention_calls(x, packing, rope)]

    def queries_keys_values(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> tuple[Tensor, ...]:
        qkv = self._split_heads(self._apply_qkv(x))
        if rope is None:
            return qkv.unbind(1)
        cos, sin = packing.repeat_for_crops(rope).unbind(1)
        return split_and_rotate(qkv, cos, sin)

    def _attention_calls(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> AttentionCalls:
        return packing.split_into_calls(*self.queries_keys_values(x, packing, rope))

    def _apply_qkv(self, x: Tensor) -> Tensor:
        if not is_plain(self.qkv, nn.Linear):
            return super()._apply_qkv(x)
        return self._linear(x, self.qkv.weight, self._qkv_bias())

    def _qkv_bias(self) -> Tensor | None:
        return zero_key_bias(self.qkv.bias) if self.masks_key_bias else self.qkv.bias

    def _split_heads(self, qkv: Tensor) -> Tensor:
        """View [tokens, 3 · dim] as [tokens, (q, k, v), heads, head width]."""
        return qkv.unflatten(1, (3, self.heads, -1))


class CpuAttention(FusedAttention):
    """Applies RoPE as one complex product, for which it reorders the rows of the qkv weights."""

    def _attention_calls(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> AttentionCalls:
        if rope is None or not is_plain(self.qkv, nn.Linear):
            return super()._attention_calls(x, packing, rope)
        weight = pair_channels(self.qkv.weight, self.heads)
        bias = self._qkv_bias()
        if bias is not None:
            bias = pair_channels(bias, self.heads)
        return split_and_rotate_pairs(self._split_heads(self._linear(x, weight, bias)), packing, rope)


class FusedMLP(_FusedLinears, MLP):
    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        return self.apply_layer(self.down, self.hidden(x), gamma)

    def hidden(self, x: Tensor) -> Tensor:
        return F.gelu(self.up(x))


class CpuMLP(FusedMLP):
    """Lets oneDNN apply GELU within the product."""

    def hidden(self, x: Tensor) -> Tensor:
        if is_plain(self.up, nn.Linear):
            return onednn.linear_gelu(x, self.up.weight, self.up.bias)
        return super().hidden(x)


class FusedSwiGLU(_FusedLinears, SwiGLU):
    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        return self.apply_layer(self.down, self.hidden(x), gamma)

    def hidden(self, x: Tensor) -> Tensor:
        return swiglu(self.apply_layer(self.up, x))


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value
