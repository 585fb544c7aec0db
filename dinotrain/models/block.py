"""One transformer block over a packed [tokens, D] buffer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.kernels.attention import Layout, attend
from dinotrain.kernels.rope import split_and_rotate
from dinotrain.kernels.rows import spread, take
from dinotrain.models.noise import Branch

Rope = list[Tensor] | None  # per crop size, [tokens in a crop, (cos, sin), head width / 2]


class Attention(nn.Module):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.masks_key_bias = spec.qkv_bias == "masked_key"
        self.qkv = nn.Linear(spec.dim, 3 * spec.dim, bias=spec.qkv_bias != "none")
        self.proj = nn.Linear(spec.dim, spec.dim)

    def forward(self, x: Tensor, layout: Layout, rope: Rope, gamma: Tensor | None = None) -> Tensor:
        return _scaled(self.proj, attend(*self.project(x, layout, rope), layout).flatten(1), gamma)

    def project(self, x: Tensor, layout: Layout, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values."""
        if self.masks_key_bias:
            query_bias, key_bias, value_bias = self.qkv.bias.chunk(3)
            qkv = F.linear(x, self.qkv.weight, torch.cat([query_bias, torch.zeros_like(key_bias), value_bias]))
        else:
            qkv = self.qkv(x)
        qkv = qkv.unflatten(1, (3, self.heads, -1))
        q, k, v = qkv.unbind(1) if rope is None else split_and_rotate(qkv, *layout.per_token(rope).unbind(1))
        return q, k, v


class MLP(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        return _scaled(self.down, F.gelu(self.up(x)), gamma)


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, 2 * hidden)  # the gate's rows, then the value's
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return _scaled(self.down, F.silu(gate) * value, gamma)


class Block(nn.Module):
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
        x = _add(x, self.attn(self.norm1(_take(x, first)), layout, rope, self.gamma1), first)
        if wanted is not None:  # tokens meet only in attention, so the others can stop here
            x = x.index_select(0, wanted)
            second = Branch(scale=None if second.scale is None else second.scale.index_select(0, wanted))
        return _add(x, self.ffn(self.norm2(_take(x, second)), self.gamma2), second)


def _scaled(linear: nn.Linear, x: Tensor, gamma: Tensor | None) -> Tensor:
    """`linear(x) * gamma`. Scaling the weights, not the tokens, spares a pass and a tensor kept for backward."""
    if gamma is None:
        return linear(x)
    if type(linear) is not nn.Linear:  # a float8 layer must see its own weights
        return linear(x) * gamma
    return F.linear(x, linear.weight * gamma[:, None], linear.bias * gamma)


def _take(x: Tensor, branch: Branch) -> Tensor:
    return x if branch.subset is None else take(x, branch.subset)


def _add(x: Tensor, update: Tensor, branch: Branch) -> Tensor:
    if branch.scale is None:
        return x + update
    if branch.subset is not None:
        update = spread(update, branch.subset)
    return torch.addcmul(x, update, branch.scale).to(x.dtype)
