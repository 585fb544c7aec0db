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
    chunk_bytes: int = 32 << 20  # of float32 logits worked on at once
    keep_bytes: int = 0  # of teacher logits kept between passes
    compiled: bool = False
    enabled: bool = True  # False: the plain path
    tiled: bool = False  # for a CPU without the compiler: the work between products takes a few rows at a time

    def slices(self, views: int, rows: int, prototypes: int) -> list[slice]:
        if not self.enabled:
            return [slice(0, rows)]
        most = max(self.chunk_bytes // (4 * views * prototypes), 1)
        if most > 8:
            most -= most % 8  # tensor cores want aligned sizes
        return [slice(first, min(first + most, rows)) for first in range(0, rows, most)]

    def tiles(self, views: int, rows: int, prototypes: int) -> list[slice]:
        """Of one chunk's rows."""
        return cpu_cache.tiles(rows, 4 * views * prototypes) if self.tiled and self.enabled else [slice(0, rows)]


class TeacherLogits:
    """`bottleneck @ prototypes.T` [A, R, K]: computed again for each pass, unless `keep` was called."""

    def __init__(self, bottleneck: Tensor, prototypes: Tensor) -> None:
        self.bottleneck, self.prototypes = bottleneck, prototypes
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
        return self.bottleneck[:, rows] @ self.prototypes.T if self._kept is None else self._kept[:, rows]


class Targets(NamedTuple):
    """Stands for softmax(logits / temperature + bias), which never exists whole."""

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
    """The weighted sum of the rows' cross-entropies, and those [V, R] themselves without gradient."""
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
    wanted = target_probabilities(targets.logits.rows(slice(None)), targets.temperature, targets.bias)
    if pairing is not None:
        wanted = torch.einsum("va,ark->vrk", pairing, wanted)
    entropies = -(wanted * ((bottleneck @ prototypes.T).float() / temperature).log_softmax(-1)).sum(-1)
    return (weights * entropies).sum(), entropies.detach()


def _entropies_and_slope(
    logits: Tensor, teacher_logits: Tensor, temperature: Tensor, bias: Tensor, pairing: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """For one chunk: the cross-entropies, and their gradient with respect to `logits * scale`."""
    wanted = target_probabilities(teacher_logits, temperature, bias)
    if pairing is not None:
        wanted = (pairing[:, :, None, None] * wanted).sum(1)
    log_student = (logits.float() * scale).log_softmax(-1)
    entropies = -(wanted * log_student).sum(-1)
    return entropies, log_student.exp_().sub_(wanted).to(logits.dtype)


def _in_tiles(chunking: Chunking, logits: Tensor, teacher_logits: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """`_entropies_and_slope`, a few rows at a time. The slope takes the place of the logits."""
    entropies = logits.new_empty(logits.shape[:2], dtype=torch.float32)
    for tile in chunking.tiles(*logits.shape):
        entropies[:, tile], logits[:, tile] = _entropies_and_slope(logits[:, tile], teacher_logits[:, tile], *others)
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
        entropies_and_slope: Callable[..., tuple[Tensor, Tensor]] = compiled_if(chunking.compiled, _entropies_and_slope)
        if chunking.tiled:
            entropies_and_slope = partial(_in_tiles, chunking)
        entropies = torch.empty_like(weights, memory_format=torch.contiguous_format)
        bottleneck_grad = torch.empty_like(bottleneck)
        prototypes_grad = None
        # Weights go on the narrow side of each product, which saves a pass over the logits.
        row_scale = weights[..., None] / temperature
        scaled_bottleneck = (bottleneck * row_scale).to(bottleneck.dtype)
        for rows in chunking.slices(bottleneck.shape[0], bottleneck.shape[1], len(prototypes)):
            logits = bottleneck[:, rows].contiguous() @ prototypes.T
            entropies[:, rows], slope = entropies_and_slope(
                logits, targets.logits.rows(rows), targets.temperature, targets.bias, pairing, 1 / temperature
            )
            bottleneck_grad[:, rows] = (slope @ prototypes) * row_scale[:, rows]
            prototypes_grad = _add_product(
                prototypes_grad, slope.flatten(0, 1).T, scaled_bottleneck[:, rows].flatten(0, 1)
            )
        if prototypes_grad is None:  # there were no rows
            prototypes_grad = torch.zeros_like(prototypes)
        ctx.save_for_backward(bottleneck_grad, prototypes_grad.to(prototypes.dtype))
        ctx.mark_non_differentiable(entropies)
        return (weights * entropies).sum(), entropies

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        bottleneck_grad, prototypes_grad = ctx.saved_tensors
        return bottleneck_grad * output_grads[0], prototypes_grad * output_grads[0], None, None, None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in float32, which a lone chunk is spared."""
    if total is None:
        return left @ right
    return total.addmm_(left, right) if left.dtype == torch.float32 else total.float().add_(left @ right)
