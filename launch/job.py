"""One rank of a training job, from its settings to its end."""

import signal
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dinotrain.config.cluster import ClusterConfig
from dinotrain.config.lengths import overruns, settle
from dinotrain.config.schema import Config
from dinotrain.config.students import student_config
from dinotrain.data.colour_draws import colour_notices
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.distributed import World, on_main_rank, on_main_rank_patiently, process_group
from dinotrain.eval.monitor import Monitor, build_monitor
from dinotrain.launch.teacher_heads import heads_are_done, heads_config
from dinotrain.launch.teams import Team, join_team, plan_teams
from dinotrain.optim.schedules import peak_rate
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
from dinotrain.train.shared_teacher import SharedTeacher
from dinotrain.train.start import Start, find_start
from dinotrain.train.tracking import tracking
from dinotrain.train.watchdog import watching
from dinotrain.weights.backbone import find_checkpoint
from dinotrain.weights.stored import StoredBackbone


class Inputs(NamedTuple):
    source: Source
    monitor: Monitor
    needs_teacher_heads: bool


def run_training(
    config: Config, requests: StopRequests | None = None, claim_patience_s: float = 0
) -> signal.Signals | None:
    """Train, or resume if the run folder holds a checkpoint. Returns the signal that cut the run short, if one did."""
    config = replace(config, cluster=ClusterConfig())  # a site's environment may hold keys, and checkpoints travel
    world = World.from_environment()
    card = find_card(config.compute, world)
    teams = plan_teams(config, world, card)
    device = teams[0].compute.device
    configure_torch(config.compute, device)
    with process_group(world, device, config.health.timeout_s), ExitStack() as held:
        source, monitor, needs_teacher_heads = on_main_rank_patiently(lambda: check_inputs(config))
        notices = on_main_rank(lambda: held.enter_context(claim(run_folder(config).path, claim_patience_s)))
        job = _Job(source, requests or StopRequests(), notices, run_folder(config).teacher_heads)
        if needs_teacher_heads and not on_main_rank(lambda: heads_are_done(job.teacher_heads)):
            own = on_main_rank(lambda: heads_config(settle(config, len(source)), job.teacher_heads, world.size))
            if stop := job.train(Team(own, choose_compute(own, world, card)), None):
                return stop
        with join_team(teams, world, card) as team:
            return job.train(team, replace(monitor, config=team.config))


def run_folder(config: Config) -> RunFolder:
    assert config.run.dir is not None
    return RunFolder(Path(config.run.dir).expanduser())


def check_inputs(config: Config) -> Inputs:
    """Refuses what can be refused without allocating anything. It writes nothing but an index of new shards."""
    configs = [student_config(config, name) for name in config.students] or [config]
    for own in (config, *configs):
        run_folder(own).check()
    source = open_source(config.data.path, "data.path", config.data)
    starts = [settled_start(own, source, newest_listed(run_folder(own)))[1] for own in configs]
    return Inputs(source, build_monitor(config, source), starts[0].needs_teacher_heads)


def settled_start(config: Config, source: Source, saved: Checkpoint | None) -> tuple[Config, Start]:
    config = settle(config, len(source), saved.config if saved else None)
    return config, find_start(config, source, saved)


@dataclass(frozen=True)
class _Job:
    source: Source
    requests: StopRequests
    notices: list[str]
    teacher_heads: Path

    def train(self, team: Team, monitor: Monitor | None) -> signal.Signals | None:
        config, compute, folder = team.config, team.compute, run_folder(team.config)
        with watching(folder.stalls, compute.world, config.health.timeout_s), advising(config, compute.world):
            saved, damage = newest_sound(folder)
            config, start = settled_start(config, self.source, saved)
            origins = (
                start.describe(config) if not saved and (start.backbone or start.teacher or config.gram_size) else {}
            )
            if start.needs_teacher_heads:
                with_heads = find_checkpoint(self.teacher_heads)
                assert start.teacher and with_heads
                start = replace(
                    start, teacher=replace(StoredBackbone.in_checkpoint(with_heads), lineage=start.teacher.lineage)
                )
            learner = Learner(
                config, compute, start.frozen_teacher(config), team.mesh, start.steps_done, team.teacher_place
            )
            start.fill(learner)
            notices = [
                *self.notices,
                *self.source.notices,
                *colour_notices(config),
                *compute.notices,
                *overruns(config),
            ]
            for path, problem in damage.items():
                notices.append(
                    f"warning: {problem}; it is set aside as {on_main_rank(partial(folder.set_aside, path))}"
                )
            on_main_rank(lambda: folder.begin(config, start.steps_done))

            reporter = Reporter(folder.log, start.steps_done, config.run.steps or 0, team.name)
            sources = [f"{network}: {origin}" for network, origin in origins.items()]
            for line in (*_describe(learner, len(self.source)), *sources, *notices):
                reporter.say(line)
            if monitor and not monitor.knn:
                reporter.say("no k-NN: it needs images in class folders, and eval.val=FOLDER or eval.holdout=SHARE")
            if saved:
                reporter.say(f"resuming from step {saved.step}")
            shared = SharedTeacher(learner, team.sizes, team.teacher_micro) if config.distill.is_shared else None
            with (
                self.requests.listening(),
                reporter.bar,
                tracking(config, folder, reporter.say) as track,
                Saver(folder, config.checkpoint, compute.device) as saver,
            ):
                parts = self.source, monitor, folder, reporter, saver, self.requests, track
                return Loop(learner, *parts, start.lineage(), shared).run(start.steps_done)


def _describe(learner: Learner, images: int) -> list[str]:
    config, compute = learner.config, learner.compute
    parameters = sum(weight.numel() for weight in learner.student.backbone.parameters())
    ranks, precision = compute.world.size, str(compute.dtype).removeprefix("torch.")
    return [
        f"{config.name}: {parameters:,} backbone parameters, {images:,} images, {config.run.steps:,} steps of "
        f"{config.batch.size} images, peak rate {peak_rate(config):.3g}",
        f"{ranks} × {compute.device.type}, {config.micro_batches // ranks} × {config.batch.micro} images on each, "
        f"{precision}, {compute.attention} attention, {'compiled' if compute.compile else 'not compiled'}",
    ]
