"""Interrupts a run again and again, in every way, and checks that it ends bit-identical to an uninterrupted one.

examples:
  python -m benchmarks.quality.soak
  python -m benchmarks.quality.soak --kills 5 --ranks 1 --ways SIGKILL worker

Every second interruption waits until a save is under way. The default recipe freezes weights for its first 600 steps,
so interruptions fall both before and after the end of a freeze.
"""

import argparse
import contextlib
import io
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from PIL import Image

from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.resolve.training import load_config
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import read_records
from dinotrain.utils.signals import STOP_SIGNALS

DEFAULT = [
    *("recipe=demo", "eval.holdout=0", "batch.size=8", "batch.micro=4", "model.depth=2", "log.report=false"),
    *("run.steps=1500", "schedule.freeze.steps=600", "optim.freeze_mode=drop_grad", "loss.targets=centering"),
]
SIGNALS = [number.name for number in STOP_SIGNALS if number != signal.SIGPIPE]
WAYS = ["SIGKILL", "signal", "pipe", "worker", "outage"]  # `signal` is any of SIGNALS
_LATEST_KILL_S = 0.1  # after the chosen step was logged
_IMAGES = 512

Ranks = Sequence[subprocess.Popen[bytes]]


class Kill(NamedTuple):
    logged_step: int
    saved_step: int
    mid_save: bool
    way: str = "SIGKILL"


def soak(
    overrides: Sequence[str], folder: Path, kills: int, ranks: int, seed: int, ways: Sequence[str] = ("SIGKILL",)
) -> list[Kill]:
    """Raises AssertionError if the runs differ, or if any interruption but SIGKILL loses a step.

    For an outage, the run trains on a folder of our own in place of `data.path`.
    """
    overrides = ["checkpoint.every=7", *overrides, "log.every=1", "compute.deterministic=true"]
    if "worker" in ways:
        overrides.append("data.workers=1")
    if "outage" in ways:
        overrides.append(f"data.path={_write_images(folder / 'images')}")
    steps = load_config(overrides).run.steps
    assert steps and steps > 2 * kills, "give run.steps, and more than twice as many as kills"
    unbroken = RunFolder(folder / "unbroken")
    _finish(overrides, unbroken, ranks)

    rng = random.Random(seed)
    kill_ways = [ways[number % len(ways)] for number in rng.sample(range(kills), kills)]
    kill_steps = sorted(rng.sample(range(1, steps * 2 // 3), kills))
    broken = RunFolder(folder / "broken")
    done = []
    for number, (step, way) in enumerate(zip(kill_steps, kill_ways, strict=True)):
        if way == "signal":
            way = rng.choice(SIGNALS)
        delay_s = None if number % 2 else rng.uniform(0, _LATEST_KILL_S)
        has_come = _moment(broken, step, delay_s)
        with _started(overrides, broken, ranks) as (processes, pipe):
            while not has_come():
                assert all(process.poll() is None for process in processes), "the run ended too early; make it longer"
                time.sleep(0.002)
            mid_save = _is_saving(broken)
            _interrupt(way, processes, pipe, folder / "images", rng)
        kill = Kill(_logged(broken), max(broken.checkpoint_steps(), default=0), mid_save, way)
        done.append(kill)
        when = f"after step {kill.logged_step} mid-save" if mid_save else f"after step {kill.logged_step}"
        print(f"{way} {when}; resuming from {kill.saved_step}", flush=True)
        assert way == "SIGKILL" or kill.saved_step == kill.logged_step, "steps were lost"

    _finish(overrides, broken, ranks)
    assert _losses(broken) == _losses(unbroken), "the logged losses differ"
    torch.testing.assert_close(stored_state(broken.path), stored_state(unbroken.path), atol=0, rtol=0)
    return done


def stored_state(run: Path, step: int | None = None) -> dict[str, torch.Tensor]:
    """All tensors of that step's checkpoint, or of the newest."""
    folder = RunFolder(run)
    saved = Checkpoint.open(folder.checkpoint_path(step or folder.checkpoint_steps()[-1]))
    tensors = {name: torch.empty(shape) for name, shape in saved.index.shapes.items()}
    saved.load_into(tensors)
    return tensors


def _write_images(folder: Path) -> Path:
    folder.mkdir()
    sample = open_source(SAMPLE_TRAIN, "data.path")
    for index in range(_IMAGES):
        Image.open(io.BytesIO(sample.fetch(index))).save(folder / f"{index}.png")
    return folder


def _moment(run: RunFolder, step: int, delay_s: float | None) -> Callable[[], bool]:
    """Return a function that says when to interrupt: `delay_s` after this attempt logs `step`, or else mid-save."""
    bytes_before = len(run.log.read_bytes()) if run.log.exists() else 0
    reached = None

    def has_come() -> bool:
        nonlocal reached
        if reached is None and run.log.exists() and b" loss " in run.log.read_bytes()[bytes_before:]:
            reached = time.monotonic() if _logged(run) >= step else None
        if reached is None:
            time.sleep(0.02)
            return False
        if delay_s is None:
            return _is_saving(run)
        return time.monotonic() > reached + delay_s

    return has_come


@contextlib.contextmanager
def _started(overrides: Sequence[str], run: RunFolder, ranks: int) -> Iterator[tuple[Ranks, subprocess.Popen[bytes]]]:
    """The ranks, and the program that their output is piped to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, "-m", "dinotrain", "train", *overrides, f"run.dir={run.path}"]
    shared = os.environ | place | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as pipe:
        processes = [subprocess.Popen(command, env=own, stdout=pipe.stdin, process_group=0) for own in environments]
        try:
            yield processes, pipe
        finally:
            _signal(processes, signal.SIGKILL)
            for process in processes:
                process.wait()


def _finish(overrides: Sequence[str], run: RunFolder, ranks: int) -> None:
    with _started(overrides, run, ranks) as (processes, _):
        while True:
            statuses = [process.poll() for process in processes]
            if None not in statuses or any(statuses):
                break
            time.sleep(0.1)
        assert not any(statuses), f"the ranks ended with {statuses}"


def _interrupt(way: str, processes: Ranks, pipe: subprocess.Popen[bytes], images: Path, rng: random.Random) -> None:
    """Interrupt the ranks, and check their exit statuses."""
    moved = images.with_name("moved")
    expected = 2  # the status of an error with a known cause
    if way == "pipe":
        pipe.kill()
        expected = 128 + signal.SIGPIPE
    elif way == "worker":
        os.kill(psutil.Process(rng.choice(processes).pid).children()[0].pid, signal.SIGKILL)
    elif way == "outage":  # The first outage is so short that the images are back before the run can check.
        images.rename(moved)
        time.sleep(rng.uniform(0, _LATEST_KILL_S))
        moved.rename(images)
        time.sleep(rng.uniform(0, _LATEST_KILL_S))
        images.rename(moved)
    else:
        _signal(processes, signal.Signals[way])
        expected = -signal.SIGKILL if way == "SIGKILL" else 128 + signal.Signals[way]
    statuses = [process.wait(300) for process in processes]
    assert set(statuses) == {expected}, f"after {way} the ranks ended with {statuses}"
    if way == "outage":
        moved.rename(images)


def _signal(processes: Ranks, number: int) -> None:
    """Their loader workers get it too, as from a terminal or SLURM."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _logged(run: RunFolder) -> int:
    """The number of logged steps. The first reaches the log a moment before the file of metrics exists."""
    return run.metrics.read_bytes().count(b"\n") if run.metrics.exists() else 0


def _is_saving(run: RunFolder) -> bool:
    return any(run.checkpoints.glob(".step_*.partial"))


def _losses(run: RunFolder) -> list[tuple[int, float]]:
    return [(record["step"], record["loss"]) for record in read_records(run.metrics)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ways", nargs="+", choices=WAYS + SIGNALS, help="all, and no outage with a data.path")
    options = parser.parse_intermixed_args()
    keys = {override.partition("=")[0] for override in options.overrides}
    if "data.path" in keys and "outage" in (options.ways or []):
        parser.error("an outage is simulated on generated images, so leave out data.path")
    # Under nohup, SIGHUP is ignored, and the runs would inherit that. They do not inherit a handler.
    signal.signal(signal.SIGHUP, lambda *unused: None)
    ways = options.ways or [way for way in WAYS if way != "outage" or "data.path" not in keys]
    with tempfile.TemporaryDirectory() as scratch:
        chosen = options.overrides if "recipe" in keys else [*DEFAULT, *options.overrides]
        survived = soak(chosen, Path(scratch), options.kills, options.ranks, options.seed, ways)
    counts = ", ".join(f"{count} × {way}" for way, count in Counter(kill.way for kill in survived).most_common())
    print(f"{len(survived)} endings ({counts}), {sum(kill.mid_save for kill in survived)} mid-save: bit-identical")


if __name__ == "__main__":
    main()
