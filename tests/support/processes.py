"""Starting ranks with torchrun, and waiting for other processes."""

import os
import subprocess
import sys
import time

from tests.support.paths import ROOT

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def torchrun_command(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    return [*command, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]


def torchrun(ranks, *arguments, fails=False):
    command = torchrun_command(ranks, *arguments)
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, capture_output=True, text=True, timeout=600)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def wait_until(condition, what, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result
