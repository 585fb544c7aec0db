"""Runs a command under torchrun, and leaves a note of the fast paths with which each rank built its networks."""

import os
import sys
from pathlib import Path

from dinotrain.cli.entry import main
from dinotrain.train import setup as job


class TrainState(job.TrainState):
    def __init__(self, config, runtime, *more):
        (Path(sys.argv[1]) / f"rank_{os.environ['RANK']}").write_text(" ".join([runtime.attention, *runtime.kernels]))
        super().__init__(config, runtime, *more)


if __name__ == "__main__":
    job.TrainState = TrainState
    sys.exit(main(sys.argv[2:]))
