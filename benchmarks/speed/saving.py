"""Measures how long training stalls for a checkpoint. It writes below the working directory, whose disk a run uses."""

import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.speed.request import Request
from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.collectives import barrier
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.saver import Saver
from dinotrain.train.infra.runtime import choose_runtime, configure_torch, find_gpu
from dinotrain.train.state import TrainState


def measure_saving(request: Request) -> dict[str, dict[str, Any]]:
    """Blocking and background saves alternate. The first of each is not counted."""
    world = World.from_environment()
    config = request.config(world.size)
    runtime = choose_runtime(config, world, find_gpu(config.compute, world))
    configure_torch(config.compute, runtime.device, saves_memory=runtime.saves_memory)
    stalls: dict[str, list[float]] = {"blocking": [], "background": []}
    written: dict[str, list[float]] = {way: [] for way in stalls}
    with process_group(world, runtime.device):
        state = TrainState(config, runtime)
        state.initialise()
        folder = RunFolder(Path(on_main_rank(lambda: tempfile.mkdtemp(prefix="bench-saving-", dir="."))))
        try:
            with Saver(folder, replace(config.checkpoint, keep=1, background=True), runtime.device) as saver:
                for step, way in enumerate([*stalls] * (1 + (request.steps or 5))):
                    barrier()
                    started = time.perf_counter()
                    checkpoint = Checkpoint(folder.checkpoint_path(step), step, config, 0, "")
                    saver.save(checkpoint, state.tensors(), blocking=way == "blocking")
                    stalls[way].append(time.perf_counter() - started)
                    saver.wait()
                    written[way].append(time.perf_counter() - started)
        finally:
            if world.rank == 0:
                shutil.rmtree(folder.path)
    checkpoint_mib = sum(tensor.numel() * tensor.itemsize for tensor in state.tensors().values()) / 2**20
    return {
        way: {
            "checkpoint_mib": checkpoint_mib,
            "stall_s": statistics.median(seconds[1:]),
            "stall_s_range": [min(seconds[1:]), max(seconds[1:])],
            "share_of_blocking": statistics.median(seconds[1:]) / statistics.median(stalls["blocking"][1:]),
            "written_s": statistics.median(written[way][1:]),
        }
        for way, seconds in stalls.items()
    }
