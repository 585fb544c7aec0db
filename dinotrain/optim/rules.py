"""Runs a plug-in's `UpdateRule` so that it gives the same result however the weights are sharded."""

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.distributed.dtensors import fill_from_whole, local, whole
from dinotrain.plugins.base import UpdateRule
from dinotrain.plugins.registry import inputs_of
from dinotrain.plugins.selection import active, in_plugin, instance


class Rule:
    """An elementwise rule sees only this rank's shard of a weight. Any other rule sees the gathered weight."""

    def __init__(self, config: Config) -> None:
        self._plugin = active(config, UpdateRule)[0]  # the settings allow only one
        self._rule: UpdateRule = instance(self._plugin, config.ext[self._plugin.name])
        self._inputs = inputs_of(self._plugin.cls)
        self.state_names = self._rule.state_names

    @classmethod
    def of(cls, config: Config) -> "Rule | None":
        """The rule that the settings switch on, if any."""
        return cls(config) if active(config, UpdateRule) else None

    def update(self, weight: Tensor, state: dict[str, Tensor], applies: Tensor, **arguments: object) -> None:
        """Update `weight` and `state` in place. The rule may ask for any of `arguments`.

        The rule works on copies, which are kept only if `applies` is true, so the CPU never has to read that flag.
        """
        read = local if self._rule.elementwise else whole
        old_weight = read(weight)
        old_state = {name: read(tensor) for name, tensor in state.items()}
        new_weight = old_weight.clone()
        new_state = {name: tensor.clone() for name, tensor in old_state.items()}
        grad = torch.zeros_like(new_weight) if weight.grad is None else read(weight.grad).where(applies, 0)

        offered = {"weight": new_weight, "grad": grad, "state": new_state, **arguments}
        with in_plugin(self._plugin):
            returned = self._rule(**{name: offered[name] for name in self._inputs})
            if new_state.keys() != state.keys():
                unexpected = min(new_state.keys() ^ state.keys())
                raise KeyError(f"only `state_names` are saved, and it lacks {unexpected!r}")
            if returned is not None:
                new_weight = returned
            kept_weight = new_weight.where(applies, old_weight)
            kept_state = {name: new_state[name].where(applies, old_state[name]) for name in state}

        self._write(weight, kept_weight)
        for name, tensor in state.items():
            self._write(tensor, kept_state[name])

    def _write(self, target: Tensor, values: Tensor) -> None:
        if self._rule.elementwise:
            local(target).copy_(values)
        else:
            fill_from_whole(target, values)
