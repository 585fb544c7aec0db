"""A step's gradients on this rank's shards, with their norms and the divisors that clip them."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.distributed.dtensors import all_reduce_over_shards, local
from dinotrain.optim.groups import ParamGroup
from dinotrain.utils.torch_internals import foreach_div_, foreach_norm


@dataclass(frozen=True)
class Gradients:
    """The norms are those of the unsharded gradients, before clipping. A module is the backbone or one of the heads."""

    groups: dict[ParamGroup, list[str]]  # the names of the parameters that learn in this step
    shards: dict[str, Tensor]  # by name, in the order of `groups`
    tensor_norms: Tensor  # [len(shards)]
    module_norms: dict[str, Tensor]

    def are_finite(self) -> Tensor:
        return torch.stack(list(self.module_norms.values())).isfinite().all()

    def clip_tensors(self, config: OptimConfig) -> None:
        """Clip each gradient in place by its own norm, if that is the scope of clipping."""
        if config.clip and config.clip_scope == "tensor":
            foreach_div_(list(self.shards.values()), _clipping_divisor(self.tensor_norms, config.clip).unbind())

    def module_divisors(self, config: OptimConfig) -> dict[str, Tensor]:
        """The scalar that clips each module's gradients, if modules are the scope of clipping."""
        if not config.clip or config.clip_scope == "tensor":
            return {}
        return {module: _clipping_divisor(norm, config.clip) for module, norm in self.module_norms.items()}

    def tensor_divisors(self, config: OptimConfig) -> Tensor:
        """The divisor that clips each gradient [len(shards)], whatever the scope of clipping."""
        if config.clip_scope == "tensor":
            norms = self.tensor_norms
        else:
            parts = [self.module_norms[group.module].expand(len(names)) for group, names in self.groups.items()]
            norms = torch.cat(parts)
        return _clipping_divisor(norms, config.clip) if config.clip else torch.ones_like(norms)


def collect_gradients(parameters: dict[str, Tensor], groups: dict[ParamGroup, list[str]]) -> Gradients:
    """Take the gradients of the parameters in `groups`, and measure them. Every rank must call this."""
    shards = {}
    for names in groups.values():
        for name in names:
            shards[name] = _gradient_shard(parameters[name])

    squared_norms = torch.stack(foreach_norm(list(shards.values()))).square()
    any_parameter = next(iter(parameters.values()))  # all are sharded over the same ranks
    all_reduce_over_shards(squared_norms, any_parameter)

    group_sizes = [len(names) for names in groups.values()]
    squares_by_module = defaultdict(list)
    for group, squares in zip(groups, squared_norms.split(group_sizes), strict=True):
        squares_by_module[group.module].append(squares)
    tensor_norms = squared_norms.sqrt()
    module_norms = {module: torch.cat(squares).sum().sqrt() for module, squares in squares_by_module.items()}
    return Gradients(groups, shards, tensor_norms, module_norms)


def _gradient_shard(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        # A weight that no loss reads, such as the mask token in distillation, is still decayed.
        return torch.zeros_like(local(parameter))
    return local(parameter.grad)


def _clipping_divisor(norm: Tensor, max_norm: float) -> Tensor:
    return ((norm + 1e-6) / max_norm).clamp_min(1)
