"""BatchNorm over the crops of all ranks. PyTorch's own takes neither CPU tensors nor bf16 weights from FSDP."""

from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import group_world_size

EPS, MOMENTUM = 1e-5, 0.1


class SyncedBatchNorm(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))
        self.register_buffer("running_mean", torch.empty(width))
        self.register_buffer("running_var", torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self._statistics(x) if self.training else (self.running_mean, self.running_var)
        scale = self.weight * (variance + EPS).rsqrt()
        return torch.addcmul(self.bias[:, None, None], x - mean[:, None, None], scale[:, None, None]).to(x.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        if group_world_size() > 1:  # in float64, because the difference of squares cancels
            both = _MeanOverRanks.apply(torch.stack([mean.double(), variance + mean.double().square()]))
            mean, variance = both[0].float(), (both[1] - both[0].square()).float()
        with torch.no_grad():
            count, is_finite = group_world_size() * x.numel() // len(mean), (mean + variance).isfinite().all()
            for running, now in ((self.running_mean, mean), (self.running_var, variance * count / max(count - 1, 1))):
                running.copy_(running.lerp(now, MOMENTUM).where(is_finite, running))
        return mean, variance


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return all_reduce_sum(tensor / group_world_size())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return all_reduce_sum(gradient.contiguous() / group_world_size())
