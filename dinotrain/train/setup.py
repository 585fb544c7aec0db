"""One rank of a training job, from its settings to its end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from dinotrain.config.lengths import overruns, settle
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.config.students import student_config
from dinotrain.config.urls import take_secrets
from dinotrain.data.augment.colour_draws import colour_notices
from dinotrain.data.loader import check_shared_memory
from dinotrain.data.sources.base import Source
from dinotrain.distributed.collectives import World, on_all_ranks, on_main_rank, on_main_rank_patiently, process_group
from dinotrain.distributed.devices import GpuInfo, agreed_gpu, checked_together
from dinotrain.errors import UserError, warning
from dinotrain.eval.online import OnlineEvaluation, build_evaluation
from dinotrain.interop.hub import follow_main_rank
from dinotrain.models.modified import exported_weights
from dinotrain.plugins.base import Model, Transform
from dinotrain.plugins.selection import active
from dinotrain.runs.events import Kind
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.lease import lease, name_for_disk
from dinotrain.runs.lock import claim
from dinotrain.runs.recovery import Damage, newest_listed, newest_sound
from dinotrain.runs.remote import fetch, located, store_of, url_of, with_urls, working_copy
from dinotrain.runs.saver import Saver
from dinotrain.runs.uploads import Uploads, catch_up, take_over
from dinotrain.train.checkpoints import Checkpoints
from dinotrain.train.data import TrainData
from dinotrain.train.distill.shared_teacher import SharedTeacher
from dinotrain.train.distill.student_groups import StudentGroup, join_student_group, plan_student_groups
from dinotrain.train.distill.teacher_heads import heads_are_done, heads_config
from dinotrain.train.infra.kernel_selection.choice import Choice, choose_fast_paths
from dinotrain.train.infra.out_of_memory import advising
from dinotrain.train.infra.runtime import choose_runtime, configure_torch, pci_addresses
from dinotrain.train.loggers.console import Console
from dinotrain.train.loggers.opening import describe_run, evaluation_notices, unused_datasets
from dinotrain.train.loggers.tensorboard import require_tensorboard
from dinotrain.train.monitor import Monitor
from dinotrain.train.monitor.evaluator import Evaluator
from dinotrain.train.monitor.watchdog import watching
from dinotrain.train.start.base import Start
from dinotrain.train.start.find import find_start
from dinotrain.train.start.precision import numerics_so_far
from dinotrain.train.start.run_data import open_run_data
from dinotrain.train.state import TrainState
from dinotrain.train.trainer import Trainer
from dinotrain.utils.host import bound_near_gpu, host_name
from dinotrain.utils.signals import StopRequests, attempts_before
from dinotrain.utils.stalls import OnStall, Stall, watching_alone
from dinotrain.utils.storage import Store, make_private
from dinotrain.weights.backbone import find_checkpoint
from dinotrain.weights.stored import StoredBackbone

_TIME_TO_HEAR_S = 5  # for the other ranks, which would otherwise end in a broken connection's traceback


class Inputs(NamedTuple):
    source: Source
    evaluation: OnlineEvaluation
    needs_teacher_heads: bool
    steps: range  # those that are left


def run_training(config: Config, owns_process: bool = True) -> signal.Signals | None:
    """Train, or resume if the run folder holds a checkpoint. Returns the signal that cut the run short, if one did."""
    take_secrets(config)  # the caller of `fit` may have set a path
    with joined(config, owns_process=owns_process) as job:
        return job.run(config)


def run_folder(config: Config) -> RunFolder:
    assert config.run.dir is not None
    return RunFolder(working_copy(config.run.dir))


def check_inputs(config: Config, is_here: bool = True) -> Inputs:
    """Refuses what can be refused without allocating anything. It writes nothing but an index of new shards.

    Unless the job `is_here`, it has packages of its own.
    """
    configs = [student_config(config, name) for name in config.students] or [config]
    for own in (config, *configs):
        run_folder(own).check()
    if config.data.path and Path(config.data.path).expanduser().resolve() == run_folder(config).path.resolve():
        raise UserError(f"run.dir={config.run.dir} is the folder of the images; choose one beside it")
    if is_here:
        require_tensorboard(config)
    for own in configs if active(config, Model) else ():
        exported_weights(own)  # a trial, since the backbone is first exported long after the start
    source = open_run_data(config, newest_listed(run_folder(configs[0])))
    (settled, start), *_ = [find_start(own, source, newest_listed(run_folder(own)), len(source)) for own in configs]
    steps = range(start.steps_done, settled.run.steps or 0)
    evaluation = build_evaluation(config, source, resumes=start.steps_done > 0)
    return Inputs(source, evaluation, start.needs_teacher_heads, steps)


@contextmanager
def joined(
    config: Config,
    requests: StopRequests | None = None,
    claim_patience_s: float = 0,
    on_stall: OnStall = lambda stall: None,
    owns_process: bool = True,
) -> Iterator["Job"]:
    """Meets the other ranks. Unless it `owns_process`, it sets nothing there that cannot be undone."""
    world = World.from_environment()
    gpu = agreed_gpu(config.compute.device, world, "compute.device", config.health.timeout_s)
    student_groups = _agreed_plan(config, world, gpu)
    device, workers = student_groups[0].runtime.device, student_groups[0].runtime.workers.count
    configure_torch(config.compute, device, owns_process)
    near = (
        bound_near_gpu(pci_addresses(world), world.local_rank, workers + 1)
        if gpu and config.compute.bind_cores
        else nullcontext()
    )
    with near, process_group(world, device, config.health.timeout_s):
        on_all_ranks(lambda: list(map(_check_shared_memory, student_groups)))
        yield Job(world, gpu, device, on_all_ranks(host_name), requests or StopRequests(), claim_patience_s, on_stall)


@dataclass(frozen=True)
class Job:
    world: World
    gpu: GpuInfo | None
    device: torch.device
    hosts: list[str]  # by rank
    requests: StopRequests
    claim_patience_s: float
    on_stall: OnStall

    def run(self, config: Config, inputs: Inputs | None = None) -> signal.Signals | None:
        config = replace(config, cluster=ClusterConfig())  # a site's environment may hold keys, and checkpoints travel
        world, gpu, folder = self.world, self.gpu, run_folder(config)
        with ExitStack() as held:
            take = partial(self._claim, folder, held, config.health.timeout_s)
            if url_of(folder.path):  # the inputs are checked against what the URL holds
                on_all_ranks(lambda: make_private(folder.path))  # a run has pictures of its images
                on_main_rank(take)
                catch_up(folder)
            inputs = inputs or self._checked_inputs(config)
            follow_main_rank()
            if url_of(folder.path):
                take_over(folder)
            else:  # a refusal leaves no folder behind
                on_main_rank(take)
            numerics = on_main_rank(lambda: numerics_so_far(config, folder, gpu is not None))
            config = replace(config, record=replace(config.record, numerics=numerics))
            if config.students or inputs.needs_teacher_heads:
                on_main_rank(lambda: folder.keep_job_settings(config))
            train = partial(self._train, source=inputs.source, root=folder)
            if inputs.needs_teacher_heads and not on_main_rank(lambda: heads_are_done(folder.teacher_heads, config)):
                settled = settle(config, len(inputs.source))
                own = on_main_rank(lambda: heads_config(settled, folder.teacher_heads, world.size))
                if stop := train(StudentGroup(own, choose_runtime(own, world, gpu)), None):
                    return stop
            with join_student_group(plan_student_groups(config, world, gpu), world) as student_group:
                return train(student_group, replace(inputs.evaluation, config=student_group.config))

    def _checked_inputs(self, config: Config) -> Inputs:
        given_up = threading.Event()

        def on_stall(stall: Stall) -> None:
            self.on_stall(stall)
            given_up.set()
            time.sleep(_TIME_TO_HEAR_S * (self.world.size > 1))

        watched = watching_alone(config.health.timeout_s, on_stall)
        return on_main_rank_patiently(watched(lambda: check_inputs(config)), given_up=given_up)

    def _claim(self, folder: RunFolder, held: ExitStack, timeout_s: float) -> None:
        with watching_alone(timeout_s, self.on_stall):
            is_locked = held.enter_context(claim(folder.path, self.claim_patience_s))
        show = partial(print, flush=True)
        if url_of(folder.path):
            name = name_for_disk(folder.path) if is_locked else None
            held.enter_context(lease(store_of(folder.path), show, name, self.claim_patience_s))
        elif not is_locked:
            held.enter_context(lease(Store(str(folder.path.absolute())), show, patience_s=self.claim_patience_s))
        self.requests.file = folder.stop_request
        if not attempts_before():  # a request that is left over was meant for an earlier job
            folder.stop_request.unlink(missing_ok=True)

    def _train(
        self,
        student_group: StudentGroup,
        evaluation: OnlineEvaluation | None,
        source: Source,
        root: RunFolder,
    ) -> signal.Signals | None:
        config, runtime, folder = student_group.config, student_group.runtime, run_folder(student_group.config)
        hosts, console = on_all_ranks(host_name), Console(config, folder, student_group.name)

        def on_stall(stall: Stall) -> None:
            self.on_stall(stall)
            console.fail("Stall", stall.cause)

        on_main_rank(lambda: fetch(folder.records()))
        with (
            Uploads(folder, root, console.say, config.health.timeout_s) as uploads,
            console,
            watching(folder.stalls, runtime.world.rank, hosts, config.health.timeout_s, on_stall),
            advising(config, runtime.world),
        ):
            saved, damage = newest_sound(folder)
            config = replace(config, record=replace(config.record, numerics=runtime.numerics))
            config, start = find_start(config, source, saved, len(source))
            origins = start.remarks(config)
            start = _with_heads(start, root.teacher_heads) if start.needs_teacher_heads else start
            teacher, teacher_runtime = start.frozen_teacher(config), student_group.teacher_runtime
            choice, reasons = choose_fast_paths(config, runtime, teacher, start.fast_paths, console.show)
            if choice:
                runtime = choice.applied_to(runtime)
                teacher_runtime = teacher_runtime and (choice.applied_to(teacher_runtime[0]), teacher_runtime[1])
            state = TrainState(config, runtime, teacher, student_group.mesh, start.steps_done, teacher_runtime)
            start.fill(state)
            progress = start.progress(config, source)
            notices = [*source.notices, *colour_notices(config), *runtime.notices, *reasons]
            notices += [*overruns(config), *unused_datasets(config, source)]
            notices += on_main_rank(lambda: _prepare(folder, config, start, damage, choice))
            uploads.begin(start.steps_done)
            console.begin(config, start.steps_done)
            for line in (*describe_run(state, len(source)), *origins, *notices, *start.news()):
                console.say(line)
            for name in progress.added:
                console.say(f"the source {name!r} is new, and begins its first pass")
            if saved:
                console.say(f"resuming from step {saved.step}", Kind.RESUME, saved.step)
            for line in evaluation_notices(config, evaluation, source):
                console.say(line)
            sizes = student_group.sizes
            shared = SharedTeacher(state, sizes, student_group.teacher_micro) if config.distill.is_shared else None
            teacher_share = runtime.world.size / sum(sizes) if shared else 1
            with self.requests.listening(), Saver(folder, config.checkpoint, runtime.device, uploads) as saver:
                return Trainer(
                    state,
                    TrainData(config, runtime, progress, self.requests, shared),
                    Checkpoints(state, start, progress, folder, saver),
                    Monitor(state, start, console, self.requests, saver, hosts, teacher_share),
                    Evaluator(state, evaluation, folder, console),
                ).run()


def _agreed_plan(config: Config, world: World, gpu: GpuInfo | None) -> list[StudentGroup]:
    """Each machine plans by what it has itself, and all must arrive at the same collectives."""
    with checked_together(world, config.health.timeout_s) as must_match:
        processes = f"{world.local_size} process{'es' if world.local_size > 1 else ''}"
        if config.students:
            must_match["several students need the same number on each"] = processes
        elif config.compute.sharding == "hybrid" and not config.compute.shard_size:
            must_match["start the same number on each, or set compute.sharding=full or compute.shard_size"] = processes
        student_groups = plan_student_groups(config, world, gpu)
        must_match["choose a compute.precision and compute.float8 that all have"] = student_groups[0].runtime.numerics
    return student_groups


def _check_shared_memory(student_group: StudentGroup) -> None:
    config, world = student_group.config, student_group.runtime.world
    pixels = max(sized.pixels_per_image for sized, _ in config.by_size())
    pixels *= 4 if active(config, Transform) else 1  # its crops are float32
    each, size = config.micro_batches // world.size, config.batch.micro * config.model.channels * pixels
    check_shared_memory(
        size, student_group.runtime.workers.count, min(world.size, world.local_size), "data.workers", each
    )


def _with_heads(start: Start, heads: Path) -> Start:
    saved = find_checkpoint(located(with_urls(str(heads))))
    assert start.teacher and saved
    return replace(start, teacher=replace(StoredBackbone.in_checkpoint(saved), lineage=start.teacher.lineage))


def _prepare(folder: RunFolder, config: Config, start: Start, damage: Damage, choice: Choice | None) -> list[str]:
    """Makes the folder ready for the run to go on in it, and returns notices."""
    notices = [warning(f"{problem}; it is set aside as {folder.set_aside(path)}") for path, problem in damage.items()]
    start.prepare(config, folder)
    if choice:
        choice.save(folder.fast_paths)
    return notices
