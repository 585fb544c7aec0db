"""The Gram matrix of float32 features, on a GPU's tensor cores if TF32 is precise enough for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def similarities(features: Tensor, allow_tf32: bool) -> Tensor:
    """Compute `features @ features.mT`. `allow_tf32` applies only to this product and to that of its gradient."""
    return _InTf32.apply(features) if allow_tf32 else features @ features.mT


@contextmanager
def _tf32_products() -> Iterator[None]:
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


class _InTf32(torch.autograd.Function):
    """PyTorch's TF32 switch is global and is read at each launch, so the backward pass must set it again."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        with _tf32_products():
            return features @ features.mT

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        features = ctx.saved_tensors[0]
        with _tf32_products():
            return (grads[0] + grads[0].mT) @ features
