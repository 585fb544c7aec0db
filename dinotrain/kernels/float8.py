"""A linear layer in float8, with a power-of-two scale for each row of each factor. Its reference is torchao's.

The backward pass needs the input and the weight transposed, and scaled along their other axis. It makes both from the
float8 values of the forward pass, so that neither is kept, or all-gathered, in bf16. Scaling by a power of two changes
no digit. The result therefore differs from a cast of the bf16 values only where a value is subnormal in float8, which
is below 2⁻¹³ of the largest one in its row or column.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.kernels.float8_weight import Float8Weight
from dinotrain.kernels.scaled import (
    CastGradient,
    Scaled,
    backward_product,
    empty_transposed,
    forward_product,
    scale_rows,
)

FLOAT8_KERNELS = ("float8", "float8_cublas")  # Both use our layers. The second also changes the backward products.


class RowwiseLinear(nn.Linear):
    scales_afterwards = False  # see `backward_product`

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)  # A ConvNeXt's layers get more than two dimensions.
        output = _RowwiseLinear.apply(rows, self.weight, self.bias, self.scales_afterwards)
        return output.reshape(*input.shape[:-1], self.out_features)


def uses_float8_kernels(kernels: Collection[str]) -> bool:
    return any(name in kernels for name in FLOAT8_KERNELS)


def scale_weight(weight: Tensor) -> Scaled:
    """Cast the weight, unless FSDP has all-gathered it in float8."""
    if isinstance(weight, Float8Weight):
        return weight.row_values, weight.row_scales
    return scale_rows(weight)


def transposed(matrices: Sequence[Scaled], after: Tensor) -> list[Scaled]:
    """Return `scale_rows(matrix.T)` for each matrix, padded with zeros to the alignment.

    `after` is any gradient, and is not read. Without it, the compiler may move this work to the forward pass, and keep
    the transposed weights of all blocks in memory.
    """
    outputs = _transpose([values for values, _ in matrices], [scales for _, scales in matrices], after)
    return list(zip(outputs[::2], outputs[1::2], strict=True))


def linear_backward(grad: CastGradient, x: Scaled, weight: Scaled, scales_afterwards: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of a layer's input and weight."""
    x_columns, weight_columns = transposed([x, weight], after=grad.row_scales)
    x_grad = backward_product(grad.rows, weight_columns, grad.sums.dtype, scales_afterwards)
    weight_grad = backward_product(grad.columns, x_columns, grad.sums.dtype, scales_afterwards)
    return x_grad, weight_grad


class _RowwiseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scales_afterwards: bool) -> Tensor:
        scaled_x = scale_rows(x)
        scaled_weight = scale_weight(weight)
        ctx.save_for_backward(*scaled_x, *scaled_weight)
        ctx.has_bias = bias is not None
        ctx.scales_afterwards = scales_afterwards
        return forward_product(scaled_x, scaled_weight, bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        saved = ctx.saved_tensors
        grad = CastGradient(*_cast_gradient(grads[0]))
        x_grad, weight_grad = linear_backward(grad, saved[:2], saved[2:], ctx.scales_afterwards)
        return x_grad, weight_grad, grad.sums if ctx.has_bias else None, None


@torch.library.custom_op("dinotrain::float8_gradient", mutates_args=())
def _cast_gradient(grad: Tensor) -> list[Tensor]:
    from dinotrain.kernels import float8_triton

    return float8_triton.cast_gradient(grad, _empty_gradient(grad))


@_cast_gradient.register_fake
def _empty_gradient(grad: Tensor) -> list[Tensor]:
    return list(CastGradient.empty(grad, *grad.shape))


@torch.library.custom_op("dinotrain::float8_transpose", mutates_args=())
def _transpose(all_values: list[Tensor], all_scales: list[Tensor], after: Tensor) -> list[Tensor]:
    from dinotrain.kernels import float8_triton

    return float8_triton.transpose(all_values, all_scales)


@_transpose.register_fake
def _(all_values: list[Tensor], all_scales: list[Tensor], after: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []
    for values in all_values:
        outputs += empty_transposed(values, *values.shape)
    return outputs
