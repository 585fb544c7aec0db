"""The exponential moving average (EMA) of a network's weights, computed shard by shard.

Both networks must hold their shards and not gathered weights (see `parallelize.reshard`).
"""

import torch
from torch import Tensor, nn

from dinotrain.distributed.dtensors import local
from dinotrain.utils.torch_internals import foreach_lerp_


@torch.no_grad()
def update_ema(ema: nn.Module, source: nn.Module, share: Tensor) -> None:
    """Move `ema` by `share` of the way towards `source`.

    `share` is a scalar on the device, so that a skipped step can set it to 0 without waiting for the device.
    """
    with_buffers = not ema.training  # in training mode, BatchNorm updates the EMA model's running statistics itself
    ema_shards = _shards(ema, with_buffers)
    foreach_lerp_(ema_shards, _shards(source, with_buffers), [share] * len(ema_shards))


@torch.no_grad()
def copy_weights(target: nn.Module, source: nn.Module) -> None:
    for target_shard, source_shard in zip(_shards(target), _shards(source), strict=True):
        target_shard.copy_(source_shard)


def _shards(module: nn.Module, with_buffers: bool = True) -> list[Tensor]:
    shards = [local(parameter) for parameter in module.parameters()]
    if with_buffers:
        shards.extend(module.buffers())
    return shards
