"""Makes batches ahead of time in worker processes. They hold no state, so their number never alters a result."""

import functools
import itertools
import math
import shutil
import signal
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, Dataset

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import RawBatch, draw_batch, micro_batch_indices, training_decoding
from dinotrain.data.read_ahead import ReadAhead
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Source
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.utils.forking import RetryingForkContext
from dinotrain.utils.host import cores_for_rank
from dinotrain.utils.parallel import DaemonThreads, collect_own_garbage
from dinotrain.utils.signals import stop_signals_blocked
from dinotrain.utils.torch_internals import shut_down_workers, take_over_workers

Item = TypeVar("Item")
MAX_WORKERS = 10
SHARED_MEMORY = "/dev/shm"
_POLL_S = 0.25
_SHUTDOWN_S = 2


@dataclass(frozen=True)
class Workers:
    """How a loader runs. Either callback may raise to give up."""

    count: int = 0
    pin_memory: bool = False
    while_waiting: Callable[[float], None] | None = None  # gets the seconds waited for the current item
    before_each: Callable[[], None] | None = None  # is called before each item is taken


def usual_workers(count: int | None, world: World, on_gpu: bool) -> Workers:
    """Without `count`, a GPU run takes this rank's spare cores, and a CPU run loads in its main process."""
    if count is None and on_gpu:
        spare_cores = cores_for_rank(world.local_size) - 1
        count = min(max(spare_cores, 1), MAX_WORKERS)
    return Workers(count or 0, pin_memory=on_gpu)


def check_shared_memory(batch_bytes: int, workers: int, ranks_on_node: int, key: str, ahead: int = 1) -> None:
    """Workers hand over their batches in shared memory, of which a container gets only 64 MiB by default."""
    if not workers:
        return
    needed = ranks_on_node * batch_bytes * max(2 * workers, ahead)
    size = shutil.disk_usage(SHARED_MEMORY).total
    if 0 < size < needed:  # 0 stands for no limit
        advised_gib = math.ceil(4 * needed / 2**30)  # images of more than 8 bits are handed over as float32
        raise UserError(
            f"{SHARED_MEMORY} has {size / 2**20:,.0f} MiB, and this node's loader workers need at least "
            f"{needed / 2**20:,.0f}. Give the container more (docker run --shm-size={advised_gib}g or --ipc=host; in "
            f"Kubernetes, an emptyDir with medium: Memory at {SHARED_MEMORY}), or set {key}=0"
        )


def step_batches(
    config: Config, source: Source, steps: range, world: World, workers: Workers
) -> Generator[list[RawBatch], None, None]:
    """Yields this rank's micro-batches for each of `steps`."""
    per_step = config.micro_batches // world.size
    numbers = range(steps.start * per_step, steps.stop * per_step)
    make_batch = batch_maker(config, source, world, max(workers.count, 1), numbers.stop)  # workers take turns
    with closing(prefetch(make_batch, numbers, workers, ahead=per_step)) as batches:
        while micro_batches := list(itertools.islice(batches, per_step)):
            yield micro_batches


def batch_maker(config: Config, source: Source, world: World, stride: int, stop: int) -> Callable[[int], RawBatch]:
    """A function that makes this rank's n-th micro-batch, and meanwhile fetches the images of number n + `stride`."""
    per_step = config.micro_batches // world.size
    reader = ReadAhead(source)

    def step_and_micro(number: int) -> tuple[int, int]:
        step, micro_on_rank = divmod(number, per_step)
        return step, per_step * world.rank + micro_on_rank

    @functools.lru_cache(2)
    def indices(number: int) -> list[int]:
        if number >= stop:
            return []
        return micro_batch_indices(config, source, *step_and_micro(number))

    def make_batch(number: int) -> RawBatch:
        step, micro = step_and_micro(number)
        decoding = training_decoding(config_at(config, step))
        fetched = reader.images(indices(number), decoding, upcoming=indices(number + stride))
        return draw_batch(config, source, step, micro, fetched)

    return make_batch


def prefetch(
    make: Callable[[int], Item], numbers: Sequence[int], workers: Workers, ahead: int = 1
) -> Generator[Item, None, None]:
    """Like `map(make, numbers)`, but in the workers, and with at least `ahead` items under way."""
    loader = DataLoader(
        _Items(make),
        sampler=numbers,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers.count,
        worker_init_fn=lambda worker: collect_own_garbage(),
        pin_memory=workers.pin_memory,
        multiprocessing_context=RetryingForkContext() if workers.count else None,  # forked workers inherit `make`
        prefetch_factor=max(2, math.ceil(ahead / workers.count)) if workers.count else None,
    )
    with stop_signals_blocked():
        items: Any = iter(loader)
        receiver = DaemonThreads(2)  # taking a batch from a worker that hangs would block this thread too
    # PyTorch reports a worker's death from a signal handler, which could interrupt an optimizer step.
    processes = take_over_workers(items) if workers.count else []
    try:
        for _ in numbers:
            if workers.before_each:
                workers.before_each()
            if processes or workers.while_waiting:
                item = _wait_for_item(receiver.submit(next, items), processes, workers)
            else:
                item = next(items)
            if isinstance(item, UserError | OSError):
                raise item
            yield item
    finally:
        if processes:
            _stop_workers(receiver.submit(shut_down_workers, items), processes)
        receiver.close()


def _stop_workers(shutdown: Future[None], processes: Sequence[BaseProcess]) -> None:
    wait([shutdown], _SHUTDOWN_S)
    for process in processes:  # a worker that is still busy ignores SIGTERM, and would hold up the exit
        process.kill()
    wait([shutdown], _SHUTDOWN_S)


def _wait_for_item(pending: Future[Item], processes: Sequence[BaseProcess], workers: Workers) -> Item:
    """Counts polls and not clock time, so that a suspended job is not taken for a hung one."""
    for polls in itertools.count(1):
        if wait([pending], _POLL_S).done:
            break
        _check_alive(processes, 0)
        if workers.while_waiting:
            workers.while_waiting(polls * _POLL_S)
    if processes and pending.exception():
        _check_alive(processes, _POLL_S)
    return pending.result()


def _check_alive(processes: Sequence[BaseProcess], patience_s: float) -> None:
    ended = connection.wait([process.sentinel for process in processes], patience_s)
    for process in processes:
        process.join(_POLL_S if process.sentinel in ended else 0)
        if process.exitcode is not None:
            raise OSError(f"a loader worker {_describe_exit(process.exitcode)}")


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, perhaps for lack of memory; if so, try fewer workers"
    return f"was killed by {signal.Signals(-status).name}"


class _Items(Dataset, Generic[Item]):
    def __init__(self, make: Callable[[int], Item]) -> None:
        self.make = make

    def __getitem__(self, number: int) -> Item | UserError | OSError:
        try:
            return self.make(number)
        except (UserError, OSError) as error:
            return error  # if it were raised, PyTorch would wrap its message in the worker's traceback


def _unchanged(item: Item) -> Item:
    return item
