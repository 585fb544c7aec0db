"""`dinotrain train` with a fault on the last rank:

python -m tests.support.faulty_rank FAULT STEP[,STEP...] OVERRIDES
"""

import itertools
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from dinotrain.cli.entry import main
from dinotrain.data.sources import opening
from dinotrain.distributed import process_groups
from dinotrain.distributed.ranks import World
from dinotrain.errors import DataOutage
from dinotrain.eval.datasets.pairs import Pair
from dinotrain.inference.views import Viewing
from dinotrain.train.trainer import Trainer
from tests.support.processes import wait_until


def poison_local_crops(raws, state):
    """After the teacher's pass, and so on this rank alone."""

    def spoil(module, arguments):
        handle.remove()
        arguments[2].fill_(float("nan"))

    handle = state.student.register_forward_pre_hook(spoil)


def poison_teacher(raws, state):
    def spoil(module, arguments, outputs):
        handle.remove()
        outputs.patches.bottleneck.fill_(float("nan"))

    handle = state.teacher.register_forward_hook(spoil)


def poison_gradient(raws, state):
    def spoil(module, arguments, output):
        handle.remove()
        output.register_hook(lambda gradient: gradient * float("inf"))

    handle = state.student.backbone.blocks[0].register_forward_hook(spoil)


def signal_while_compiling(raws, state):
    """Starts Inductor's workers as a step on a GPU does, and signals the whole process group as SLURM does."""
    from torch._inductor.async_compile import AsyncCompile

    def compile_twice(module, arguments):
        handle.remove()
        pool = AsyncCompile.process_pool()
        worker = pool.submit(os.getpid).result(120)
        for number in (signal.SIGUSR2, signal.SIGTERM):
            os.killpg(0, number)
        assert pool.submit(os.getpid).result(60)
        os.kill(worker, 0)
        pool.quiesce()  # as they do after a minute without work

    handle = state.student.register_forward_pre_hook(compile_twice)


def lose_storage(*arguments):
    raise DataOutage("the share is away")


def hang_until_stopped(*arguments):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)


FAULTS = {
    "lose_scored": lambda raws, state: setattr(Viewing, "read", lose_storage),
    "lose_masks": lambda raws, state: setattr(Pair, "read", lose_storage),
    "hang_scored": lambda raws, state: setattr(Viewing, "read", hang_until_stopped),
    "compile_signal": signal_while_compiling,
    "crops": poison_local_crops,
    "teacher": poison_teacher,
    "gradient": poison_gradient,
    "slow": lambda raws, state: time.sleep(0.3),
    "hang": lambda raws, state: time.sleep(600),
    "kill_worker": lambda raws, state: multiprocessing.active_children()[0].kill(),
    "freeze_worker": lambda raws, state: os.kill(multiprocessing.active_children()[0].pid, signal.SIGSTOP),
    "signal": lambda raws, state: os.kill(os.getpid(), signal.SIGTERM),
}


def with_faults(faults):
    """A stand-in for `Trainer._take_step` that first causes the step's fault, if it has one."""
    take_step = Trainer._take_step

    def faulty_step(trainer, step, raws, *arguments, **keywords):
        if step in faults:
            FAULTS[faults[step]](raws, trainer.state)
        return take_step(trainer, step, raws, *arguments, **keywords)

    return faulty_step


def with_lagging_host(lagged_step, is_last_rank):
    """The last rank leaves that step only when another has entered the next, and it gets a signal in that one."""
    take_step = with_faults({lagged_step + 1: "signal"} if is_last_rank else {})

    def lagging_step(trainer, step, *arguments, **keywords):
        entered = Path(trainer.state.config.run.dir).with_name("entered")
        if step == lagged_step + 1:
            entered.touch()
        results = take_step(trainer, step, *arguments, **keywords)
        if step == lagged_step and is_last_rank:
            wait_until(entered.exists, "another rank to go on", 60)
        return results

    return lagging_step


def slow_down_listing(seconds):
    """On every rank that lists the images, and each such rank says so."""
    files_below = opening.files_below

    def slowly(root, **options):
        print(f"rank {World.from_environment().rank} lists", flush=True)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            list(files_below(root))
            time.sleep(0.1)
        return files_below(root, **options)

    opening.files_below, process_groups._TIMEOUT_MARGIN_S = slowly, 0


if __name__ == "__main__":
    kinds, steps, *overrides = sys.argv[1:]
    world = World.from_environment()
    if kinds == "slow_scan":
        slow_down_listing(float(steps))
    elif kinds == "lag":
        Trainer._take_step = with_lagging_host(int(steps), world.rank == world.size - 1)
    elif world.rank == world.size - 1:
        Trainer._take_step = with_faults(dict(zip(map(int, steps.split(",")), itertools.cycle(kinds.split(",")))))
    sys.exit(main(["train", *overrides]))
