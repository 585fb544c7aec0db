"""A weight that FSDP has all-gathered in float8."""

from typing import Any

import torch
from torch import Tensor

from dinotrain.utils.torch_internals import NO_TORCH_FUNCTION, tree_map_only, wrapper_tensor


class Float8Weight(Tensor):
    """Float8 values and their scales, which pose as one bf16 tensor so that they can receive its gradient.

    Our layers read the two parts. Any other operator, as in a user's hook, gets the weight restored to bf16.
    """

    row_values: Tensor
    row_scales: Tensor
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, row_values: Tensor, row_scales: Tensor, dtype: torch.dtype) -> "Float8Weight":
        weight = wrapper_tensor(cls, row_values.shape, dtype, row_values.device)
        weight.row_values = row_values
        weight.row_scales = row_scales
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Float8Weight({list(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["row_values", "row_scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, size: Any, stride: Any) -> "Float8Weight":
        return Float8Weight(parts["row_values"], parts["row_scales"], dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if _views_the_whole(operator, arguments):
            weight = arguments[0]
            return Float8Weight(weight.row_values, weight.row_scales, weight.dtype)
        arguments, keywords = tree_map_only(Float8Weight, _restore, (arguments, keywords or {}))
        return operator(*arguments, **keywords)


def _views_the_whole(operator: Any, arguments: Any) -> bool:
    """FSDP makes its parameter with such operators, and the parameter must stay in float8."""
    if operator is torch.ops.aten.as_strided.default:
        weight, shape, strides, *_ = arguments
        return tuple(shape) == weight.shape and tuple(strides) == weight.stride()
    return operator is torch.ops.aten.detach.default


def _restore(weight: Float8Weight) -> Tensor:
    return (weight.row_values.float() * weight.row_scales).to(weight.dtype)
