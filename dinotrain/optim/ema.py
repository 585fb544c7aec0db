"""Moving one network towards another, shard by shard. Both must be resharded (see `train.sharding.release`)."""

import torch
from torch import Tensor, nn

from dinotrain.distributed import local


@torch.no_grad()
def update_average(average: nn.Module, source: nn.Module, momentum: float) -> None:
    torch._foreach_lerp_(_shards(average), _shards(source), 1 - momentum)


@torch.no_grad()
def copy_weights(target: nn.Module, source: nn.Module) -> None:
    for mine, theirs in zip(_shards(target), _shards(source), strict=True):
        mine.copy_(theirs)


def _shards(module: nn.Module) -> list[Tensor]:
    return [local(parameter) for parameter in module.parameters()]
