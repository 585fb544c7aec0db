"""Under torchrun: each rank claims a GPU of another size, and all must arrive at the smallest."""

import torch

from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.machines import with_least_memory
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World

if __name__ == "__main__":
    world = World.from_environment()
    gpu = GpuInfo(f"GPU {world.rank}", (8, 0), [80, 40][world.rank])
    with process_group(world, torch.device("cpu")):
        assert with_least_memory(gpu) == GpuInfo(gpu.name, (8, 0), 40)
