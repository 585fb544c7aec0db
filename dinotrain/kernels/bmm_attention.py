"""Attention as batched matrix products, for bf16 on a CPU.

PyTorch's fused CPU kernel multiplies small blocks one by one, far below the rate of oneDNN's batched products. The
scores exist for a few crops at a time. The backward pass computes them again, unless the crops are short.
"""

from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.cpu_cache import tiles
from dinotrain.utils.torch_internals import softmax_backward

MAX_BMM_TOKENS = 2048  # in a crop, because the scores' memory grows with the square of this
# Up to this many tokens for each channel of a head, the probabilities take about as much memory as q, k and v.
_KEPT_TOKENS_PER_WIDTH = 4
_BF16_VECTOR = 32  # the bf16 values in one of the CPU's vectors


def bmm_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All four tensors are [crops, tokens, heads, head width]."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        keeps = torch.is_grad_enabled() and q.shape[1] <= _KEPT_TOKENS_PER_WIDTH * q.shape[3]
        return _operator(q, k, v, keeps)[0]
    # Bypass the custom operator, whose first call imports the compiler and so takes a second.
    return _forward(q, k, v, keeps=False)[0]


def _forward(q: Tensor, k: Tensor, v: Tensor, keeps: bool) -> tuple[Tensor, Tensor]:
    """Return the result and the probabilities. The probabilities are empty unless `keeps` is set."""
    attended, kept = _empty_outputs(q, k, v, keeps)
    for crops in _tiles(q):
        queries = _by_head(q[crops])
        keys = _centre_keys(k[crops])
        values = _by_head(v[crops])
        probabilities = _probabilities(queries, keys, kept[crops].flatten(0, 1) if keeps else None)
        by_head = probabilities @ values
        attended[crops] = by_head.unflatten(0, (-1, q.shape[2])).transpose(1, 2)
    return attended, kept


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q_grad, k_grad, v_grad = _empty_grads(grad, q, k, v, kept)
    for crops in _tiles(q):
        queries = _by_head(q[crops])
        keys = _centre_keys(k[crops])
        values = _by_head(v[crops])
        grads = _by_head(grad[crops])
        probabilities = kept[crops].flatten(0, 1) if len(kept) else _probabilities(queries, keys)
        score_grads = softmax_backward(_scaled_product(grads, values), probabilities)
        torch.bmm(score_grads, keys, out=_by_head(q_grad[crops]))
        torch.bmm(score_grads.mT, queries, out=_by_head(k_grad[crops]))
        torch.bmm(probabilities.mT, grads, out=_by_head(v_grad[crops]))
    return q_grad, k_grad, v_grad


def _tiles(q: Tensor) -> list[slice]:
    crops, tokens, heads, width = q.shape
    return tiles(crops, heads * tokens * max(tokens, width) * q.element_size())


def _by_head(part: Tensor) -> Tensor:
    """Rearrange to [crops · heads, tokens, head width]. This copies nothing if `part` lies in memory head by head."""
    return part.transpose(1, 2).contiguous().flatten(0, 1)


def _centre_keys(k: Tensor) -> Tensor:
    """Return `_by_head(k)` minus the mean key.

    The softmax ignores an offset that all keys share, but in trained models it makes the scores too large for bf16.
    """
    keys = _by_head(k)
    tokens = keys.shape[1]
    mean = keys.new_full((len(keys), 1, tokens), 1 / tokens) @ keys  # `Tensor.mean` would take several times as long
    return keys - mean


def _probabilities(queries: Tensor, keys: Tensor, out: Tensor | None = None) -> Tensor:
    scores = _scaled_product(queries, keys)
    out = torch.empty_like(scores) if out is None else out
    tokens = scores.shape[-1]
    # In bf16, PyTorch's softmax handles the values after a row's last whole vector one by one. Each of those costs as
    # much as casting 64 values, so with many of them float32 is faster.
    if 64 * (tokens % _BF16_VECTOR) > tokens:
        return out.copy_(scores.softmax(-1, dtype=torch.float32))
    return torch.softmax(scores, -1, out=out)


def _scaled_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT / √width`, rounded once."""
    product = left.new_empty(len(left), left.shape[1], right.shape[1])
    return product.baddbmm_(left, right.mT, beta=0, alpha=left.shape[-1] ** -0.5)


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, keeps: bool) -> tuple[Tensor, Tensor]:
    crops, tokens, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(crops if keeps else 0, heads, tokens, tokens)


def _empty_grads(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the gradients of q, k and v, so that they lie in memory head by head."""
    crops, tokens, heads, width = q.shape
    q_grad, k_grad, v_grad = (q.new_empty(crops, heads, tokens, width).transpose(1, 2) for _ in range(3))
    return q_grad, k_grad, v_grad


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _input_grads(ctx: Any, grad: Tensor, kept_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_backward_operator(grad, *ctx.saved_tensors), None


# As a custom operator, each pass is a single node for the compiler and for activation checkpointing.
_operator = torch.library.custom_op("dinotrain::bmm_attention", _forward, mutates_args=())
_operator.register_fake(_empty_outputs)
_backward_operator = torch.library.custom_op("dinotrain::bmm_attention_backward", _backward, mutates_args=())
_backward_operator.register_fake(_empty_grads)
_operator.register_autograd(_input_grads, setup_context=_save_for_backward)
