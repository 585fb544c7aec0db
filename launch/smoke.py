"""The smoke test: a short job on the real nodes that checks whether the real run would work.

It checks the devices, the collectives and the data. Then it trains a few steps, saves, reloads and trains again, and
estimates the real run's duration from the measured speed.
"""

import copy
import gc
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from dinotrain.config.lengths import with_fitted_heads
from dinotrain.config.schema.operation import WandbConfig
from dinotrain.config.schema.schedule import Duration
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import training_decoding
from dinotrain.data.read_ahead import read_image
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.distributed.collectives import barrier
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.launch.plan.step_time import LINKS
from dinotrain.launch.status import duration
from dinotrain.plugins.base import Logger
from dinotrain.plugins.selection import active
from dinotrain.runs.launches import LaunchFolder
from dinotrain.runs.records import read_records
from dinotrain.train.checks import Inputs, check_inputs, run_folder
from dinotrain.train.distill.student_groups import plan_student_groups
from dinotrain.train.infra.memory import MemoryEstimate
from dinotrain.train.monitor.stragglers import SLOWER_DEVICE, product_seconds
from dinotrain.train.setup import Job

_IMAGES_READ = 32  # by each rank, from each source
_MAX_EVAL_IMAGES = 2000
_PAYLOAD_FLOATS = {"cuda": 1 << 26, "cpu": 1 << 20}  # in each timed collective: 256 MiB and 4 MiB
_TIMED_REPEATS = 5
_MAX_COMMUNICATION_SHARE = 0.5  # up to this share of a step, communication still overlaps with compute
_DAY_S = 86400


def run_smoke_test(job: Job, real: Config, launch: LaunchFolder) -> None:
    """Every rank must call this. The test trains in the launch's folder, so the real run stays untouched."""

    def say(line: str) -> None:
        if is_main():
            launch.say(f"smoke test: {line}")

    def say_all(lines: Iterable[str]) -> None:
        for line in lines:
            say(line)

    say_all(_check_devices(job))
    say_all(_check_all_reduce(job))
    gather_gb_s = None
    if job.world.size > job.world.local_size:
        gather_gb_s = _measure_all_gather(job)
        gbit_per_gpu = 8 * gather_gb_s / LINKS / job.world.local_size
        say(f"all-gather between nodes: {gather_gb_s:.3g} GB/s, as with cluster.network_gbit={gbit_per_gpu:.3g}")
    inputs = on_main_rank_patiently(lambda: check_inputs(real))
    say(_check_data(job, real, inputs.source))

    scratch = launch.smoke_run.path
    try:
        on_main_rank(lambda: shutil.rmtree(scratch, ignore_errors=True))
        config = _smoke_config(real, inputs, scratch)
        images_per_s = _train_save_reload(job, config, launch.config().cluster.smoke_steps, say)
    finally:
        if is_main():
            _remove_weights(scratch)

    step_s = real.batch.size / images_per_s
    if gather_gb_s:
        say_all(judge_network(_bytes_sent_by_node(job, real), gather_gb_s, step_s))
    steps_left = len(inputs.steps)
    say(
        f"passed. At the measured {images_per_s:,.1f} images/s, the {steps_left:,} steps take "
        f"{_format_days(steps_left * step_s)}, without queueing, scores and restarts"
    )


def _check_devices(job: Job) -> list[str]:
    """Raises an error if a device computes wrongly, and warns about slow devices."""

    def check_and_time() -> float:
        # Small integers multiply exactly, in any order and in TF32 too.
        matrix = torch.randint(-8, 8, (512, 512), generator=torch.Generator().manual_seed(0)).float()
        try:
            on_device = matrix.to(job.device)
            product = (on_device @ on_device).cpu()
        except RuntimeError as error:
            raise UserError(f"the device of {_describe_rank(job)} fails: {str(error).splitlines()[0]}") from error
        if not torch.equal(product, matrix @ matrix):
            raise UserError(f"the device of {_describe_rank(job)} gives a wrong matrix product")
        return product_seconds(job.device)

    times = on_all_ranks(check_and_time)
    median = statistics.median_low(times)
    device_name = job.gpu.name if job.gpu else "CPU"
    lines = [f"{len(times)} × {device_name} on {len(set(job.hosts))} hosts compute correctly"]
    for rank, seconds in enumerate(times):
        if seconds > SLOWER_DEVICE[job.device.type] * median:
            slowdown = seconds / median
            lines.append(f"warning: rank {rank} on {job.hosts[rank]} takes {slowdown:.1f} times as long as the others")
    return lines


def _check_all_reduce(job: Job) -> list[str]:
    """Measures an all-reduce over all ranks, and within each node."""
    world = job.world
    lines = []
    if world.size > 1:
        rates = _measure_all_reduce(job, None)
        lines.append(f"all-reduce over {world.size} ranks: {min(rates):.3g} GB/s of bus bandwidth")
    if 1 < world.local_size < world.size:
        node_group, _ = dist.new_subgroups(world.local_size)
        rates = _measure_all_reduce(job, node_group)
        slowest = job.hosts[rates.index(min(rates))]
        lines.append(f"within a node: {statistics.median(rates):.3g} GB/s; the least is {min(rates):.3g} on {slowest}")
    return lines


def _measure_all_reduce(job: Job, group: dist.ProcessGroup | None) -> list[float]:
    """Each rank's bus bandwidth in GB/s, as nccl-tests defines it."""
    ranks = dist.get_world_size(group)
    values = torch.empty(_PAYLOAD_FLOATS[job.device.type], device=job.device)
    times = []
    for _ in range(_TIMED_REPEATS):
        values.fill_(1)
        times.append(_time_collective(lambda: dist.all_reduce(values, group=group), values))

    def check_and_rate() -> float:
        if not (values == ranks).all():
            raise UserError(f"an all-reduce gave {_describe_rank(job)} a wrong sum")
        return 2 * (ranks - 1) / ranks * values.nbytes / min(times) / 1e9

    return on_all_ranks(check_and_rate)


def _measure_all_gather(job: Job) -> float:
    """The GB/s that one node sends during an all-gather over all ranks, which is how FSDP gathers weights."""
    ranks = job.world.size
    shard = torch.ones(_PAYLOAD_FLOATS[job.device.type] // ranks, device=job.device)
    gathered = shard.new_empty(ranks * len(shard))
    times = []
    for _ in range(_TIMED_REPEATS):
        times.append(_time_collective(lambda: dist.all_gather_into_tensor(gathered, shard), gathered))
    return min(on_all_ranks(lambda: (ranks - 1) * shard.nbytes / min(times) / 1e9))


def _time_collective(collective: Callable[[], object], output: torch.Tensor) -> float:
    """The seconds that a collective takes. Reading a value of `output` makes the host wait for the device."""
    output[0].item()
    barrier()
    started = time.perf_counter()
    collective()
    output[0].item()
    return time.perf_counter() - started


def _bytes_sent_by_node(job: Job, config: Config) -> float:
    """The planned traffic of one node in one step. With several students, that of the student that sends most."""
    return max(
        MemoryEstimate(student_group.config, student_group.runtime.world, job.gpu, None).sent_by_node()
        for student_group in plan_student_groups(with_fitted_heads(config), job.world, job.gpu)
    )


def judge_network(sent_by_node: float, gb_s: float, step_s: float) -> Iterator[str]:
    """Says whether a node can send a step's bytes in the time that the step's compute hides."""
    seconds = sent_by_node / gb_s / 1e9
    need = f"a node sends {sent_by_node / 1e9:.3g} GB a step, which takes {seconds:.3g} of the step's {step_s:.3g} s"
    if seconds <= _MAX_COMMUNICATION_SHARE * step_s:
        yield f"the network is fast enough: {need}"
        return
    yield (
        f"warning: the network is too slow for this recipe: {need}. With NCCL_DEBUG=INFO, the log should say NET/IB or "
        "NET/OFI, not NET/Socket; look at NCCL_IB_DISABLE, NCCL_IB_HCA, NCCL_SOCKET_IFNAME and NCCL_NET_GDR_LEVEL, and "
        "on AWS at FI_PROVIDER=efa. With compute.sharding=hybrid, a larger batch.size sends less for each image"
    )


def _check_data(job: Job, config: Config, source: Source) -> str:
    """Has every rank read a few random images of each source."""

    def seconds_per_image() -> float:
        rng = np.random.default_rng(job.world.rank)
        parts = parts_of(source)
        started = time.perf_counter()
        for part in parts:
            indices = rng.integers(len(part.source), size=_IMAGES_READ).tolist()
            _check_readable(job, config, part.source, indices)
        return (time.perf_counter() - started) / _IMAGES_READ / len(parts)

    times = on_all_ranks(seconds_per_image)
    slowest = f"{1000 * max(times):.1f} on {job.hosts[times.index(max(times))]}"
    return f"every rank reads the data: {1000 * statistics.median(times):.1f} ms an image, and at most {slowest}"


def _check_readable(job: Job, config: Config, source: Source, indices: list[int]) -> None:
    problems = []
    for index in indices:
        image = read_image(source, index, training_decoding(config))
        if isinstance(image, UnreadableImage):
            problems.append(image)
    # So few images can show only a gross failure. Training applies the exact limit.
    if len(problems) > len(indices) * max(config.data.max_unreadable, 0.5):
        raise UserError(
            f"{_describe_rank(job)} cannot read {len(problems)} of {len(indices)} images of "
            f"data.path={config.data.path}, such as {problems[0]}"
        )


def _smoke_config(real: Config, inputs: Inputs, folder: Path) -> Config:
    """Settings under which the real run's costliest steps come first, and nothing is sent to the run's loggers."""
    config = copy.deepcopy(real)
    config.run.dir = str(folder)
    config.run.skip = None
    config.run.steps = inputs.steps.stop
    config.run.epochs = None

    config.wandb = WandbConfig()
    config.log.report = False
    loggers = [plugin.name for plugin in active(config, Logger)]
    config.log.tensorboard = False
    config.ext = {name: values for name, values in config.ext.items() if name not in loggers}

    config.schedule.backbone_freeze = Duration()
    config.distill.head_training = Duration(1)
    if not config.run.from_ and config.gram.start_step:
        anchor_step = config.gram.anchor_step if config.gram.weights else None
        config.gram = replace(config.gram, start_step=0, anchor_step=anchor_step)

    config.eval.max_train = min(real.eval.max_train, _MAX_EVAL_IMAGES)
    config.eval.max_val = min(real.eval.max_val, _MAX_EVAL_IMAGES)
    return config


def _train_save_reload(job: Job, config: Config, steps: int, say: Callable[[str], None]) -> float:
    """Trains for `steps` steps twice, with a save and a reload in between. Returns the images/s after the reload."""
    inputs = on_main_rank_patiently(lambda: check_inputs(config))
    reload_step = inputs.steps.start + steps
    last_step = reload_step + steps
    config.run.steps = max(config.run.steps or 0, last_step)
    config.log.every = max(steps // 4, 1)
    for stop_at, action in ((reload_step, "trained"), (last_step, "reloaded, trained")):
        config.run.stop_at = stop_at
        started = time.perf_counter()
        stop_signal = job.run(config, inputs)
        if stop_signal:
            raise UserError("the smoke test was stopped before its end")
        say(f"{action} to step {stop_at} and saved, in {duration(time.perf_counter() - started)}")
        gc.collect()  # the networks have reference cycles, and the reload needs their memory
    metrics = run_folder(config).leading(config).metrics
    records = on_main_rank(lambda: [record for record in read_records(metrics) if record["step"] > reload_step])
    if len(records) > 1:
        records = records[1:]  # the first record includes the time of compilation
    return statistics.median(record["images_per_s"] for record in records)


def _remove_weights(scratch: Path) -> None:
    """Keeps only the test's logs. Each set of weights of a 7B model takes 100 GiB."""
    for name in ("checkpoints", "backbone", "best", "best_so_far", "snapshots"):
        for folder in list(scratch.rglob(name)):
            shutil.rmtree(folder, ignore_errors=True)


def _format_days(seconds: float) -> str:
    days = f"{seconds / _DAY_S:.2f} days"
    return f"{days} ({duration(seconds)})" if seconds < 2 * _DAY_S else days


def _describe_rank(job: Job) -> str:
    return f"rank {job.world.rank} on {job.hosts[job.world.rank]}"
