"""Cross-entropy over prototypes, fused with the projection and computed a few rows at a time.

Shapes: V student views and A teacher views of R rows; d is a bottleneck's width, K the number of prototypes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinotrain.kernels import cpu_cache
from dinotrain.kernels.compiled import compiled_if


@dataclass(frozen=True)
class Chunking:
    """How the losses and the targets divide the logits into chunks of rows."""

    chunk_bytes: int = 32 << 20  # the size of one chunk's logits in float32
    keep_bytes: int = 0  # how much of the teacher's logits may be kept between passes
    compiled: bool = False
    enabled: bool = True  # If False, the plain reference computes all logits at once.
    tiled: bool = False  # whether to split each chunk further, so that it fits the cache of a CPU in eager mode

    def slices(self, views: int, rows: int, prototypes: int) -> list[slice]:
        if not self.enabled:
            return [slice(0, rows)]
        chunk_rows = max(self.chunk_bytes // (4 * views * prototypes), 1)
        if chunk_rows > 8:
            chunk_rows -= chunk_rows % 8  # tensor cores want aligned sizes
        return [slice(first, min(first + chunk_rows, rows)) for first in range(0, rows, chunk_rows)]

    def tiles(self, views: int, rows: int, prototypes: int) -> list[slice]:
        """Split the rows of one chunk into tiles."""
        return cpu_cache.tiles(rows, 4 * views * prototypes) if self.tiled and self.enabled else [slice(0, rows)]


class TeacherLogits:
    """The logits `bottleneck @ prototypes.T` [A, R, K]. They are computed for each pass, unless `keep` was called."""

    def __init__(self, bottleneck: Tensor, prototypes: Tensor) -> None:
        self.bottleneck = bottleneck
        self.prototypes = prototypes
        self._kept: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.bottleneck.shape[0], self.bottleneck.shape[1], len(self.prototypes)

    @property
    def nbytes(self) -> int:
        views, rows, prototypes = self.shape
        return views * rows * prototypes * self.bottleneck.element_size()

    def keep(self) -> None:
        self._kept = self.rows(slice(None))

    def rows(self, rows: slice) -> Tensor:
        if self._kept is not None:
            return self._kept[:, rows]
        return self.bottleneck[:, rows] @ self.prototypes.T


class Targets(NamedTuple):
    """The teacher's targets softmax(logits / temperature + bias), which are only ever computed a chunk at a time."""

    logits: TeacherLogits
    temperature: Tensor  # a scalar; as a float, each new value would compile anew
    bias: Tensor  # [K]


def target_probabilities(logits: Tensor, temperature: Tensor, bias: Tensor) -> Tensor:
    return torch.addcdiv(bias, logits, temperature).softmax(-1)  # the bias makes it float32


def cross_entropy(
    bottleneck: Tensor,  # [V, R, d]
    prototypes: Tensor,  # [K, d]
    temperature: float,
    targets: Targets,
    pairing: Tensor | None,  # [V, A]: each student view's mix of teacher views; None pairs them one to one
    weights: Tensor,  # [V, R]
    chunking: Chunking,
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the rows' cross-entropies, and the [V, R] cross-entropies without gradient."""
    if not chunking.enabled:
        return plain_cross_entropy(bottleneck, prototypes, temperature, targets, pairing, weights)
    return _FusedCrossEntropy.apply(bottleneck, prototypes, temperature, targets, pairing, weights, chunking)


def plain_cross_entropy(
    bottleneck: Tensor,
    prototypes: Tensor,
    temperature: float,
    targets: Targets,
    pairing: Tensor | None,
    weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """The reference for `cross_entropy`: whole logits, differentiated by autograd."""
    teacher_probabilities = target_probabilities(targets.logits.rows(slice(None)), targets.temperature, targets.bias)
    if pairing is not None:
        teacher_probabilities = torch.einsum("va,ark->vrk", pairing, teacher_probabilities)
    log_student = ((bottleneck @ prototypes.T).float() / temperature).log_softmax(-1)
    entropies = -(teacher_probabilities * log_student).sum(-1)
    return (weights * entropies).sum(), entropies.detach()


def _entropies_and_grad(
    logits: Tensor, teacher_logits: Tensor, temperature: Tensor, bias: Tensor, pairing: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return one chunk's cross-entropies, and their gradient with respect to `logits * scale`."""
    teacher_probabilities = target_probabilities(teacher_logits, temperature, bias)
    if pairing is not None:
        teacher_probabilities = _mix_views(teacher_probabilities, pairing)
    log_student = (logits.float() * scale).log_softmax(-1)
    entropies = -(teacher_probabilities * log_student).sum(-1)
    return entropies, log_student.exp_().sub_(teacher_probabilities).to(logits.dtype)


def _mix_views(probabilities: Tensor, pairing: Tensor) -> Tensor:
    """Turn [A, R, K] into [V, R, K], view by view. Given a sum over an axis, the compiler would store the result."""
    weights = pairing.T[..., None, None]
    mixed = weights[0] * probabilities[0]
    for view in range(1, len(probabilities)):
        mixed.addcmul_(weights[view], probabilities[view])
    return mixed


def _in_tiles(chunking: Chunking, logits: Tensor, teacher_logits: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Call `_entropies_and_grad` on a few rows at a time. The gradient overwrites `logits`."""
    entropies = logits.new_empty(logits.shape[:2], dtype=torch.float32)
    for tile in chunking.tiles(*logits.shape):
        entropies[:, tile], logits[:, tile] = _entropies_and_grad(logits[:, tile], teacher_logits[:, tile], *others)
    return entropies, logits


class _FusedCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        bottleneck: Tensor,
        prototypes: Tensor,
        temperature: float,
        targets: Targets,
        pairing: Tensor | None,
        weights: Tensor,
        chunking: Chunking,
    ) -> tuple[Tensor, Tensor]:
        entropies_and_grad: Callable[..., tuple[Tensor, Tensor]] = compiled_if(chunking.compiled, _entropies_and_grad)
        if chunking.tiled:
            entropies_and_grad = partial(_in_tiles, chunking)
        entropies = torch.empty_like(weights, memory_format=torch.contiguous_format)
        bottleneck_grad = torch.empty_like(bottleneck)
        prototypes_grad = None
        chunks = chunking.slices(bottleneck.shape[0], bottleneck.shape[1], len(prototypes))
        # A sum in bf16 is rounded once for each chunk. Up to two chunks, a sum in float32 would round no less often.
        sum_dtype = torch.float32 if len(chunks) > 2 else prototypes.dtype
        # Weights go on the narrow side of each product, which saves a pass over the logits.
        row_scale = weights[..., None] / temperature
        scaled_bottleneck = (bottleneck * row_scale).to(bottleneck.dtype)
        for rows in chunks:
            logits = bottleneck[:, rows].contiguous() @ prototypes.T
            entropies[:, rows], logits_grad = entropies_and_grad(
                logits, targets.logits.rows(rows), targets.temperature, targets.bias, pairing, 1 / temperature
            )
            bottleneck_grad[:, rows] = (logits_grad @ prototypes) * row_scale[:, rows]
            prototypes_grad = _add_product(
                prototypes_grad, logits_grad.flatten(0, 1).T, scaled_bottleneck[:, rows].flatten(0, 1), sum_dtype
            )
            del logits, logits_grad  # frees them before the next chunk's are allocated
        if prototypes_grad is None:  # there were no rows
            prototypes_grad = torch.zeros_like(prototypes)
        ctx.save_for_backward(bottleneck_grad, prototypes_grad.to(prototypes.dtype))
        ctx.mark_non_differentiable(entropies)
        return (weights * entropies).sum(), entropies

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        bottleneck_grad, prototypes_grad = ctx.saved_tensors
        return bottleneck_grad * output_grads[0], prototypes_grad * output_grads[0], None, None, None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `total + left @ right` in `dtype`. The first chunk has no `total`."""
    if total is None:
        return (left @ right).to(dtype)
    if left.dtype == dtype:
        return torch.addmm(total, left, right, out=total)
    return total.add_(left @ right)
