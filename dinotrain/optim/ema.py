"""Moving one network towards another, shard by shard. Both must be resharded (see `parallelize.reshard`)."""

import torch
from torch import Tensor, nn

from dinotrain.distributed.collectives import local
from dinotrain.utils.torch_internals import foreach_lerp_


@torch.no_grad()
def update_ema(ema: nn.Module, source: nn.Module, share: Tensor) -> None:
    """Go `share` of the way. It is a scalar on the device, so that a skipped step can make it 0 without a wait.

    A network in training mode keeps running statistics of its own.
    """
    shards, others = (_shards(module, with_statistics=not ema.training) for module in (ema, source))
    foreach_lerp_(shards, others, [share] * len(shards))


@torch.no_grad()
def copy_weights(target: nn.Module, source: nn.Module) -> None:
    for mine, theirs in zip(_shards(target), _shards(source), strict=True):
        mine.copy_(theirs)


def _shards(module: nn.Module, with_statistics: bool = True) -> list[Tensor]:
    return [*map(local, module.parameters()), *(module.buffers() if with_statistics else ())]
