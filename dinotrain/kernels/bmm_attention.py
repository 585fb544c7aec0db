"""Attention as batched matrix products, for bf16 on a CPU.

PyTorch's fused CPU kernel multiplies small blocks one by one, far below the rate of oneDNN's batched products. The
scores exist for a few crops at a time, and the backward pass computes them again.
"""

from typing import Any

import torch
from torch import Tensor

from dinotrain.kernels.cpu_cache import tiles
from dinotrain.utils.torch_internals import softmax_backward

MOST_TOKENS = 2048  # in a crop; the memory of its scores grows with their square


def bmm_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All four tensors are [crops, tokens, heads, head width]."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return _operator(q, k, v)
    return _forward(q, k, v)  # the first call of a custom operator imports the compiler, which takes a second


def _forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    attended = q.new_empty(q.shape)
    for crops in _tiles(q):
        queries, keys, values = _by_head(q[crops]), _centred(k[crops]), _by_head(v[crops])
        by_head = _probabilities(queries, keys) @ values
        attended[crops] = by_head.unflatten(0, (-1, q.shape[2])).transpose(1, 2)
    return attended


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q_grad, k_grad, v_grad = _empty_grads(grad, q, k, v)
    for crops in _tiles(q):
        queries, keys, values = _by_head(q[crops]), _centred(k[crops]), _by_head(v[crops])
        grads = _by_head(grad[crops])
        probabilities = _probabilities(queries, keys)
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


def _probabilities(queries: Tensor, keys: Tensor) -> Tensor:
    return _scaled_product(queries, keys).softmax(-1)


def _scaled_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT / √width`, rounded once."""
    product = left.new_empty(len(left), left.shape[1], right.shape[1])
    return product.baddbmm_(left, right.mT, beta=0, alpha=left.shape[-1] ** -0.5)


def _empty_grads(grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In memory they lie head by head."""
    crops, tokens, heads, width = q.shape
    q_grad, k_grad, v_grad = (q.new_empty(crops, heads, tokens, width).transpose(1, 2) for _ in range(3))
    return q_grad, k_grad, v_grad


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


# As operators, they are one step for the compiler and for activation checkpointing.
_operator = torch.library.custom_op("dinotrain::bmm_attention", _forward, mutates_args=())
_operator.register_fake(lambda q, k, v: q.new_empty(q.shape))
_backward_operator = torch.library.custom_op("dinotrain::bmm_attention_backward", _backward, mutates_args=())
_backward_operator.register_fake(_empty_grads)
_operator.register_autograd(lambda ctx, grad: _backward_operator(grad, *ctx.saved_tensors), setup_context=_save_inputs)
