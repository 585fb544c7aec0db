"""A user's `UpdateRule`, made to give one result however the weights are sharded."""

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.distributed.collectives import fill_from_whole, local, whole
from dinotrain.plugins.base import UpdateRule
from dinotrain.plugins.registry import inputs_of
from dinotrain.plugins.selection import active, in_plugin, instance


class Rule:
    def __init__(self, config: Config) -> None:
        (self.plugin,) = active(config, UpdateRule)
        self.rule: UpdateRule = instance(self.plugin, config.ext[self.plugin.name])
        self._inputs = inputs_of(self.plugin.cls)

    @classmethod
    def of(cls, config: Config) -> "Rule | None":
        return cls(config) if active(config, UpdateRule) else None

    def update(self, weight: Tensor, state: dict[str, Tensor], updates: Tensor, **others: object) -> None:
        """It works on copies, which count only if `updates` holds, so that the host need not know whether it does."""
        read = local if self.rule.elementwise else whole
        before = [read(tensor) for tensor in (weight, *state.values())]
        new, *slots = (tensor.clone() for tensor in before)
        grad = torch.zeros_like(new) if weight.grad is None else read(weight.grad).where(updates, 0)
        offered = {"weight": new, "grad": grad, "state": (own := dict(zip(state, slots, strict=True))), **others}
        with in_plugin(self.plugin):
            returned = self.rule(**{name: offered[name] for name in self._inputs})
            if own.keys() != state.keys():
                raise KeyError(f"only `state_names` are saved, and it lacks {min(own.keys() ^ state.keys())!r}")
            after = [new if returned is None else returned, *(own[name] for name in state)]
            results = [changed.where(updates, old) for changed, old in zip(after, before, strict=True)]
        for target, result in zip((weight, *state.values()), results, strict=True):
            local(target).copy_(result) if self.rule.elementwise else fill_from_whole(target, result)
