"""`dinotrain train` with a fault on the last rank: python -m tests.faulty_rank FAULT STEP[,STEP...] OVERRIDES"""

import itertools
import os
import signal
import sys
import time

from dinotrain.cli import main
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


if __name__ == "__main__":
    kinds, steps, *overrides = sys.argv[1:]
    world = World.from_environment()
    if world.rank == world.size - 1:
        Loop._take_step = with_faults(dict(zip(map(int, steps.split(",")), itertools.cycle(kinds.split(",")))))
    sys.exit(main(["train", *overrides]))
