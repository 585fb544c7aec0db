"""A matrix product that adds its result to a tensor within its own kernel."""

import torch
from torch import Tensor


@torch.library.custom_op("dinotrain::addmm_", mutates_args=("x",))
def add_product_(x: Tensor, hidden: Tensor, weight: Tensor) -> None:
    """Add `hidden @ weight.T` to `x`. It has no gradient.

    This is an operator of its own because the compiler would turn `x.addmm_` into a copy and a product.
    """
    torch.addmm(x, hidden, weight.T, out=x)
