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

FLOAT8 = torch.float8_e4m3fn
LARGEST = 448.0  # the largest value of that type
TINY = 1e-12  # keeps the scale of an all-zero row finite
ALIGNMENT = 16  # A product's inner size must be a multiple of this.
Scaled = tuple[Tensor, Tensor]  # float8 values [rows, inner], and the float32 factors [rows, 1] that restore them


class RowwiseLinear(nn.Linear):
    scales_afterwards = False  # whether the backward pass uses cuBLAS, and applies the scales after each product

    def forward(self, input: Tensor) -> Tensor:
        return _RowwiseLinear.apply(input, self.weight, self.bias, self.scales_afterwards)


def scale_rows(x: Tensor) -> Scaled:
    """Scale each row and cast it. This needs no kernel, since the compiler fuses it with whatever computes `x`."""
    ratio = LARGEST / x.abs().amax(1, keepdim=True).double().clamp_min(TINY)
    scale = ratio.float().log2().floor().exp2()
    return (x.float() * scale).clamp(-LARGEST, LARGEST).to(FLOAT8), 1 / scale


def _product(left: Scaled, right: Scaled, dtype: torch.dtype, fast_accumulation: bool = False) -> Tensor:
    """Compute `left @ right.T`. A CPU emulates it in float32."""
    left_values, left_scales = left
    right_values, right_scales = right
    if not left_values.is_cuda:
        return ((left_values.float() * left_scales) @ (right_values.float() * right_scales).T).to(dtype)
    return scaled_mm(
        left_values, right_values.T, left_scales, right_scales.t(), out_dtype=dtype, use_fast_accum=fast_accumulation
    )


def _product_scaled_afterwards(left: Scaled, right: Scaled, dtype: torch.dtype) -> Tensor:
    """The scales are powers of two, so rounding before them loses nothing."""
    left_values, left_scales = left
    right_values, right_scales = right
    unit_scale = left_scales.new_ones(())
    unscaled = _product((left_values, unit_scale), (right_values, unit_scale), dtype)
    return (unscaled * left_scales * right_scales.T).to(dtype)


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
        columns, column_scales, rows, row_scales, bias_grad = _scale(grads[0], True)
        product = _product_scaled_afterwards if ctx.scales_afterwards else _product
        x_grad = product((rows, row_scales), _scale(weight, False)[:2], x.dtype)
        weight_grad = product((columns, column_scales), _scale(x, False)[:2], weight.dtype)
        return x_grad, weight_grad, bias_grad if ctx.has_bias else None, None


@torch.library.custom_op("dinotrain::float8_scale", mutates_args=())
def _scale(x: Tensor, is_gradient: bool) -> list[Tensor]:
    """Return `scale_rows(x.T)`, padded with zeros. For a gradient, `scale_rows(x)` and `x.sum(0)` follow."""
    from dinotrain.kernels import float8_triton

    return float8_triton.scale(x, *_allocate(x, is_gradient))


@_scale.register_fake
def _allocate(x: Tensor, is_gradient: bool) -> list[Tensor]:
    rows, width = x.shape
    padded_rows = rows + -rows % ALIGNMENT
    outputs = [x.new_empty(width, padded_rows, dtype=FLOAT8), x.new_empty(width, 1, dtype=torch.float32)]
    if is_gradient:
        outputs.append(x.new_empty(rows, width, dtype=FLOAT8))
        outputs.append(x.new_empty(rows, 1, dtype=torch.float32))
        outputs.append(x.new_empty(width))
    return outputs
