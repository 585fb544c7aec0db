"""The operators of the float8 path in plain PyTorch, with the same rounding as their Triton kernels.

Triton's interpreter is too slow to train with. The tests hold each kernel to its function here.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.kernels.fused_block import swiglu
from dinotrain.kernels.scaled import ALIGNMENT, Scaled, scale_rows
from dinotrain.models.packing import concat_rows
from dinotrain.models.positions import apply_rope


def install() -> None:
    """Make the operators run these functions on a CPU, for the rest of the process."""
    import dinotrain.kernels.float8_branches  # noqa: F401 - defines the operators

    for name, function in OPERATORS.items():
        torch.library.register_kernel(f"dinotrain::{name}", "cpu", function)


def _scale_columns(x: Tensor) -> Scaled:
    return scale_rows(F.pad(x, (0, 0, 0, -len(x) % ALIGNMENT)).T.contiguous())


def _cast(grad: Tensor, dtype: torch.dtype, more_columns: Tensor | None = None) -> list[Tensor]:
    columns = grad if more_columns is None else torch.cat([grad, more_columns], dim=1)
    return [*scale_rows(grad), *_scale_columns(columns), grad.sum(0).to(dtype)]


def _gradient(grad: Tensor) -> list[Tensor]:
    return _cast(grad.float().contiguous(), grad.dtype)


def _transpose(all_values: list[Tensor], all_scales: list[Tensor], after: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []
    for values, scales in zip(all_values, all_scales, strict=True):
        outputs += _scale_columns(values.float() * scales)
    return outputs


def _activation_backward(grad: Tensor, x: Tensor) -> list[Tensor]:
    inputs = x.float()
    if x.shape == grad.shape:
        return _cast(torch.ops.aten.gelu_backward(grad.float(), inputs), x.dtype, F.gelu(inputs))
    gate, value = inputs.chunk(2, dim=1)
    gate_grad = torch.ops.aten.silu_backward(grad * value, gate)
    return _cast(torch.cat([gate_grad, grad * F.silu(gate)], dim=1), x.dtype, swiglu(inputs))


def _residual_backward(
    stream_grad: Tensor, rows: Tensor | None, scale: Tensor | None, gamma: Tensor | None, update: Tensor | None
) -> list[Tensor]:
    grad = stream_grad.float().contiguous()
    if scale is not None:
        grad = grad * scale
    if rows is not None:
        grad = grad[rows]
    if gamma is None or update is None:
        return _cast(grad, stream_grad.dtype)
    *factors, bias_grad = _cast(grad * gamma, stream_grad.dtype)
    gamma_grad = (grad * update).sum(0).to(stream_grad.dtype)
    return [*factors, torch.cat([bias_grad, gamma_grad])]


def _rope_forward(qkv: Tensor, tables: list[Tensor], crops: list[int]) -> Tensor:
    repeated = [table.repeat(count, 1, 1) for table, count in zip(tables, crops, strict=True)]
    cos, sin = concat_rows(repeated).unbind(1)
    return torch.stack([apply_rope(qkv[:, part], cos, sin) for part in range(2)], dim=1)


def _rope_backward(grads: list[Tensor], tables: list[Tensor]) -> list[Tensor]:
    parts = []
    for size, table in enumerate(tables):
        q, k, v = (grad.flatten(0, 1).float() for grad in grads[3 * size : 3 * size + 3])
        cos, sin = table.repeat(len(q) // len(table), 1, 1).unbind(1)
        parts.append(torch.stack([apply_rope(q, cos, -sin), apply_rope(k, cos, -sin), v], dim=1).flatten(1))
    return _cast(concat_rows(parts), grads[0].dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "float8_gradient": _gradient,
    "float8_transpose": _transpose,
    "float8_activation_backward": _activation_backward,
    "float8_residual_backward": _residual_backward,
    "float8_rope_backward": _rope_backward,
    "rope_forward": _rope_forward,
}
