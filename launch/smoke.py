"""A short job on the real nodes: devices, collectives and data; then steps, a save, a reload and the run's days."""

import copy
import gc
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dinotrain.config.schema.operation import WandbConfig
from dinotrain.config.schema.schedule import Duration
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import training_decoding
from dinotrain.data.reading import read_image
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.distributed.collectives import barrier, is_main, on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.launch.plan.memory import Footprint
from dinotrain.launch.plan.step_time import LINKS
from dinotrain.launch.status import duration
from dinotrain.plugins.base import Logger
from dinotrain.plugins.selection import active
from dinotrain.runs.launches import LaunchFolder
from dinotrain.runs.records import read_records
from dinotrain.train.distill.student_groups import plan_student_groups
from dinotrain.train.monitor.stragglers import SLOWER_DEVICE, product_seconds
from dinotrain.train.setup import Inputs, Job, check_inputs, run_folder

_IMAGES_READ = 32  # by each rank, of each source
_MOST_SCORED = 2000
_PAYLOAD_BYTES = {"cuda": 1 << 28, "cpu": 1 << 22}
_REDUCTIONS = 5
_HIDDEN_SHARE = 0.5  # of a step, that communication may take and still hide behind compute


def run_smoke_test(job: Job, real: Config, launch: LaunchFolder) -> None:
    """Every rank calls it. It trains in the launch's folder, so the real run stays as it is."""

    def say(*lines: str) -> None:
        for line in lines if is_main() else ():
            launch.say(f"smoke test: {line}")

    say(*_check_devices(job))
    say(*_check_collectives(job))
    gather_rate = _gather_rate(job) if job.world.size > job.world.local_size else None
    if gather_rate:
        per_gpu = 8 * gather_rate / LINKS / job.world.local_size
        say(f"all-gather between nodes: {gather_rate:.3g} GB/s, as with cluster.network_gbit={per_gpu:.3g}")
    inputs = on_main_rank_patiently(lambda: check_inputs(real))
    say(_check_data(job, real, inputs.source))
    steps_left = len(inputs.steps)
    scratch = launch.smoke_run.path
    try:
        on_main_rank(lambda: shutil.rmtree(scratch, ignore_errors=True))
        rate = _train_save_reload(job, _shortened(real, inputs, str(scratch)), launch.config().cluster.smoke_steps, say)
    finally:
        for name in ("checkpoints", "backbone", "snapshots") if is_main() else ():  # those of a 7B take 100 GiB each
            for folder in list(scratch.rglob(name)):
                shutil.rmtree(folder, ignore_errors=True)
    if gather_rate:
        student_groups = plan_student_groups(real, job.world, job.gpu)
        sent = max(
            Footprint(student_group.config, student_group.runtime.world, job.gpu, None).sent_by_node()
            for student_group in student_groups
        )
        say(*judge_network(sent, gather_rate, real.batch.size / rate))
    seconds = steps_left * real.batch.size / rate
    say(
        f"passed. At the measured {rate:,.1f} images/s, the {steps_left:,} steps take {seconds / 86400:.2f} days"
        + f" ({duration(seconds)})" * (seconds < 2 * 86400)
        + ", without queueing, scores and restarts"
    )


def _check_devices(job: Job) -> Iterator[str]:
    def check() -> float:
        # Small whole numbers multiply exactly, in any order and in TF32 too.
        matrix = torch.randint(-8, 8, (512, 512), generator=torch.Generator().manual_seed(0)).float()
        try:
            is_right = torch.equal((matrix.to(job.device) @ matrix.to(job.device)).cpu(), matrix @ matrix)
        except RuntimeError as error:
            raise UserError(f"the device of {_me(job)} fails: {str(error).splitlines()[0]}") from error
        if not is_right:
            raise UserError(f"the device of {_me(job)} gives a wrong matrix product")
        return product_seconds(job.device)

    times = on_all_ranks(check)
    usual = statistics.median_low(times)
    yield f"{len(times)} × {job.gpu.name if job.gpu else 'CPU'} on {len(set(job.hosts))} hosts compute correctly"
    for rank, seconds in enumerate(times):
        if seconds > SLOWER_DEVICE[job.device.type] * usual:
            yield f"warning: rank {rank} on {job.hosts[rank]} takes {seconds / usual:.1f} times as long as the others"


def _check_collectives(job: Job) -> Iterator[str]:
    world = job.world
    if world.size > 1:
        yield f"all-reduce over {world.size} ranks: {min(_bus_rates(job, None)):.3g} GB/s of bus bandwidth"
    if 1 < world.local_size < world.size:
        rates = _bus_rates(job, dist.new_subgroups(world.local_size)[0])
        slowest = job.hosts[rates.index(min(rates))]
        yield f"within a node: {statistics.median(rates):.3g} GB/s; the least is {min(rates):.3g} on {slowest}"


def _bus_rates(job: Job, group: Any) -> list[float]:
    """By rank, in GB/s, counted as nccl-tests does."""
    ranks, times = dist.get_world_size(group), []
    values = torch.empty(_PAYLOAD_BYTES[job.device.type] // 4, device=job.device)
    for _ in range(_REDUCTIONS):
        values.fill_(1)[0].item()
        barrier()
        started = time.perf_counter()
        dist.all_reduce(values, group=group)
        values[0].item()
        times.append(time.perf_counter() - started)

    def rate() -> float:
        if not (values == ranks).all():
            raise UserError(f"an all-reduce gave {_me(job)} a wrong sum")
        return 2 * (ranks - 1) / ranks * values.nbytes / min(times) / 1e9

    return on_all_ranks(rate)


def _gather_rate(job: Job) -> float:
    """In GB/s over all ranks, as FSDP gathers weights. It is the rate at which one node sends."""
    ranks, times = job.world.size, []
    part = torch.ones(_PAYLOAD_BYTES[job.device.type] // 4 // ranks, device=job.device)
    values = part.new_empty(ranks * len(part))
    for _ in range(_REDUCTIONS):
        barrier()
        started = time.perf_counter()
        dist.all_gather_into_tensor(values, part)
        values[0].item()
        times.append(time.perf_counter() - started)
    return min(on_all_ranks(lambda: (ranks - 1) * part.nbytes / min(times) / 1e9))


def judge_network(sent_by_node: float, gb_s: float, step_s: float) -> Iterator[str]:
    seconds = sent_by_node / gb_s / 1e9
    need = f"a node sends {sent_by_node / 1e9:.3g} GB a step, which takes {seconds:.3g} of the step's {step_s:.3g} s"
    if seconds <= _HIDDEN_SHARE * step_s:
        yield f"the network is fast enough: {need}"
        return
    yield (
        f"warning: the network is too slow for this recipe: {need}. With NCCL_DEBUG=INFO, the log should say NET/IB or "
        "NET/OFI, not NET/Socket; look at NCCL_IB_DISABLE, NCCL_IB_HCA, NCCL_SOCKET_IFNAME and NCCL_NET_GDR_LEVEL, and "
        "on AWS at FI_PROVIDER=efa. With compute.sharding=hybrid, a larger batch.size sends less for each image"
    )


def _check_data(job: Job, config: Config, source: Source) -> str:
    def read() -> float:
        started, rng, parts = time.perf_counter(), np.random.default_rng(job.world.rank), parts_of(source)
        for part in parts:
            indices = rng.integers(len(part.source), size=_IMAGES_READ).tolist()
            images = (read_image(part.source, index, training_decoding(config)) for index in indices)
            problems = [image for image in images if isinstance(image, UnreadableImage)]
            if len(problems) > _IMAGES_READ * max(config.data.max_unreadable, 0.5):  # training judges more finely
                raise UserError(
                    f"{_me(job)} cannot read {len(problems)} of {_IMAGES_READ} images of "
                    f"data.path={config.data.path}, such as {problems[0]}"
                )
        return (time.perf_counter() - started) / _IMAGES_READ / len(parts)

    times = on_all_ranks(read)
    slowest = f"{1000 * max(times):.1f} on {job.hosts[times.index(max(times))]}"
    return f"every rank reads the data: {1000 * statistics.median(times):.1f} ms an image, and at most {slowest}"


def _shortened(real: Config, inputs: Inputs, folder: str) -> Config:
    """The real run's costliest steps, with nothing before them that would take long."""
    config = copy.deepcopy(real)
    config.run.dir, config.run.skip, config.wandb, config.log.report = folder, None, WandbConfig(), False
    loggers, config.log.tensorboard = [plugin.name for plugin in active(config, Logger)], False
    config.ext = {name: values for name, values in config.ext.items() if name not in loggers}
    config.run.steps, config.run.epochs = inputs.steps.stop, None
    config.schedule.backbone_freeze, config.distill.head_training = Duration(), Duration(1)
    if not config.run.from_ and config.gram.start_step:
        config.gram = replace(
            config.gram, start_step=0, anchor_step=config.gram.anchor_step if config.gram.weights else None
        )
    config.eval.max_train, config.eval.max_val = (
        min(n, _MOST_SCORED) for n in (real.eval.max_train, real.eval.max_val)
    )
    return config


def _train_save_reload(job: Job, config: Config, steps: int, say: Callable[[str], None]) -> float:
    """Returns images/s after the reload, without the first steps, which compile."""
    inputs = on_main_rank_patiently(lambda: check_inputs(config))
    first = inputs.steps.start
    config.run.steps, config.log.every = max(config.run.steps or 0, first + 2 * steps), max(steps // 4, 1)
    for done, what in ((steps, "trained"), (2 * steps, "reloaded, trained")):
        config.run.stop_at, started = first + done, time.perf_counter()
        if job.run(config, inputs):
            raise UserError("the smoke test was stopped before its end")
        say(f"{what} to step {first + done} and saved, in {duration(time.perf_counter() - started)}")
        gc.collect()  # the networks' cycles would keep their memory from the reload
    metrics = run_folder(config).leading(config).metrics
    records = on_main_rank(lambda: [record for record in read_records(metrics) if record["step"] > first + steps])
    return statistics.median(record["images_per_s"] for record in records[1:] or records)


def _me(job: Job) -> str:
    return f"rank {job.world.rank} on {job.hosts[job.world.rank]}"
