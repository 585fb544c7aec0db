"""Faster subclasses of the modules in `models/block.py`, which are their reference. `fuse.py` chooses among them.

    Fused*    use only PyTorch's operators, and suit every device
    Triton*   add one Triton kernel each
    Cpu*      are for eager mode on a CPU that oneDNN suits

They read a layer's weights instead of calling the layer. A user may hook or wrap a layer at any time, even after
set-up, so they ask `is_plain` first and otherwise call it.

`load_backbone` returns the Fused* classes, so users' pickles name them. Keep their names and their module.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels import onednn
from dinotrain.kernels.gelu import linear_gelu
from dinotrain.kernels.norm import select_and_norm
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.kernels.rope import fused_split_and_rotate, split_and_rotate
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
        x = add_update(x, self.attn(normed, packing, rope, self.gamma1), attn_drop_path)

        if output_rows is not None:
            x = x.index_select(0, output_rows)
            ffn_drop_path = ffn_drop_path.restrict_to_rows(output_rows)

        x, normed = self._begin_branch(x, self.norm2, ffn_drop_path)
        return add_update(x, self.ffn(normed, self.gamma2), ffn_drop_path)

    def _begin_branch(self, x: Tensor, norm: nn.Module, drop_path: DropPath) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the branch's input."""
        return x, norm(select_rows(x, drop_path))


class TritonNormBlock(FusedBlock):
    """Takes LayerNorm's gradient and adds it to the residual stream's in one kernel."""

    def _begin_branch(self, x: Tensor, norm: nn.Module, drop_path: DropPath) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and is_plain(norm, nn.LayerNorm) and norm.bias is not None:
            return select_and_norm(x, norm, drop_path.kept)
        return super()._begin_branch(x, norm, drop_path)


class _FusedLinears:
    """How the attention and the feed-forward networks compute their linear layers."""

    uses_onednn = False

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.uses_onednn:
            return onednn.linear(x, weight, bias)
        return F.linear(x, weight, bias)

    def _apply_layer(self, layer: nn.Linear, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        """Compute `layer(x) * gamma`. Scaling the weights saves a pass over the tokens and a tensor for backward."""
        if not is_plain(layer, nn.Linear):
            return apply_layer_scale(layer(x), gamma)
        if gamma is None:
            return self._linear(x, layer.weight, layer.bias)
        return self._linear(x, layer.weight * gamma[:, None], layer.bias * gamma)


class FusedAttention(_FusedLinears, Attention):
    def forward(self, x: Tensor, packing: Packing, rope: RopeTables | None, gamma: Tensor | None = None) -> Tensor:
        attended = [packing.attend_call(q, k, v).flatten(1) for q, k, v in self._attention_calls(x, packing, rope)]
        if torch.compiler.is_compiling() and is_plain(self.proj, nn.Linear):
            # The compiler lets each product write its rows of the result, so this concatenation copies nothing.
            return concat_rows([self._apply_layer(self.proj, part, gamma) for part in attended])
        return self._apply_layer(self.proj, concat_rows(attended), gamma)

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


class TritonRopeAttention(FusedAttention):
    """Applies RoPE in a kernel whose backward pass also sums the gradient of the qkv bias."""

    def _attention_calls(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> AttentionCalls:
        if rope is None:
            return super()._attention_calls(x, packing, rope)
        if is_plain(self.qkv, nn.Linear):
            bias = self._qkv_bias()
            qkv = self._linear(x, self.qkv.weight, None if bias is None else bias.detach())
        else:
            bias = None  # Autograd takes the bias's gradient through the layer.
            qkv = self._apply_qkv(x)
        return fused_split_and_rotate(self._split_heads(qkv), bias, packing, rope)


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
        return self._apply_layer(self.down, self._hidden(x), gamma)

    def _hidden(self, x: Tensor) -> Tensor:
        return F.gelu(self.up(x))


class TritonGeluMLP(FusedMLP):
    """Takes GELU's gradient and sums it for the bias in one kernel."""

    def _hidden(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and is_plain(self.up, nn.Linear) and self.up.bias is not None:
            return linear_gelu(self.up, x)
        return super()._hidden(x)


class CpuMLP(FusedMLP):
    """Lets oneDNN apply GELU within the product."""

    def _hidden(self, x: Tensor) -> Tensor:
        if is_plain(self.up, nn.Linear):
            return onednn.linear_gelu(x, self.up.weight, self.up.bias)
        return super()._hidden(x)


class FusedSwiGLU(_FusedLinears, SwiGLU):
    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        gate, value = self._apply_layer(self.up, x).chunk(2, dim=-1)
        return self._apply_layer(self.down, F.silu(gate) * value, gamma)
