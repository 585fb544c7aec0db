"""`dinotrain train` with a fault on the last rank: python -m tests.faulty_rank FAULT STEP[,STEP...] OVERRIDES"""

import itertools
import os
import signal
import sys
import time

from dinotrain import distributed
from dinotrain.cli import main
from dinotrain.data import sources
from dinotrain.distributed import World
from dinotrain.train.loop import Loop


def poison_local_crops(raws, learner):
    """After the teacher's pass, and so on this rank alone."""

    def spoil(module, arguments):
        handle.remove()
        arguments[2].fill_(float("nan"))

    handle = learner.student.register_forward_pre_hook(spoil)


def poison_teacher(raws, learner):
    def spoil(module, arguments, outputs):
        handle.remove()
        outputs.patches.codes.fill_(float("nan"))

    handle = learner.teacher.register_forward_hook(spoil)


def poison_gradient(raws, learner):
    def spoil(module, arguments, output):
        handle.remove()
        output.register_hook(lambda gradient: gradient * float("inf"))

    handle = learner.student.backbone.blocks[0].register_forward_hook(spoil)


FAULTS = {
    "crops": poison_local_crops,
    "teacher": poison_teacher,
    "gradient": poison_gradient,
    "slow": lambda raws, learner: time.sleep(0.3),
    "hang": lambda raws, learner: time.sleep(600),
    "signal": lambda raws, learner: os.kill(os.getpid(), signal.SIGTERM),
}


def with_faults(faults):
    """A stand-in for `Loop._take_step` that first causes the step's fault, if it has one."""
    take_step = Loop._take_step

    def faulty_step(loop, step, raws, *arguments, **keywords):
        if step in faults:
            FAULTS[faults[step]](raws, loop.learner)
        return take_step(loop, step, raws, *arguments, **keywords)

    return faulty_step


def slow_down_listing(seconds):
    """On every rank that lists the images, and each such rank says so."""
    files_below = sources.files_below

    def slowly(root):
        print(f"rank {World.from_environment().rank} lists", flush=True)
        time.sleep(seconds)
        return files_below(root)

    sources.files_below, distributed._TIMEOUT_MARGIN_S = slowly, 0


if __name__ == "__main__":
    kinds, steps, *overrides = sys.argv[1:]
    world = World.from_environment()
    if kinds == "slow_scan":
        slow_down_listing(float(steps))
    elif world.rank == world.size - 1:
        Loop._take_step = with_faults(dict(zip(map(int, steps.split(",")), itertools.cycle(kinds.split(",")))))
    sys.exit(main(["train", *overrides]))
