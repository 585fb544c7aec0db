"""One transformer block over a packed [tokens, D] buffer. `fused` turns on a Triton kernel; see `Block.use_kernels`."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.kernels import onednn
from dinotrain.kernels.attention import Layout, attend_part, join
from dinotrain.kernels.fusing import is_plain
from dinotrain.kernels.gelu import linear_gelu
from dinotrain.kernels.norm import branch_off
from dinotrain.kernels.rope import fused_split_and_rotate, split_and_rotate
from dinotrain.kernels.rope_cpu import pair_channels, split_and_rotate_pairs
from dinotrain.kernels.rows import add_scaled, spread
from dinotrain.models.noise import Branch

Rope = list[Tensor] | None  # per crop size, [tokens in a crop, (cos, sin), head width / 2]


class _Sublayer(nn.Module):
    product: Callable[..., Tensor] = staticmethod(F.linear)

    def linear(self, layer: nn.Linear, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        """`layer(x) * gamma`. Scaling the weights, not the tokens, spares a pass and a tensor kept for backward."""
        if not is_plain(layer, nn.Linear):
            return layer(x) if gamma is None else layer(x) * gamma
        if gamma is None:
            return self.product(x, layer.weight, layer.bias)
        return self.product(x, layer.weight * gamma[:, None], layer.bias * gamma)


class Attention(_Sublayer):
    fused = False
    pairs_channels = False

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.masks_key_bias = spec.qkv_bias == "masked_key"
        self.qkv = nn.Linear(spec.dim, 3 * spec.dim, bias=spec.qkv_bias != "none")
        vars(self.qkv)["holds_key_bias"] = True  # by which it is found within a user's wrapper
        self.proj = nn.Linear(spec.dim, spec.dim)

    def forward(self, x: Tensor, layout: Layout, rope: Rope, gamma: Tensor | None = None) -> Tensor:
        if self.fused and rope is not None:
            qkv, bias = self._qkv(x, leaves_bias_gradient=True)
            calls = fused_split_and_rotate(qkv, bias, layout, rope)
        elif self.pairs_channels and rope is not None and is_plain(self.qkv, nn.Linear):
            calls = split_and_rotate_pairs(self._paired_qkv(x), layout, rope)
        else:
            calls = list(zip(*map(layout.calls, self.project(x, layout, rope)), strict=True))
        attended = [attend_part(q, k, v, layout).flatten(1) for q, k, v in calls]
        if torch.compiler.is_compiling() and is_plain(self.proj, nn.Linear):
            return join([self.linear(self.proj, part, gamma) for part in attended])  # each product writes its own rows
        return self.linear(self.proj, join(attended), gamma)

    def project(self, x: Tensor, layout: Layout, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values."""
        qkv, _ = self._qkv(x)
        q, k, v = qkv.unbind(1) if rope is None else split_and_rotate(qkv, *layout.per_token(rope).unbind(1))
        return q, k, v

    def _qkv(self, x: Tensor, leaves_bias_gradient: bool = False) -> tuple[Tensor, Tensor | None]:
        """[tokens, (q, k, v), heads, width], and the bias if its gradient is left to the caller."""
        left = None
        if is_plain(self.qkv, nn.Linear):
            bias = self._qkv_bias()
            if leaves_bias_gradient and bias is not None:
                left, bias = bias, bias.detach()
            qkv = self.product(x, self.qkv.weight, bias)
        elif self.masks_key_bias:
            layers: list[Any] = [one for one in self.qkv.modules() if getattr(one, "bias", None) is not None]
            bias = next((one for one in layers if hasattr(one, "holds_key_bias")), layers[0]).bias
            qkv = self.qkv(x) + (_without_keys(bias) - bias)
        else:
            qkv = self.qkv(x)
        return qkv.unflatten(1, (3, self.heads, -1)), left

    def _paired_qkv(self, x: Tensor) -> Tensor:
        weight, bias = pair_channels(self.qkv.weight, self.heads), self._qkv_bias()
        bias = None if bias is None else pair_channels(bias, self.heads)
        return self.product(x, weight, bias).unflatten(1, (3, self.heads, -1))

    def _qkv_bias(self) -> Tensor | None:
        return _without_keys(self.qkv.bias) if self.masks_key_bias else self.qkv.bias


class MLP(_Sublayer):
    fused = False

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        if self.fused:
            hidden = linear_gelu(self.up, x)
        elif self.product is onednn.linear and is_plain(self.up, nn.Linear):
            hidden = onednn.linear_gelu(x, self.up.weight, self.up.bias)
        else:
            hidden = F.gelu(self.up(x))
        return self.linear(self.down, hidden, gamma)


class SwiGLU(_Sublayer):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, 2 * hidden)  # the gate's rows, then the value's
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        gate, value = self.linear(self.up, x).chunk(2, dim=-1)
        return self.linear(self.down, F.silu(gate) * value, gamma)


class Block(nn.Module):
    fused = False  # on the class, since a module that a user has pickled may lack it

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.attn = Attention(spec)
        self.norm2 = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.ffn = (MLP if spec.ffn == "mlp" else SwiGLU)(spec.dim, spec.ffn_hidden)
        self.gamma1, self.gamma2 = (
            None if spec.layer_scale is None else nn.Parameter(torch.empty(spec.dim)) for _ in range(2)
        )

    def forward(
        self, x: Tensor, layout: Layout, rope: Rope, branches: tuple[Branch, Branch], wanted: Tensor | None
    ) -> Tensor:
        """Returns the `wanted` rows, or all. `layout` describes the crops that run a branch, which may be fewer."""
        first, second = branches
        x, normed = branch_off(x, self.norm1, first.subset, self.fused)
        x = _add(x, self.attn(normed, layout, rope, self.gamma1), first)
        if wanted is not None:  # tokens meet only in attention, so the others can stop here
            x = x.index_select(0, wanted)
            second = Branch(scale=None if second.scale is None else second.scale.index_select(0, wanted))
        x, normed = branch_off(x, self.norm2, second.subset, self.fused)
        return _add(x, self.ffn(normed, self.gamma2), second)

    def use_kernels(self, names: Collection[str]) -> None:
        self.fused, self.attn.fused = "norm" in names, "rope" in names
        if isinstance(self.ffn, MLP):
            self.ffn.fused = "gelu" in names

    def use_cpu_paths(self, wanted: bool) -> None:
        """They are for eager mode, on a CPU that oneDNN suits."""
        self.attn.pairs_channels = wanted
        self.attn.product = self.ffn.product = onednn.linear if wanted else F.linear

    @torch.no_grad()
    def fold_layer_scale(self) -> None:
        """For plain layers whose weights will not change again."""
        for layer, gamma in ((self.attn.proj, self.gamma1), (self.ffn.down, self.gamma2)):
            if gamma is not None:
                layer.weight.mul_(gamma[:, None])
                layer.bias.mul_(gamma)
        self.gamma1 = self.gamma2 = None


def _without_keys(bias: Tensor) -> Tensor:
    query_bias, key_bias, value_bias = bias.chunk(3)
    return torch.cat([query_bias, torch.zeros_like(key_bias), value_bias])


def _add(x: Tensor, update: Tensor, branch: Branch) -> Tensor:
    if branch.scale is None:
        return x + update
    return add_scaled(x, update if branch.subset is None else spread(update, branch.subset), branch.scale)
