"""Runs in lightly-train's own environment: trains through its public interface and notes when each step ends."""

import json
import resource
import sys
import time
from importlib import metadata
from pathlib import Path

import lightly_train
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    ends: list[float] = []

    def note_end(*_: object) -> None:
        on_gpu = torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if on_gpu else resident
        versions = {name: metadata.version(name) for name in ("lightly-train", "torch")}
        Path(sys.argv[2]).write_text(json.dumps({"ends": ends, "peak_memory_mib": peak / 2**20, "versions": versions}))

    register_optimizer_step_post_hook(note_end)
    lightly_train.pretrain(**json.loads(sys.argv[1]))
