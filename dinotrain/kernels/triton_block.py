"""Subclasses of the modules in `fused_block.py` that add Triton kernels. `fuse.py` chooses among them."""

from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.kernels import float8_branches
from dinotrain.kernels.addmm import add_product_
from dinotrain.kernels.float8 import RowwiseLinear
from dinotrain.kernels.fused_block import AttentionCalls, FusedAttention, FusedBlock, FusedMLP, scale_layer
from dinotrain.kernels.gelu import linear_gelu
from dinotrain.kernels.norm import add_and_norm, select_and_norm
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.kernels.rope import fused_split_and_rotate
from dinotrain.kernels.rows import add_update
from dinotrain.models.block import apply_layer_scale
from dinotrain.models.drop_path import DropPath
from dinotrain.models.packing import Packing, concat_rows
from dinotrain.models.positions import RopeTables


class TritonRopeAttention(FusedAttention):
    """Applies RoPE in a kernel whose backward pass also sums the gradient of the qkv bias."""

    def _attention_calls(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> AttentionCalls:
        if rope is None:
            return super()._attention_calls(x, packing, rope)
        if is_plain(self.qkv, RowwiseLinear):
            return float8_branches.qkv_and_rope(x, self.qkv, self._qkv_bias(), self.heads, packing, rope)
        if is_plain(self.qkv, nn.Linear):
            bias = self._qkv_bias()
            qkv = self._linear(x, self.qkv.weight, None if bias is None else bias.detach())
        else:
            bias = None  # Autograd takes the bias's gradient through the layer.
            qkv = self._apply_qkv(x)
        return fused_split_and_rotate(self._split_heads(qkv), bias, packing, rope)


class TritonGeluMLP(FusedMLP):
    """Takes GELU's gradient and sums it for the bias in one kernel."""

    def hidden(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and is_plain(self.up, nn.Linear) and self.up.bias is not None:
            return linear_gelu(self.up, x)
        return super().hidden(x)


class TritonNormBlock(FusedBlock):
    """Saves passes over the residual stream, by fusing the norms and the additions with their neighbours."""

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        rope: RopeTables | None,
        drop_paths: tuple[DropPath, DropPath],
        output_rows: Tensor | None,
    ) -> Tensor:
        if output_rows is None and self._has_plain_branches():
            drops = drop_paths[0].scale is not None
            if torch.is_grad_enabled() and drops:
                return self._forward_with_drop_path(x, packing, rope, drop_paths)
            if not torch.is_grad_enabled() and not drops:
                return self._forward_without_gradients(x, packing, rope)
        return super().forward(x, packing, rope, drop_paths, output_rows)

    def _has_plain_branches(self) -> bool:
        if self.linear_type is not nn.Linear or not (self._has_plain_attention() and self._has_plain_ffn()):
            return False
        return _has_kernel(self.norm2) and self.attn.proj.bias is not None and self.ffn.down.bias is not None

    def _begin_branch(self, x: Tensor, norm: nn.Module, drop_path: DropPath) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and _has_kernel(norm):
            # The compiler never writes the stream between the two branches to memory.
            return select_and_norm(x, norm, drop_path.kept, saves_stream=norm is self.norm1)
        return super()._begin_branch(x, norm, drop_path)

    def _forward_without_gradients(self, x: Tensor, packing: Packing, rope: RopeTables | None) -> Tensor:
        x = x + apply_layer_scale(self.attn(self.norm1(x), packing, rope), self.gamma1)
        hidden = self.ffn.hidden(self.norm2(x))
        weight, bias = scale_layer(self.ffn.down, self.gamma2)
        output = x + bias  # The compiler writes this in the norm's kernel.
        add_product_(output, hidden, weight)
        return output

    def _forward_with_drop_path(
        self, x: Tensor, packing: Packing, rope: RopeTables | None, drop_paths: tuple[DropPath, DropPath]
    ) -> Tensor:
        attn_drop_path, ffn_drop_path = drop_paths
        proj_weight, proj_bias = scale_layer(self.attn.proj, self.gamma1)
        down_weight, down_bias = scale_layer(self.ffn.down, self.gamma2)

        x, normed = self._begin_branch(x, self.norm1, attn_drop_path)
        update = concat_rows([F.linear(part, proj_weight) for part in self.attn.attend(normed, packing, rope)])
        x, normed = add_and_norm(x, update, self.norm2, (proj_bias, down_bias), drop_paths)
        update = F.linear(self.ffn.hidden(normed), down_weight, down_bias.detach())
        return add_update(x, update, ffn_drop_path)


class Float8Block(FusedBlock):
    """Lets the kernels that compute gradients write them in float8."""

    linear_type = RowwiseLinear

    def _add_attention(
        self, x: Tensor, normed: Tensor, packing: Packing, rope: RopeTables | None, drop_path: DropPath
    ) -> Tensor:
        if not self._has_plain_attention():
            return super()._add_attention(x, normed, packing, rope, drop_path)
        return self._add_projection(x, concat_rows(self.attn.attend(normed, packing, rope)), drop_path)

    def _add_projection(self, x: Tensor, attended: Tensor, drop_path: DropPath) -> Tensor:
        return float8_branches.add_projection(x, attended, self.attn.proj, self.gamma1, drop_path)

    def _add_ffn(self, x: Tensor, normed: Tensor, drop_path: DropPath) -> Tensor:
        if not (self._has_plain_ffn() and is_plain(self.ffn.up, RowwiseLinear)):
            return super()._add_ffn(x, normed, drop_path)
        return float8_branches.add_feed_forward(x, normed, self.ffn.up, self.ffn.down, self.gamma2, drop_path)


class Float8NormBlock(Float8Block, TritonNormBlock):
    """Has the kernels of both."""


def _has_kernel(norm: nn.Module) -> TypeGuard[nn.LayerNorm]:
    return is_plain(norm, nn.LayerNorm) and norm.bias is not None
