"""One rank of a training job, from its settings to its end."""

import signal
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dinotrain.config.cluster import ClusterConfig
from dinotrain.config.lengths import overruns, settle
from dinotrain.config.schema import Config
from dinotrain.data.colour_draws import colour_notices
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.distributed import World, on_main_rank, on_main_rank_patiently, process_group
from dinotrain.eval.monitor import KnnMonitor, build_monitor
from dinotrain.optim.schedules import scaled_lr
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.claim import claim
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed, newest_sound
from dinotrain.runs.saver import Saver
from dinotrain.stopping import StopRequests
from dinotrain.train.compute import choose_compute, configure_torch, find_card
from dinotrain.train.learner import Learner
from dinotrain.train.loop import Loop
from dinotrain.train.out_of_memory import advising
from dinotrain.train.reporter import Reporter
from dinotrain.train.start import Start, find_start
from dinotrain.train.tracking import tracking
from dinotrain.train.watchdog import watching


class Inputs(NamedTuple):
    folder: RunFolder
    source: Source
    monitor: KnnMonitor | None
    start: Start


def run_training(
    config: Config, requests: StopRequests | None = None, claim_patience_s: float = 0
) -> signal.Signals | None:
    """Train, or resume if the run folder holds a checkpoint. Returns the signal that cut the run short, if one did."""
    config = replace(config, cluster=ClusterConfig())  # a site's environment may hold keys, and checkpoints travel
    world, requests = World.from_environment(), requests or StopRequests()
    compute = choose_compute(config, world, find_card(config.compute, world))
    configure_torch(config.compute, compute.device)
    with ExitStack() as held:
        held.enter_context(process_group(world, compute.device, config.health.timeout_s))
        folder, source, monitor, _ = on_main_rank_patiently(lambda: check_inputs(config)._replace(start=Start()))
        notices = on_main_rank(lambda: held.enter_context(claim(folder.path, claim_patience_s)))
        notices += [*source.notices, *colour_notices(config)]
        held.enter_context(watching(folder.stalls, world, config.health.timeout_s))
        held.enter_context(advising(config, world))
        saved, damage = newest_sound(folder)
        config, start = _settle(config, source, saved)
        assert config.run.steps is not None
        learner = Learner(config, compute, start.frozen_teacher)
        start.fill(learner)
        for path, problem in damage.items():
            notices.append(f"warning: {problem}; it is set aside as {on_main_rank(partial(folder.set_aside, path))}")
        on_main_rank(lambda: folder.begin(config, start.steps_done))

        reporter = Reporter(folder.log, start.steps_done, config.run.steps)
        for line in (*_describe(learner, len(source)), *compute.notices, *overruns(config), *notices):
            reporter.say(line)
        if monitor is None:
            reporter.say("no k-NN: it needs images in class folders, and eval.val=FOLDER or eval.holdout=SHARE")
        if saved:
            reporter.say(f"resuming from step {saved.step}")
        with (
            requests.listening(),
            reporter.bar,
            tracking(config, folder, reporter.say) as track,
            Saver(folder, config.checkpoint, compute.device) as saver,
        ):
            return Loop(learner, source, monitor, folder, reporter, saver, requests, track).run(start.steps_done)


def check_inputs(config: Config) -> Inputs:
    """Refuses what can be refused without allocating anything. It writes nothing but an index of new shards."""
    assert config.run.dir is not None
    folder = RunFolder(Path(config.run.dir).expanduser())
    folder.check()
    source = open_source(config.data.path, "data.path", config.data)
    config, start = _settle(config, source, newest_listed(folder))
    return Inputs(folder, source, build_monitor(config, source), start)


def _settle(config: Config, source: Source, saved: Checkpoint | None) -> tuple[Config, Start]:
    config = settle(config, len(source), saved.config if saved else None)
    return config, find_start(config, source, saved)


def _describe(learner: Learner, images: int) -> list[str]:
    config, compute = learner.config, learner.compute
    parameters = sum(weight.numel() for weight in learner.student.backbone.parameters())
    ranks, precision = compute.world.size, str(compute.dtype).removeprefix("torch.")
    return [
        f"{config.name}: {parameters:,} backbone parameters, {images:,} images, {config.run.steps:,} steps of "
        f"{config.batch.size} images, peak rate {scaled_lr(config).peak:.3g}",
        f"{ranks} × {compute.device.type}, {config.micro_batches // ranks} × {config.batch.micro} images on each, "
        f"{precision}, {compute.attention} attention, {'compiled' if compute.compile else 'not compiled'}",
    ]
