"""Makes batches ahead of time in worker processes. They hold no state, so their number never alters a result."""

import functools
import itertools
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
from dinotrain.data.reading import ReadAhead
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Source
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.utils.host import cores_for_rank
from dinotrain.utils.processes import collect_own_garbage
from dinotrain.utils.signals import deaf_children
from dinotrain.utils.threads import DaemonThreads
from dinotrain.utils.torch_internals import shut_down_workers, take_over_workers

Item = TypeVar("Item")
MAX_WORKERS = 10
SHARED_MEMORY = "/dev/shm"
_POLL_S, _SECONDS_TO_END = 0.25, 2


@dataclass(frozen=True)
class Workers:
    count: int = 0
    pin_memory: bool = False
    while_waiting: Callable[[float], None] | None = None  # gets the seconds so far, and raises to give up
    before_each: Callable[[], None] | None = None  # likewise raises to give up


def usual_workers(count: int | None, world: World, on_gpu: bool) -> Workers:
    if count is None:
        count = min(max(cores_for_rank(world.local_size) - 1, 1), MAX_WORKERS) if on_gpu else 0
    return Workers(count, pin_memory=on_gpu)


def check_shared_memory(batch_bytes: int, workers: int, ranks_on_node: int, key: str, ahead: int = 1) -> None:
    """Workers hand over their batches there, and a container gets only 64 MiB of it unless it is told otherwise."""
    if not workers:
        return
    need, size = ranks_on_node * batch_bytes * max(2 * workers, ahead), shutil.disk_usage(SHARED_MEMORY).total
    if 0 < size < need:  # 0 stands for no limit
        enough = -(-4 * need // 2**30)  # deep images are handed over as float32
        raise UserError(
            f"{SHARED_MEMORY} has {size / 2**20:,.0f} MiB, and this node's loader workers need at least "
            f"{need / 2**20:,.0f}. Give the container more (docker run --shm-size={enough}g or --ipc=host; in "
            f"Kubernetes, an emptyDir with medium: Memory at {SHARED_MEMORY}), or set {key}=0"
        )


def step_batches(
    config: Config, source: Source, steps: range, world: World, workers: Workers
) -> Generator[list[RawBatch], None, None]:
    """This rank's micro-batches for each of `steps`."""
    each = config.micro_batches // world.size
    numbers = range(steps.start * each, steps.stop * each)
    draw = batch_maker(config, source, world, max(workers.count, 1), numbers.stop)  # workers take turns
    with closing(prefetch(draw, numbers, workers, ahead=each)) as batches:
        while step := list(itertools.islice(batches, each)):
            yield step


def batch_maker(config: Config, source: Source, world: World, stride: int, stop: int) -> Callable[[int], RawBatch]:
    """Makes this rank's n-th micro-batch, and meanwhile fetches the images of number n + `stride`."""
    each, reader = config.micro_batches // world.size, ReadAhead(source)

    def place(number: int) -> tuple[int, int]:
        return number // each, each * world.rank + number % each

    @functools.lru_cache(2)
    def indices(number: int) -> list[int]:
        return micro_batch_indices(config, source, *place(number)) if number < stop else []

    def draw(number: int) -> RawBatch:
        decoding = training_decoding(config_at(config, number // each))
        fetched = reader.images(indices(number), decoding, indices(number + stride))
        return draw_batch(config, source, *place(number), fetched)

    return draw


def prefetch(
    make: Callable[[int], Item], numbers: Sequence[int], workers: Workers, ahead: int = 1
) -> Generator[Item, None, None]:
    """`map(make, numbers)`, with at least `ahead` items under way."""
    loader = DataLoader(
        _Items(make),
        sampler=numbers,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers.count,
        worker_init_fn=lambda worker: collect_own_garbage(),
        pin_memory=workers.pin_memory,
        multiprocessing_context="fork" if workers.count else None,  # they inherit `make`
        prefetch_factor=max(2, -(-ahead // workers.count)) if workers.count else None,
    )
    with deaf_children():
        items: Any = iter(loader)
        receiver = DaemonThreads(2)  # taking a batch from a worker that hangs would block this thread too
    processes = take_over_workers(items) if workers.count else []  # or a death might be raised within an update
    try:
        for _ in numbers:
            if workers.before_each:
                workers.before_each()
            if processes or workers.while_waiting:
                item = _received(receiver.submit(next, items), processes, workers)
            else:
                item = next(items)
            if isinstance(item, UserError | OSError):
                raise item
            yield item
    finally:
        if processes:
            wait([closed := receiver.submit(shut_down_workers, items)], _SECONDS_TO_END)
            for process in processes:  # one that is still busy ignores SIGTERM, and would hold up the exit
                process.kill()
            wait([closed], _SECONDS_TO_END)
        receiver.close()


def _received(coming: Future[Item], processes: Sequence[BaseProcess], workers: Workers) -> Item:
    """Polls are counted, not seconds, so that a suspended job is not taken for a hung one."""
    for polls in itertools.count(1):
        if wait([coming], _POLL_S).done:
            break
        _check_alive(processes, 0)
        if workers.while_waiting:
            workers.while_waiting(polls * _POLL_S)
    if processes and coming.exception():
        _check_alive(processes, _POLL_S)
    return coming.result()


def _check_alive(processes: Sequence[BaseProcess], patience_s: float) -> None:
    ended = connection.wait([process.sentinel for process in processes], patience_s)
    for process in processes:
        process.join(_POLL_S if process.sentinel in ended else 0)
        if (status := process.exitcode) is not None:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            hint = ", perhaps for lack of memory; if so, try fewer workers" * (status == -signal.SIGKILL)
            raise OSError(f"a loader worker {how}{hint}")


class _Items(Dataset, Generic[Item]):
    def __init__(self, make: Callable[[int], Item]) -> None:
        self.make = make

    def __getitem__(self, number: int) -> Item | UserError | OSError:
        try:
            return self.make(number)
        except (UserError, OSError) as error:
            return error  # raised in a worker, it would come back wrapped in that worker's traceback


def _unchanged(item: Item) -> Item:
    return item
