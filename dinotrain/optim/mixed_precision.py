"""Mixed precision on a lone rank, where FSDP would launch four copies for each parameter and shard nothing."""

from functools import partial

import torch
from torch import Tensor, nn

from dinotrain.utils.torch_internals import after_backward, foreach_add_, foreach_copy_, parameter_slots, version_of

_GRADIENT_BYTES = 128 << 20  # of bf16 gradients that may wait to be cast together


class WorkingCopy:
    """A network's weights in bf16. Like FSDP's gathered ones, they stand in for the float32 weights from the start of
    a pass until the end of its backward pass, or until `put_away`."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        self.weights = dict(network.named_parameters())
        self.copies = {
            name: nn.Parameter(torch.empty_like(weight, dtype=dtype), weight.requires_grad)
            for name, weight in self.weights.items()
        }
        self.stays_after_backward = False
        places = (name.rpartition(".") for name in self.weights)
        self._places = [(parameter_slots(network.get_submodule(module)), name) for module, _, name in places]
        self._is_in_use, self._versions = False, list[int]()
        self._waiting: list[tuple[Tensor, Tensor]] = []  # weights, and their copies' gradients
        self._in_backward = False
        for name, copy in self.copies.items():
            if copy.requires_grad:
                copy.register_post_accumulate_grad_hook(partial(self._take_gradient, self.weights[name]))
        vars(network)["working_copy"] = self

    @staticmethod
    def of(network: nn.Module) -> "WorkingCopy | None":
        return vars(network).get("working_copy")

    @torch.no_grad()
    def use(self) -> None:
        self._in_backward, self._waiting = False, []  # in case the last one ended in an error
        if not self._is_in_use:
            if self._versions != self._current_versions():
                foreach_copy_(list(self.copies.values()), list(self.weights.values()))
            self._install(self.copies)

    def put_away(self) -> None:
        self._install(self.weights)

    def mark_current(self) -> None:
        """The optimizer has written the copies, so they need no cast until something else changes a weight."""
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return list(map(version_of, self.weights.values()))

    def _install(self, parameters: dict[str, nn.Parameter]) -> None:
        for (owner, name), parameter in zip(self._places, parameters.values(), strict=True):
            owner[name] = parameter
        self._is_in_use = parameters is self.copies

    def _take_gradient(self, weight: Tensor, copy: Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            after_backward(self._end_backward)
        if copy.grad is not None:
            self._waiting.append((weight, copy.grad))
            copy.grad = None
        if sum(grad.nbytes for _, grad in self._waiting) >= _GRADIENT_BYTES:
            self._pass_on_gradients()

    def _end_backward(self) -> None:
        self._pass_on_gradients()
        self._in_backward = False
        if not self.stays_after_backward:
            self.put_away()

    @torch.no_grad()
    def _pass_on_gradients(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        grads = [torch.empty_like(weight) for weight, _ in waiting]
        foreach_copy_(grads, [grad for _, grad in waiting])
        totals, additions = [], []
        for (weight, _), grad in zip(waiting, grads, strict=True):
            if weight.grad is None:
                weight.grad = grad
            else:
                totals.append(weight.grad)
                additions.append(grad)
        if totals:
            foreach_add_(totals, additions)
