"""Kills a run again and again with SIGKILL, and checks that it still ends bit-identical to an unbroken one.

examples:
  python -m benchmarks.soak
  python -m benchmarks.soak --kills 5 --ranks 1 recipe=dinov3_vits16 data.path=photos batch.size=4 run.steps=30

Every other kill waits for a save to be under way. The default recipe has a freeze, whose end the kills straddle.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from dinotrain.config.compose import load_config
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, read_records
from dinotrain.runs.index import read_index

DEFAULT = [
    *("recipe=demo", "eval.holdout=0", "eval.max_train=256", "eval.max_val=64", "batch.size=32", "batch.micro=16"),
    *("run.steps=120", "schedule.freeze.steps=60", "optim.freeze_mode=drop_grad", "loss.targets=centering"),
]
_LATEST_KILL_S = 0.1  # after the chosen step was logged


class Kill(NamedTuple):
    logged_step: int
    saved_step: int
    mid_save: bool


def soak(words: Sequence[str], folder: Path, kills: int, ranks: int, seed: int) -> list[Kill]:
    """Raises AssertionError if the runs differ."""
    words = ["checkpoint.every=3", *words, "log.every=1", "compute.deterministic=true"]
    steps, rng = load_config(words).run.steps, random.Random(seed)
    assert steps and steps > 2 * kills, "give run.steps, and more than twice as many as kills"
    unbroken, broken = RunFolder(folder / "unbroken"), RunFolder(folder / "broken")
    _attempt(words, unbroken, ranks)
    done = []
    for number, step in enumerate(sorted(rng.sample(range(1, steps * 4 // 5), kills))):
        moment = _moment(broken, step, None if number % 2 else rng.uniform(0, _LATEST_KILL_S))
        if not _attempt(words, broken, ranks, moment):
            raise AssertionError("the run ended before it was killed; make it longer")
        done.append(Kill(len(_losses(broken)), max(broken.checkpoint_steps(), default=0), _is_saving(broken)))
    _attempt(words, broken, ranks)
    assert _losses(broken) == _losses(unbroken), "the logged losses differ"
    torch.testing.assert_close(stored_state(broken.path), stored_state(unbroken.path), atol=0, rtol=0)
    return done


def stored_state(run: Path, step: int | None = None) -> dict[str, torch.Tensor]:
    """All tensors of that step's checkpoint, or of the newest."""
    saved = Checkpoint.open(RunFolder(run).checkpoint_path(step or RunFolder(run).checkpoint_steps()[-1]))
    entries = read_index(saved.path).state_dict_metadata
    tensors = {name: torch.empty(entry.size) for name, entry in entries.items()}  # type: ignore[union-attr]
    saved.load_into(tensors)
    return tensors


def _moment(run: RunFolder, step: int, delay_s: float | None) -> Callable[[], bool]:
    """True once this attempt has logged `step`, and then `delay_s` have passed or, without that, a save has begun."""
    bytes_before = len(run.log.read_bytes()) if run.log.exists() else 0
    reached = None

    def has_come() -> bool:
        nonlocal reached
        if reached is None and run.log.exists() and b" loss " in run.log.read_bytes()[bytes_before:]:
            reached = time.monotonic() if len(_losses(run)) >= step else None
        return reached is not None and (_is_saving(run) if delay_s is None else time.monotonic() > reached + delay_s)

    return has_come


def _attempt(words: Sequence[str], run: RunFolder, ranks: int, moment: Callable[[], bool] = lambda: False) -> bool:
    """Whether it was killed."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, "-m", "dinotrain", "train", *words, f"run.dir={run.path}"]
    shared = os.environ | place | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=own, stdout=subprocess.DEVNULL, process_group=0) for own in environments]
    try:
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            if moment():
                return True
            time.sleep(0.002)
        assert not any(statuses), f"the ranks ended with {statuses}"
        return False
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            process.wait()


def _is_saving(run: RunFolder) -> bool:
    return any(run.checkpoints.glob(".step_*.partial"))


def _losses(run: RunFolder) -> list[tuple[int, float]]:
    return [(record["step"], record["loss"]) for record in read_records(run.metrics)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    has_recipe = any(word.startswith("recipe=") for word in options.overrides)
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [*([] if has_recipe else DEFAULT), *options.overrides]
        survived = soak(chosen, Path(scratch), options.kills, options.ranks, options.seed)
    for kill in survived:
        print(f"killed after step {kill.logged_step}{' mid-save' * kill.mid_save}; resumed from {kill.saved_step}")
    print(f"{len(survived)} kills, {sum(kill.mid_save for kill in survived)} mid-save: bit-identical at the end")
