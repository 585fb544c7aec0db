"""Runs on every rank of `test_sharded_on_device.py`: each collective once, and then the runs that it is given."""

import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from dinotrain.cli.entry import main
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.resolve.training import load_config
from dinotrain.train import setup as job
from dinotrain.train.infra.runtime import choose_runtime, find_gpu
from dinotrain.utils.parallel import die_with_parent


class ShardedState(job.TrainState):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        assert isinstance(self.student, FSDPModule) and isinstance(self.ema, FSDPModule)


def check_collectives(world, device):
    """A lone rank's FSDP skips them, so only this starts NCCL on a machine with one GPU."""
    ranks = torch.arange(1.0, world.size + 1, device=device)
    own = ranks[world.rank : world.rank + 1]

    total = own.clone()
    dist.all_reduce(total)
    assert total.item() == ranks.sum().item()

    gathered = torch.empty_like(ranks)
    dist.all_gather_into_tensor(gathered, own.clone())
    assert torch.equal(gathered, ranks)

    scattered = torch.empty_like(own)
    dist.reduce_scatter_tensor(scattered, ranks.clone())
    assert torch.equal(scattered, world.size * own)


if __name__ == "__main__":
    die_with_parent()  # torchrun gives it a session of its own, in which a hung rank would keep its GPU
    runs, world = json.loads(sys.argv[1]), World.from_environment()
    config = load_config(runs[0])
    device = choose_runtime(config, world, find_gpu(config.compute, world)).device
    with process_group(world, device):
        check_collectives(world, device)
    job.TrainState = ShardedState
    for overrides in runs:
        assert main(["train", *overrides]) == 0
