"""Attention as batched matrix products, for bf16 on a CPU.

PyTorch's fused CPU kernel multiplies small blocks one by one, far below the rate of oneDNN's batched products. The
scores exist for a few crops at a time. The backward pass computes them again, unless the crops are short.
"""

from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.cpu_cache import tiles
from dinotrain.utils.torch_internals import softmax_backward

MOST_TOKENS = 2048  # in a crop; the memory of its scores grows with their square
_KEPT_TOKENS_PER_WIDTH = 4  # up to there, the probabilities take about as much memory as q, k and v
_BF16_VECTOR = 32


def bmm_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All four tensors are [crops, tokens, heads, head width]."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        keeps = torch.is_grad_enabled() and q.shape[1] <= _KEPT_TOKENS_PER_WIDTH * q.shape[3]
        return _operator(q, k, v, keeps)[0]
    return _forward(q, k, v, False)[0]  # the first call of a custom operator imports the compiler, which takes a second


def _forward(q: Tensor, k: Tensor, v: Tensor, keeps: bool) -> tuple[Tensor, Tensor]:
    """The result, and the probabilities if it `keeps` them."""
    attended, kept = _empty_outputs(q, k, v, keeps)
    for crops in _tiles(q):
        queries, keys, values = _by_head(q[crops]), _centred(k[crops]), _by_head(v[crops])
        probabilities = _probabilities(queries, keys, kept[crops].flatten(0, 1) if keeps else None)
        by_head = probabilities @ values
        attended[crops] = by_head.unflatten(0, (-1, q.shape[2])).transpose(1, 2)
    return attended, kept


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q_grad, k_grad, v_grad = _empty_grads(grad, q, k, v, kept)
    for crops in _tiles(q):
        queries, keys, values = _by_head(q[crops]), _centred(k[crops]), _by_head(v[crops])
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
    """[crops · heads, tokens, head width]; a view, if it lies in memory that way."""
    return part.transpose(1, 2).contiguous().flatten(0, 1)


def _centred(k: Tensor) -> Tensor:
    """By head. The softmax ignores what all keys share, but in trained models that makes scores too large for bf16."""
    keys = _by_head(k)
    tokens = keys.shape[1]
    mean = keys.new_full((len(keys), 1, tokens), 1 / tokens) @ keys  # `mean` would take several times as long
    return keys - mean


def _probabilities(queries: Tensor, keys: Tensor, out: Tensor | None = None) -> Tensor:
    scores = _scaled_product(queries, keys)
    out = torch.empty_like(scores) if out is None else out
    tokens = scores.shape[-1]
    # In bf16, PyTorch takes the values beyond a row's last whole vector one by one, each as slowly as it casts 64.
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
    """In memory they lie head by head."""
    crops, tokens, heads, width = q.shape
    q_grad, k_grad, v_grad = (q.new_empty(crops, heads, tokens, width).transpose(1, 2) for _ in range(3))
    return q_grad, k_grad, v_grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _input_grads(ctx: Any, grad: Tensor, kept_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_backward_operator(grad, *ctx.saved_tensors), None


# As operators, they are one step for the compiler and for activation checkpointing.
_operator = torch.library.custom_op("dinotrain::bmm_attention", _forward, mutates_args=())
_operator.register_fake(_empty_outputs)
_backward_operator = torch.library.custom_op("dinotrain::bmm_attention_backward", _backward, mutates_args=())
_backward_operator.register_fake(_empty_grads)
_operator.register_autograd(_input_grads, setup_context=_save)
