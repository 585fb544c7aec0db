"""A linear layer in float8, with a power-of-two scale for each row of each factor. Its reference is torchao's.

The backward pass needs each factor scaled along its other axis and transposed. The compiler takes five passes and
more for that, and one more to scale each product; our kernels take two.

The backward products do not use fast accumulation, and come in two forms. CUTLASS applies the scales within the
product, but torchao avoids that kernel as slow. cuBLAS takes no scale for each row, so a further pass applies them.
The start-up check times both.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.utils.torch_internals import scaled_mm

FLOAT8, LARGEST, TINY = torch.float8_e4m3fn, 448.0, 1e-12
ALIGNMENT = 16  # of a product's inner size
Scaled = tuple[Tensor, Tensor]  # float8 [rows, inner], and the float32 [rows, 1] that it stands multiplied by


class RowwiseLinear(nn.Linear):
    scales_afterwards = False  # the products of the backward pass

    def forward(self, input: Tensor) -> Tensor:
        return _RowwiseLinear.apply(input, self.weight, self.bias, self.scales_afterwards)


def scale_rows(x: Tensor) -> Scaled:
    """Left to the compiler, which fuses it with whatever makes `x`."""
    ratio = LARGEST / x.abs().amax(1, keepdim=True).double().clamp_min(TINY)
    scale = ratio.float().log2().floor().exp2()
    return (x.float() * scale).clamp(-LARGEST, LARGEST).to(FLOAT8), 1 / scale


def _product(left: Scaled, right: Scaled, dtype: torch.dtype, fast_accumulation: bool = False) -> Tensor:
    """`left @ right.T`."""
    if not left[0].is_cuda:
        return ((left[0].float() * left[1]) @ (right[0].float() * right[1]).T).to(dtype)
    return scaled_mm(left[0], right[0].T, left[1], right[1].t(), out_dtype=dtype, use_fast_accum=fast_accumulation)


def _product_scaled_afterwards(left: Scaled, right: Scaled, dtype: torch.dtype) -> Tensor:
    """The scales are powers of two, so rounding before them loses nothing."""
    one = left[1].new_ones(())
    unscaled = _product((left[0], one), (right[0], one), dtype)
    return (unscaled * left[1] * right[1].T).to(dtype)


class _RowwiseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scales_afterwards: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        ctx.scales_afterwards = scales_afterwards
        y = _product(scale_rows(x), scale_rows(weight), x.dtype, fast_accumulation=True)
        return y if bias is None else y + bias

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        columns, column_scales, rows, row_scales, total = _scale(grads[0], True)
        product = _product_scaled_afterwards if ctx.scales_afterwards else _product
        x_grad = product((rows, row_scales), _scale(weight, False)[:2], x.dtype)
        weight_grad = product((columns, column_scales), _scale(x, False)[:2], weight.dtype)
        return x_grad, weight_grad, total if ctx.has_bias else None, None


@torch.library.custom_op("dinotrain::float8_scale", mutates_args=())
def _scale(x: Tensor, is_gradient: bool) -> list[Tensor]:
    """`scale_rows(x.T)`, padded with zeros; for a gradient also `scale_rows(x)` and `x.sum(0)`."""
    from dinotrain.kernels import float8_triton

    return float8_triton.scale(x, *_allocate(x, is_gradient))


@_scale.register_fake
def _allocate(x: Tensor, is_gradient: bool) -> list[Tensor]:
    rows, width = x.shape
    shapes = [(width, rows + -rows % ALIGNMENT), (rows, width)][: 1 + is_gradient]
    scaled = [(x.new_empty(shape, dtype=FLOAT8), x.new_empty(shape[0], 1, dtype=torch.float32)) for shape in shapes]
    return [tensor for pair in scaled for tensor in pair] + [x.new_empty(width)] * is_gradient
