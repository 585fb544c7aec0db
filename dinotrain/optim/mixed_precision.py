"""Mixed precision on a single rank, where FSDP would launch four copies for each parameter and shard nothing."""

from functools import partial

import torch
from torch import Tensor, nn

from dinotrain.utils.torch_internals import after_backward, foreach_add_, foreach_copy_, parameter_slots, version_of

_GRADIENT_BYTES = 128 << 20  # bf16 gradients are collected up to this size, and then cast to float32 together


class Bf16Weights:
    """bf16 copies of a network's float32 weights.

    Like the weights that FSDP gathers, the copies replace the float32 weights in the network's modules from the start
    of a forward pass until the end of its backward pass, or until `put_away`. Their gradients are added to those of
    the float32 weights.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        self.weights = dict(network.named_parameters())
        self.copies: dict[str, nn.Parameter] = {}
        self._slots = []  # for each weight, its module's dictionary of parameters and its key there
        for name, weight in self.weights.items():
            copy = nn.Parameter(torch.empty_like(weight, dtype=dtype), weight.requires_grad)
            if copy.requires_grad:
                copy.register_post_accumulate_grad_hook(partial(self._take_gradient, weight))
            self.copies[name] = copy
            module_name, _, key = name.rpartition(".")
            self._slots.append((parameter_slots(network.get_submodule(module_name)), key))

        self.stays_after_backward = False  # set while more micro-batches of the same step follow
        self._is_installed = False
        self._in_backward = False
        self._copied_versions: list[int] = []  # the weights' version counters when the optimizer last wrote the copies
        self._pending: list[tuple[Tensor, Tensor]] = []  # float32 weights, each with the gradient of its copy
        vars(network)["bf16_weights"] = self

    @staticmethod
    def of(network: nn.Module) -> "Bf16Weights | None":
        return vars(network).get("bf16_weights")

    @torch.no_grad()
    def use(self) -> None:
        """Put the copies into the network, after casting the weights again if they have changed."""
        # The last backward pass may have ended in an error.
        self._in_backward = False
        self._pending = []
        if self._is_installed:
            return
        if self._copied_versions != self._weight_versions():
            foreach_copy_(list(self.copies.values()), list(self.weights.values()))
        self._install(self.copies)

    def put_away(self) -> None:
        """Put the float32 weights back into the network."""
        self._install(self.weights)

    def mark_current(self) -> None:
        """Note that the optimizer has written the copies, so they need no cast until a weight changes again."""
        self._copied_versions = self._weight_versions()

    def _weight_versions(self) -> list[int]:
        return [version_of(weight) for weight in self.weights.values()]

    def _install(self, parameters: dict[str, nn.Parameter]) -> None:
        for (module_parameters, key), parameter in zip(self._slots, parameters.values(), strict=True):
            module_parameters[key] = parameter
        self._is_installed = parameters is self.copies

    def _take_gradient(self, weight: Tensor, copy: Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            after_backward(self._end_backward)
        if copy.grad is not None:
            self._pending.append((weight, copy.grad))
            copy.grad = None
        if sum(grad.nbytes for _, grad in self._pending) >= _GRADIENT_BYTES:
            self._flush_gradients()

    def _end_backward(self) -> None:
        self._flush_gradients()
        self._in_backward = False
        if not self.stays_after_backward:
            self.put_away()

    @torch.no_grad()
    def _flush_gradients(self) -> None:
        """Cast the pending gradients to float32, and add them to the gradients of the float32 weights."""
        pending = self._pending
        self._pending = []
        if not pending:
            return
        float32_grads = [torch.empty_like(weight) for weight, _ in pending]
        foreach_copy_(float32_grads, [grad for _, grad in pending])

        totals = []
        additions = []
        for (weight, _), grad in zip(pending, float32_grads, strict=True):
            if weight.grad is None:
                weight.grad = grad
            else:
                totals.append(weight.grad)
                additions.append(grad)
        if totals:
            foreach_add_(totals, additions)
