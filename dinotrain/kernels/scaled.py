"""Float8 matrices with a power-of-two scale for each row, and their products."""

from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.utils.torch_internals import scaled_mm

FLOAT8 = torch.float8_e4m3fn
LARGEST = 448.0  # the largest value of that type
TINY = 1e-12  # keeps the scale of an all-zero row finite
ALIGNMENT = 16  # A product's inner size must be a multiple of this.
Scaled = tuple[Tensor, Tensor]  # float8 values [rows, inner], and the float32 factors [rows, 1] that restore them


class CastGradient(NamedTuple):
    """The gradient [tokens, width] of a linear layer's output, in the forms that the layer's backward pass needs.

    A kernel that has a second matrix at hand may append that matrix's columns to `columns`, or its sums to `sums`.
    """

    row_values: Tensor
    row_scales: Tensor
    column_values: Tensor
    column_scales: Tensor
    sums: Tensor  # over the tokens, which is the gradient of the bias

    @classmethod
    def empty(cls, like: Tensor, tokens: int, width: int, more_columns: int = 0, more_sums: int = 0) -> "CastGradient":
        rows = empty_scaled(like, tokens, width)
        columns = empty_transposed(like, tokens, width + more_columns)
        return cls(*rows, *columns, like.new_empty(width + more_sums))

    @property
    def rows(self) -> Scaled:
        """For the gradient of the layer's input."""
        return self.row_values, self.row_scales

    @property
    def columns(self) -> Scaled:
        """The transpose, for the gradient of the layer's weight."""
        width = self.row_values.shape[1]
        return self.column_values[:width], self.column_scales[:width]

    @property
    def appended_columns(self) -> Scaled:
        width = self.row_values.shape[1]
        return self.column_values[width:], self.column_scales[width:]


def empty_scaled(like: Tensor, rows: int, inner: int) -> Scaled:
    return like.new_empty(rows, inner, dtype=FLOAT8), like.new_empty(rows, 1, dtype=torch.float32)


def empty_transposed(like: Tensor, height: int, width: int) -> Scaled:
    """Room for the transpose of a [height, width] matrix, whose rows are padded to the alignment."""
    return empty_scaled(like, width, height + -height % ALIGNMENT)


def scale_rows(x: Tensor) -> Scaled:
    """Scale each row and cast it. This needs no kernel, since the compiler fuses it with whatever computes `x`."""
    ratio = LARGEST / x.abs().amax(1, keepdim=True).double().clamp_min(TINY)
    scale = ratio.float().log2().floor().exp2()
    return (x.float() * scale).clamp(-LARGEST, LARGEST).to(FLOAT8), 1 / scale


def forward_product(x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute `x @ weight.T + bias`."""
    return _product(x, weight, dtype, bias, fast_accumulation=True)


def backward_product(left: Scaled, right: Scaled, dtype: torch.dtype, scales_afterwards: bool) -> Tensor:
    """Compute `left @ right.T` without fast accumulation.

    The kernel that applies a scale for each row can be slow in this mode. With `scales_afterwards`, cuBLAS multiplies
    the bare values and a further pass applies the scales. They are powers of two, so the result is the same.
    """
    if not scales_afterwards:
        return _product(left, right, dtype)
    left_values, left_scales = left
    right_values, right_scales = right
    unit_scale = left_scales.new_ones(())
    unscaled = _product((left_values, unit_scale), (right_values, unit_scale), dtype)
    return (unscaled * left_scales * right_scales.T).to(dtype)


def _product(
    left: Scaled, right: Scaled, dtype: torch.dtype, bias: Tensor | None = None, fast_accumulation: bool = False
) -> Tensor:
    """A CPU emulates the product in float32."""
    left_values, left_scales = left
    right_values, right_scales = right
    if not left_values.is_cuda:
        product = (left_values.float() * left_scales) @ (right_values.float() * right_scales).T
        return (product if bias is None else product + bias).to(dtype)
    return scaled_mm(
        left_values,
        right_values.T,
        left_scales,
        right_scales.t(),
        bias,
        out_dtype=dtype,
        use_fast_accum=fast_accumulation,
    )
