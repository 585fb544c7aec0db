"""BatchNorm over the crops of all ranks.

PyTorch's `SyncBatchNorm` takes neither CPU tensors nor bf16 weights from FSDP.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import group_world_size

EPS = 1e-5
MOMENTUM = 0.1


class SyncedBatchNorm(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width))
        self.register_buffer("running_mean", torch.empty(width))
        self.register_buffer("running_var", torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            mean, variance = _batch_statistics(x)
            self._update_running_statistics(mean, variance, count=group_world_size() * x.numel() // len(mean))
        else:
            mean, variance = self.running_mean, self.running_var
        scale = self.weight * (variance + EPS).rsqrt()
        return torch.addcmul(self.bias[:, None, None], x - mean[:, None, None], scale[:, None, None]).to(x.dtype)

    @torch.no_grad()
    def _update_running_statistics(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """A batch with non-finite statistics changes nothing. `count` is the number of values in each channel."""
        is_finite = (mean + variance).isfinite().all()
        unbiased_variance = variance * count / max(count - 1, 1)
        for running, current in ((self.running_mean, mean), (self.running_var, unbiased_variance)):
            running.copy_(running.lerp(current, MOMENTUM).where(is_finite, running))


def _batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance over the crops of all ranks."""
    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    if group_world_size() > 1:  # The moments are in float64, because the difference of squares cancels.
        moments = _MeanOverRanks.apply(torch.stack([mean.double(), variance + mean.double().square()]))
        mean = moments[0].float()
        variance = (moments[1] - moments[0].square()).float()
    return mean, variance


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return all_reduce_sum(tensor / group_world_size())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return all_reduce_sum(gradient.contiguous() / group_world_size())
