"""Sets up one rank of a training job, and hands over to the `Trainer`.

The file reads in the order of events: connect the ranks, lock the run folder, check the inputs, find the weights to
start from, select kernels, build the state, and train.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from signal import Signals

import torch

from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.config.urls import take_secrets
from dinotrain.data.sources.base import Source
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.machines import agreed_gpu, checked_together, with_least_memory
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.errors import warning
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.interop.hub import follow_main_rank
from dinotrain.runs.events import Kind
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.lock import lease, lock_folder, name_for_disk
from dinotrain.runs.recovery import Damage, newest_valid
from dinotrain.runs.remote import fetch, store_of, url_of
from dinotrain.runs.saver import Saver
from dinotrain.runs.takeover import catch_up, take_over
from dinotrain.runs.uploads import Uploads
from dinotrain.train.checkpoints import Checkpoints
from dinotrain.train.checks import Inputs, check_inputs, check_loader_memory, run_folder
from dinotrain.train.data import TrainData
from dinotrain.train.distill.student_groups import StudentGroup, join_student_group, plan_student_groups
from dinotrain.train.distill.teacher_heads import heads_are_done, heads_config, teacher_with_heads
from dinotrain.train.infra.kernel_selection.choice import choose_fast_paths
from dinotrain.train.infra.kernel_selection.selection import Choice
from dinotrain.train.infra.memory import fit_checkpointing
from dinotrain.train.infra.out_of_memory import out_of_memory_advice
from dinotrain.train.infra.runtime import choose_runtime, configure_torch, pci_addresses
from dinotrain.train.loggers.console import Console
from dinotrain.train.loggers.run_summary import describe_run, evaluation_notices, new_source_notices, setting_notices
from dinotrain.train.memory_filler import MemoryFiller
from dinotrain.train.monitor.evaluator import Evaluator
from dinotrain.train.monitor.monitor import Monitor
from dinotrain.train.monitor.watchdog import watch_for_stalls
from dinotrain.train.start.base import Start
from dinotrain.train.start.find import find_start
from dinotrain.train.start.precision import numerics_so_far
from dinotrain.train.state import TrainState
from dinotrain.train.trainer import Trainer
from dinotrain.utils.cache import make_private
from dinotrain.utils.host import bound_near_gpu, host_name
from dinotrain.utils.signals import StopRequests, attempts_before
from dinotrain.utils.stalls import OnStall, Stall, stall_watchdog
from dinotrain.utils.storage import Store

# After a stall, the main rank lives this much longer so that the others learn of it. They would otherwise end in the
# traceback of a broken connection.
_STALL_GRACE_S = 5


def run_training(config: Config, owns_process: bool = True) -> Signals | None:
    """Train, or resume if the run folder holds a checkpoint. Returns the signal that cut the run short, if one did."""
    take_secrets(config)  # the caller of `fit` may have set a URL with a password
    with joined(config, owns_process=owns_process) as job:
        return job.run(config)


@contextmanager
def joined(
    config: Config,
    requests: StopRequests | None = None,
    lock_wait_s: float = 0,
    on_stall: OnStall = lambda stall: None,
    owns_process: bool = True,
) -> Iterator["Job"]:
    """Choose this rank's device, and connect to the other ranks while the block runs.

    Without `owns_process`, as inside a user's program, nothing is set in the process that cannot be undone.
    """
    world = World.from_environment()
    gpu = agreed_gpu(config.compute.device, world, "compute.device", config.health.timeout_s)
    groups = _plan_on_all_machines(config, world, gpu)
    runtime = groups[0].runtime
    saves_memory = any(group.runtime.saves_memory for group in groups)
    configure_torch(config.compute, runtime.device, owns_process, saves_memory)
    with ExitStack() as stack:
        if gpu and config.compute.bind_cores:
            stack.enter_context(bound_near_gpu(pci_addresses(world), world.local_rank, runtime.workers.count + 1))
        stack.enter_context(process_group(world, runtime.device, config.health.timeout_s))
        on_all_ranks(lambda: check_loader_memory(groups))
        hosts = on_all_ranks(host_name)
        gpu = with_least_memory(gpu)
        yield Job(world, gpu, runtime.device, hosts, requests or StopRequests(), lock_wait_s, on_stall)


def _plan_on_all_machines(config: Config, world: World, gpu: GpuInfo | None) -> list[StudentGroup]:
    """Each machine plans by its own hardware, and all must arrive at the same collectives."""
    with checked_together(world, config.health.timeout_s) as must_match:
        processes = "1 process" if world.local_size == 1 else f"{world.local_size} processes"
        if config.students:
            must_match["several students need the same number on each"] = processes
        elif config.compute.sharding == "hybrid" and not config.compute.shard_size:
            must_match["start the same number on each, or set compute.sharding=full or compute.shard_size"] = processes
        groups = plan_student_groups(config, world, gpu)
        must_match["choose a compute.precision and compute.float8 that all have"] = groups[0].runtime.numerics
    return groups


@dataclass(frozen=True)
class Job:
    """One rank of a job whose ranks are connected. Every rank must call `run`."""

    world: World
    gpu: GpuInfo | None  # with the memory of the job's smallest GPU
    device: torch.device
    hosts: list[str]  # by rank
    requests: StopRequests
    lock_wait_s: float  # how long to wait for another job to release the run folder
    on_stall: OnStall

    def run(self, config: Config, inputs: Inputs | None = None) -> Signals | None:
        """Train one run. `inputs` are checked here unless they are given. Returns the signal that cut it short."""
        # The cluster's environment may hold keys, which must not travel with the checkpoints.
        config = replace(config, cluster=ClusterConfig())
        folder = run_folder(config)
        with ExitStack() as locks:
            inputs = self._lock_and_check(config, folder, inputs, locks)
            numerics = on_main_rank(lambda: numerics_so_far(config, folder, self.gpu is not None))
            config = _with_numerics(config, numerics)
            if config.students or inputs.needs_teacher_heads:
                on_main_rank(lambda: folder.keep_job_settings(config))

            if inputs.needs_teacher_heads:
                stop = self._train_teacher_heads(config, inputs.source, folder)
                if stop:
                    return stop
            with join_student_group(plan_student_groups(config, self.world, self.gpu), self.world) as group:
                evaluation = replace(inputs.evaluation, config=group.config)
                return self._train(group, inputs.source, evaluation, folder)

    def _lock_and_check(self, config: Config, folder: RunFolder, inputs: Inputs | None, locks: ExitStack) -> Inputs:
        """Lock the run folder until `locks` closes, and check the inputs.

        A run at a URL is locked and downloaded first, because the inputs are checked against what the URL holds.
        A local run is locked last, so that a refusal leaves no folder behind.
        """
        lock = partial(self._lock, folder, locks, config.health.timeout_s)
        is_remote = bool(url_of(folder.path))
        if is_remote:
            on_all_ranks(lambda: make_private(folder.path))  # the local copy holds pictures of the run's images
            on_main_rank(lock)
            catch_up(folder)
        if inputs is None:
            inputs = self._check_on_main_rank(config)
        follow_main_rank()
        if is_remote:
            take_over(folder)
        else:
            on_main_rank(lock)
        return inputs

    def _lock(self, folder: RunFolder, locks: ExitStack, timeout_s: float) -> None:
        """Keep other jobs out. A lease does that at a URL, and on a file system that has no locks."""
        with stall_watchdog(timeout_s, self.on_stall):
            is_locked = locks.enter_context(lock_folder(folder.path, self.lock_wait_s))
        show = partial(print, flush=True)
        if url_of(folder.path):
            name = name_for_disk(folder.path) if is_locked else None
            locks.enter_context(lease(store_of(folder.path), show, name, self.lock_wait_s))
        elif not is_locked:
            locks.enter_context(lease(Store(str(folder.path.absolute())), show, patience_s=self.lock_wait_s))

        self.requests.file = folder.stop_request
        if not attempts_before():  # a stop request that is left over was meant for an earlier job
            folder.stop_request.unlink(missing_ok=True)

    def _check_on_main_rank(self, config: Config) -> Inputs:
        """Run `check_inputs`, which may take hours on large data, and give up if the storage hangs."""
        given_up = threading.Event()

        def on_stall(stall: Stall) -> None:
            self.on_stall(stall)
            given_up.set()
            if self.world.size > 1:
                time.sleep(_STALL_GRACE_S)

        def check() -> Inputs:
            with stall_watchdog(config.health.timeout_s, on_stall):
                return check_inputs(config)

        return on_main_rank_patiently(check, given_up=given_up)

    def _train_teacher_heads(self, config: Config, source: Source, folder: RunFolder) -> Signals | None:
        """Train heads for a frozen teacher that has none, on all ranks, unless an earlier job has done so."""
        student = resolve_lengths(config, len(source))
        if on_main_rank(lambda: heads_are_done(folder.teacher_heads, student)):
            return None
        heads = on_main_rank(lambda: heads_config(student, folder.teacher_heads, self.world.size))
        group = StudentGroup(heads, choose_runtime(heads, self.world, self.gpu))
        return self._train(group, source, None, folder)

    def _train(
        self, group: StudentGroup, source: Source, evaluation: OnlineEvaluation | None, job_folder: RunFolder
    ) -> Signals | None:
        """Train one student. With several students, each has a folder inside `job_folder`."""
        config = group.config
        folder = run_folder(config)
        hosts = on_all_ranks(host_name)
        console = Console(config, folder, group.name)

        def on_stall(stall: Stall) -> None:
            self.on_stall(stall)
            console.fail("Stall", stall.cause)

        on_main_rank(lambda: fetch(folder.records()))
        with (
            Uploads(folder, job_folder, console.say, config.health.timeout_s) as uploads,
            console,
            watch_for_stalls(folder.stalls, group.runtime.world.rank, hosts, config.health.timeout_s, on_stall),
            ExitStack() as stack,
        ):
            # Find the weights to start from: this run's newest valid checkpoint, other weights, or none.
            checkpoint, damage = newest_valid(folder)
            config = _with_numerics(config, group.runtime.numerics)
            config, start = find_start(config, source, checkpoint, len(source))
            origins = start.remarks(config)
            if start.teacher and start.needs_teacher_heads:
                start = replace(start, teacher=teacher_with_heads(start.teacher, job_folder.teacher_heads))

            # Choose the activation checkpointing, now that all networks are known.
            teacher = start.frozen_teacher(config)
            group = replace(group, runtime=fit_checkpointing(config, group.runtime, self.gpu, teacher))
            stack.enter_context(out_of_memory_advice(config, group.runtime))

            # Select the kernels, then build the networks, the objective and the optimizer, and load their weights.
            kernels, kernel_notices = choose_fast_paths(config, group.runtime, teacher, start.fast_paths, console.show)
            if kernels:
                group = _with_kernels(group, kernels)
            state = TrainState(config, group.runtime, teacher, group.mesh, start.steps_done, group.teacher_placement)
            start.fill(state)
            progress = start.progress(config, source)

            # Make the folder ready, and open the log.
            notices = setting_notices(config, source, group.runtime, kernel_notices)
            notices += on_main_rank(lambda: _prepare_folder(folder, config, start, damage, kernels))
            uploads.begin(start.steps_done)
            console.begin(config, start.steps_done)
            summary = describe_run(state, len(source), start.steps_done)
            for line in (*summary, *origins, *notices, *start.news(), *new_source_notices(progress)):
                console.say(line)
            if checkpoint:
                console.say(f"resuming from step {checkpoint.step}", Kind.RESUME, checkpoint.step)
            for line in evaluation_notices(config, evaluation, source):
                console.say(line)

            # Train.
            with self.requests.listening(), Saver(folder, config.checkpoint, group.runtime.device, uploads) as saver:
                checkpoints = Checkpoints(state, start, progress, folder, saver)
                trainer = Trainer(
                    state,
                    TrainData(config, group.runtime, progress, self.requests, state.shared_teacher),
                    checkpoints,
                    Monitor(state, start, console, self.requests, saver, hosts, group.teacher_share),
                    Evaluator(state, evaluation, checkpoints, folder, console),
                    MemoryFiller(state, progress.feed, console),
                )
                return trainer.run()


def _with_numerics(config: Config, numerics: str | None) -> Config:
    """The config with a record of the run's precision."""
    return replace(config, record=replace(config.record, numerics=numerics))


def _with_kernels(group: StudentGroup, kernels: Choice) -> StudentGroup:
    placement = group.teacher_placement
    if placement is not None:
        placement = replace(placement, runtime=kernels.applied_to(placement.runtime))
    return replace(group, runtime=kernels.applied_to(group.runtime), teacher_placement=placement)


def _prepare_folder(
    folder: RunFolder, config: Config, start: Start, damage: Damage, kernels: Choice | None
) -> list[str]:
    """Set damaged checkpoints aside, and store the settings and the selected kernels. Returns warnings for the log."""
    warnings = []
    for path, problem in damage.items():
        new_place = folder.set_aside(path)
        warnings.append(warning(f"{problem}; it is set aside as {new_place}"))
    start.prepare(config, folder)
    if kernels:
        kernels.save(folder.fast_paths)
    return warnings
