"""One transformer block over a packed [tokens, D] buffer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import ViTSpec
from dinotrain.kernels.attention import Layout, attend
from dinotrain.models.noise import Branch
from dinotrain.models.positions import rotate

Rope = list[Tensor] | None  # per crop size, [tokens in a crop, (cos, sin), head width / 2]


class Attention(nn.Module):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.masks_key_bias = spec.qkv_bias == "masked_key"
        self.qkv = nn.Linear(spec.dim, 3 * spec.dim, bias=spec.qkv_bias != "none")
        self.proj = nn.Linear(spec.dim, spec.dim)

    def forward(self, x: Tensor, layout: Layout, rope: Rope) -> Tensor:
        bias: Tensor = self.qkv.bias
        if self.masks_key_bias:
            query_bias, key_bias, value_bias = bias.chunk(3)
            bias = torch.cat([query_bias, torch.zeros_like(key_bias), value_bias])
        q, k, v = F.linear(x, self.qkv.weight, bias).unflatten(1, (3, self.heads, -1)).unbind(1)
        if rope is not None:
            cos, sin = layout.per_token(rope).unbind(1)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        return self.proj(attend(q, k, v, layout).flatten(1))


class MLP(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, 2 * hidden)  # the gate's rows, then the value's
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.attn = Attention(spec)
        self.norm2 = nn.LayerNorm(spec.dim, spec.norm_eps)
        self.ffn = (MLP if spec.ffn == "mlp" else SwiGLU)(spec.dim, spec.ffn_hidden)
        self.gamma1, self.gamma2 = (
            None if spec.layer_scale is None else nn.Parameter(torch.empty(spec.dim)) for _ in range(2)
        )

    def forward(self, x: Tensor, layout: Layout, rope: Rope, branches: tuple[Branch, Branch]) -> Tensor:
        """`layout` describes the crops that run a branch: under stochastic depth, fewer than `x` holds."""
        first, second = branches
        x = _add(x, self.attn(self.norm1(_take(x, first)), layout, rope), self.gamma1, first)
        return _add(x, self.ffn(self.norm2(_take(x, second))), self.gamma2, second)


def _take(x: Tensor, branch: Branch) -> Tensor:
    return x if branch.rows is None else x.index_select(0, branch.rows)


def _add(x: Tensor, update: Tensor, gamma: Tensor | None, branch: Branch) -> Tensor:
    if gamma is not None:
        update = update * gamma
    if branch.scale is not None:
        update = (update * branch.scale).to(x.dtype)
    return x + update if branch.rows is None else x.index_add(0, branch.rows, update)
