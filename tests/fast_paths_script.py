"""Runs a command under torchrun, and leaves a note of the fast paths with which each rank built its networks."""

import os
import sys
from pathlib import Path

from dinotrain.cli import main
from dinotrain.train import job


class Learner(job.Learner):
    def __init__(self, config, compute, *more):
        (Path(sys.argv[1]) / f"rank_{os.environ['RANK']}").write_text(" ".join([compute.attention, *compute.kernels]))
        super().__init__(config, compute, *more)


if __name__ == "__main__":
    job.Learner = Learner
    sys.exit(main(sys.argv[2:]))
