"""One rank of a training job, from its settings to its end."""

from pathlib import Path

from dinotrain.config.lengths import overruns, settle
from dinotrain.config.schema import Config
from dinotrain.data.sources import open_source
from dinotrain.distributed import World, barrier, is_main, process_group
from dinotrain.eval.monitor import build_monitor
from dinotrain.optim.schedules import scaled_lr
from dinotrain.runs.folder import RunFolder
from dinotrain.train.compute import Compute, choose_compute, configure_torch, find_card
from dinotrain.train.learner import Learner
from dinotrain.train.loop import Loop
from dinotrain.train.reporter import Reporter
from dinotrain.train.start import find_start


def run_training(config: Config) -> None:
    """Train, or resume if the run folder holds a checkpoint. What can be refused is refused before any allocation."""
    assert config.run.dir is not None
    world = World.from_environment()
    compute = choose_compute(config, world, find_card(config.compute, world))
    folder = RunFolder(Path(config.run.dir).expanduser())
    folder.check()
    source = open_source(config.data.path, "data.path")
    saved = folder.latest_checkpoint()
    config = settle(config, len(source), saved.config if saved else None)
    start = find_start(config, source, saved)
    monitor = build_monitor(config, source)
    assert config.run.steps is not None

    configure_torch(config.compute, compute.device)
    with process_group(world, compute.device):
        learner = Learner(config, compute, start.frozen_teacher)
        start.fill(learner)
        barrier()  # every rank has read the folder before the main one writes to it
        if is_main():
            folder.begin(config, start.steps_done)
        barrier()
        reporter = Reporter(folder.log, start.steps_done, config.run.steps)
        parameters = sum(weight.numel() for weight in learner.student.backbone.parameters())
        for line in (*_describe(config, compute, parameters, len(source)), *compute.notices, *overruns(config)):
            reporter.say(line)
        if monitor is None:
            reporter.say("no k-NN: it needs images in class folders, and eval.val=FOLDER or eval.holdout=SHARE")
        if saved:
            reporter.say(f"resuming from step {saved.step}")
        with reporter.bar:
            Loop(learner, source, monitor, folder, reporter).run(start.steps_done)


def _describe(config: Config, compute: Compute, parameters: int, images: int) -> list[str]:
    ranks, precision = compute.world.size, str(compute.dtype).removeprefix("torch.")
    return [
        f"{config.name}: {parameters:,} backbone parameters, {images:,} images, {config.run.steps:,} steps of "
        f"{config.batch.size} images, peak rate {scaled_lr(config).peak:.3g}",
        f"{ranks} × {compute.device.type}, {config.micro_batches // ranks} × {config.batch.micro} images on each, "
        f"{precision}, {compute.attention} attention, {'compiled' if compute.compile else 'not compiled'}",
    ]
